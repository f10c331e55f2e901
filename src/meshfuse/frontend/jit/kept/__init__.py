"""Keeping the traces of `jit` on disk, so that another process need not make them again.

Dynamo's guards compare identities, which mean nothing in another process, and assume that no code is edited. So an
entry lists everything that its trace read, each with a digest of what was there. A process that finds the same
everywhere builds the guards afresh, on its own objects, and takes the entry's bytecode and programs.

store.py        finding an entry for a frame, and adding one
watching.py     noting all that a trace reads and installs
entries.py      writing an entry, and checking one against a frame
aspects.py      what each kind of guard looks at
descriptions.py objects, in terms that are the same in every process
sizes.py        Dynamo's record of the sizes that have changed
pickling.py     bytecode, and references to the objects that were read
installing.py   building guards, and handing a loaded trace to Dynamo
graph.py        a trace's compiled programs
plain_graph.py  its FX graph, for the calls that the programs do not serve
"""

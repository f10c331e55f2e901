"""`meshfuse.jit`: trace a function once, then dispatch its calls through generated code.

api.py         jit and explain
module.py      what jit returns for a module
dispatcher.py  the traces of one function: finding the one that fits, or making another
unfused.py     the off switch, which must still partition a function that is on a mesh
inputs.py      finding a call's tensors, and writing the code that checks and fetches them in later calls
sizes.py       which sizes have changed, and the fake tensors that stand in for the inputs
tracer.py      one run of AOTAutograd over the function
substitute.py  swapping real tensors for their stand-ins while the function runs
indexing.py    `x[i]` for a 0-dim tensor i, whose value eager would read
snapshot.py    keeping those stand-ins out of the user's modules
failures.py    what to raise when tracing fails
outputs.py     taking the result apart, and writing the code that rebuilds it
entry.py       all that code, put together as one function
source.py      a small writer of Python
"""

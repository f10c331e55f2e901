"""`jit` on a mesh: everything between the user's DTensors and the graphs of sharding/, which know nothing of them.

distribute.py   a module's parameters as DTensors
styles.py       the names of placements in a Hugging Face `tp_plan`
generating.py   Hugging Face's `generate`, whose loop sees plain tensors
meshes.py       DeviceMeshes and placements: checking them, and translating them both ways
compiler.py     from AOTAutograd's global graphs to this rank's programs
boundary.py     taking the local piece out of a DTensor, and wrapping one
runner.py       the call, with its autograd.Function
recording.py    what one trace learns of meshes
equality.py     the check that all ranks run the same program on the same replicated values
checksums.py    the kernel that sums up a tensor for that check
exchange.py     telling all ranks a few integers
"""

"""The compound ops. Each states its factors, effects, cost and reference in its own module.

matmul.py      matrix products
attention.py   scaled dot-product attention, and its gradient
collective.py  communication among ranks
loop.py        a graph that runs once for each chunk
call.py        any other op of PyTorch; library.py has the rules by which some of those are cut
"""

from meshfuse.graph.ops import library  # noqa: F401 - it fills the tables of call.py

"""`fd.ops`. Each op checks its operands, works out its results' types, and records how PyTorch computes it."""

from meshfuse.nvfuser.ops import (  # noqa: F401
    attention,
    elementwise,
    factories,
    indexing,
    normalization,
    operators,
    products,
    random,
    reductions,
    resizes,
    views,
)
from meshfuse.nvfuser.registry import OPS

__all__ = list(OPS)
globals().update(OPS)

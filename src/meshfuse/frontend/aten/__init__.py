"""ATen to primitives. Importing a module of rules registers them."""

from meshfuse.frontend.aten import (  # noqa: F401
    activations,
    arithmetic,
    associative,
    bags,
    bits,
    casts,
    checks,
    depthwise,
    division,
    factories,
    foreach,
    indexing,
    interpolation,
    norms,
    pointwise,
    pooling,
    reductions,
    scans,
    scatters,
    seeded,
    selection,
    views,
)
from meshfuse.frontend.aten.convert import to_graph
from meshfuse.frontend.aten.rules import RULES

__all__ = ["RULES", "to_graph"]

"""ATen to primitives. Importing a module of rules registers them."""

from meshfuse.frontend.aten import (  # noqa: F401
    activations,
    arithmetic,
    bits,
    casts,
    checks,
    division,
    factories,
    foreach,
    indexing,
    norms,
    pointwise,
    reductions,
    seeded,
    views,
)
from meshfuse.frontend.aten.convert import to_graph
from meshfuse.frontend.aten.rules import RULES

__all__ = ["RULES", "to_graph"]

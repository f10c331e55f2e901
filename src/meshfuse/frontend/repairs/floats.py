"""Python floats that change between calls.

Dynamo passes such a float to the graph as a symbol. Arithmetic takes it as an argument of the kernel. Any other op
gets its present value, with a guard, so that another value is another trace.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

aten = torch.ops.aten

_ARITHMETIC = "add sub mul div lerp addcmul addcdiv clamp_min clamp_max"
# The rules of these ops treat a number that is known at run time exactly as they do a constant.
_TAKE_ANY_NUMBER = {
    *(getattr(aten, f"{prefix}{name}") for prefix in ("", "_foreach_") for name in _ARITHMETIC.split()),
    *(aten.rsub, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
}
# Eager raises if the number overflows the result's dtype, which only a constant lets us check.
_CONVERT_THEIR_NUMBER = {aten.clamp, aten.masked_fill, aten.full, aten.full_like, aten.scalar_tensor, aten.fill}
_HOLD_MOST_NUMBERS = (torch.float32, torch.float64, torch.bfloat16)


def settle_floats(module: fx.GraphModule) -> None:
    """Replace each symbolic float of an ATen graph by its value, for the ops that need a constant."""
    for node in reversed(module.graph.nodes):
        value = node.meta.get("val")
        if not isinstance(value, torch.SymFloat) or not value.node.has_hint() or node.op == "placeholder":
            continue
        if _comes_from_a_float(value):
            for user in [user for user in node.users if not _takes_any_number(user)]:
                _substitute(user, node, guard_scalar(value))
        if not node.users:
            module.graph.erase_node(node)
    module.recompile()


def _comes_from_a_float(value: torch.SymFloat) -> bool:
    return any(not symbol.is_integer for symbol in value.node._expr.free_symbols)


def _takes_any_number(user: fx.Node) -> bool:
    packet = getattr(user.target, "overloadpacket", None)
    if packet is None:  # Python's arithmetic, a result of the graph, or a higher-order op
        return True
    if packet in _CONVERT_THEIR_NUMBER:
        return user.meta["val"].dtype in _HOLD_MOST_NUMBERS
    return packet in _TAKE_ANY_NUMBER or user.target.namespace not in ("aten", "prims")  # type: ignore[union-attr]


def _substitute(user: fx.Node, symbol: fx.Node, value: Any) -> None:
    user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: value if x is symbol else x)

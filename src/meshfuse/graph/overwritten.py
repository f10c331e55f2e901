"""Calls that overwrite their operands, as a custom op that fills a cache does.

Such a call is given a distinct `Store` of each of those operands, which keeps the graph functional. After it, a call of
`overwritten` for each yields the new value. `passes/memory.py` then saves the copies that are not needed.
"""

from typing import TypeVar

from meshfuse.graph.ir import Node, Result
from meshfuse.graph.ops.call import Call

_Tensor = TypeVar("_Tensor")


def overwritten(tensor: _Tensor) -> _Tensor:
    return tensor


def before_the_call(value: Node) -> Node | None:
    """If `value` is what a call left in an operand, that operand."""
    call = value.inputs[0] if isinstance(value.op, Result) else None
    return call.inputs[0] if call and isinstance(call.op, Call) and call.op.target is overwritten else None

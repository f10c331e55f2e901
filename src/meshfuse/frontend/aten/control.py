"""Says which of torch's higher-order ops are control flow whose bodies we compile."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.choose import example_of, mutates
from meshfuse.frontend.torch_internals import HigherOrderOperator
from meshfuse.runtime import control

_DRIVERS: dict[str, Callable[..., Any]] = {
    "cond": control.cond,
    "while_loop": control.while_loop,
    "while_loop_stack_output": control.stacked_while_loop,
    "scan": control.scan,
}


def driver_of(node: fx.Node) -> Callable[..., Any] | None:
    """The function that runs its bodies. It takes those first, and then the op's other arguments."""
    driver = _DRIVERS.get(node.target.name()) if isinstance(node.target, HigherOrderOperator) else None
    if driver is None or node.kwargs or len(node.args) != 4:
        return None
    if driver is control.scan and not ((rows := example_of(node.args[2])) and guard_or_false(rows[0].shape[0] > 0)):
        return None
    writes = any(mutates(inner) for body in bodies_of(node) for inner in body.graph.nodes)
    return None if writes else driver


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    return [body for body in example_of(node.args) if isinstance(body, fx.GraphModule)]

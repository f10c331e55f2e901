"""Control flow: `cond`, `while_loop` and `scan`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from meshfuse.graph.factors import Operation
from meshfuse.graph.ir import Compound, Graph, Node
from meshfuse.graph.ops.call import Call

if TYPE_CHECKING:
    from meshfuse.graph.interpret import Interpreter


@dataclass(frozen=True, eq=False)
class ControlFlow(Compound):
    """A call of a Python function that decides when to run each of some graphs, and on what."""

    call: Call  # its target takes a function for each body, and then the call's own arguments
    bodies: tuple[Graph, ...]  # they see the sizes of the graph around them
    waits_for_device: bool
    mutates: bool = False
    aliases: bool = True

    @property
    def is_random(self) -> bool:
        return any(isinstance(node.op, Compound) and node.op.is_random for body in self.bodies for node in body.nodes)

    def with_functions(self, functions: Sequence[Any]) -> Call:
        return replace(self.call, args=(*functions, *self.call.args))

    def reference(self, operation: Operation, values: Sequence[Any], interpreter: Interpreter) -> Any:
        def function_of(body: Graph) -> Any:
            return lambda *arguments: interpreter.inside(body, ()).run(arguments)

        return self.with_functions([*map(function_of, self.bodies)]).reference(operation, values, interpreter)

    def __str__(self) -> str:
        bodies = "\n  and\n".join(textwrap.indent(str(body), "    ") for body in self.bodies)
        return f"{self.call.target.__name__} with\n{bodies}\n  of "


def control_flow_of(node: Node) -> ControlFlow | None:
    return node.op if isinstance(node.op, ControlFlow) else None

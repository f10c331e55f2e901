"""Dynamo's graph as plain data, for the rare call of a loaded trace that must run op by op."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.node import _get_qualified_name

from meshfuse.frontend.torch_internals import HigherOrderOperator


def name_of(callee: Any) -> str | None:
    """The name under which `callee_named` finds it, if it has one."""
    name = _get_qualified_name(callee)
    try:
        found = callee_named(name)
    except (ImportError, AttributeError, ValueError):
        return None
    is_same_op = isinstance(callee, HigherOrderOperator) and type(found) is type(callee)
    return name if found is callee or is_same_op else None


def callee_named(name: str) -> Any:
    package, _, rest = name.partition(".")
    return pkgutil.resolve_name(f"{package}:{rest}" if rest else f"builtins:{name}")


@dataclass(frozen=True)
class _Result:
    node: int


@dataclass(frozen=True)
class PlainGraph:
    nodes: list[tuple[str, str, Any]]  # each one's kind, target and arguments
    bodies: dict[str, "PlainGraph"]

    @staticmethod
    def of(module: fx.GraphModule, names: dict[Any, str]) -> "PlainGraph":
        """`names` has the name of each function that it calls."""
        results: dict[fx.Node, Any] = {node: _Result(number) for number, node in enumerate(module.graph.nodes)}
        nodes = []
        for node in results:
            target = names[node.target] if node.op == "call_function" else str(node.target)
            nodes.append((node.op, target, fx.map_arg((node.args, node.kwargs), results.__getitem__)))
        bodies: Any = module.named_children()
        return PlainGraph(nodes, {name: PlainGraph.of(body, names) for name, body in bodies})

    def module(self, held: dict[str, Any]) -> fx.GraphModule:
        graph = fx.Graph()
        made: list[fx.Node] = []
        for kind, target, arguments in self.nodes:
            args, kwargs = fx.node.map_aggregate(arguments, lambda x: made[x.node] if isinstance(x, _Result) else x)
            callee = callee_named(target) if kind == "call_function" else target
            made.append(graph.create_node(kind, callee, args, kwargs))
        return fx.GraphModule(held | {name: body.module({}) for name, body in self.bodies.items()}, graph)

"""Helpers for the passes over AOTAutograd's joint graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse.frontend.aten.choose import example_of, is_strided, tensors_in
from meshfuse.frontend.aten.rules import aten

MATMULS = (aten.mm.default, aten.addmm.default)
_NOTES_ON_EACH_OUTPUT = {"desc", "output_stack_traces"}


def add_call(like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node at the graph's point of insertion, which has the user's line of another."""
    node = like.graph.call_function(op, args, kwargs)
    with next(tensors_in(example_of(like))).fake_mode:  # type: ignore[attr-defined]
        node.meta = like.meta | {"val": op(*example_of(args), **example_of(kwargs))}
    return node


def prefer_to_recompute(node: fx.Node) -> None:
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    node.meta.setdefault("ac_graph_id", 0)


def forward_results(joint: fx.Graph, count: int) -> list[fx.Node]:
    outputs: Any = joint.output_node().args[0]
    return [output for output in outputs[:count] if isinstance(output, fx.Node)]


def splice_outputs(module: fx.GraphModule, places: slice, values: list[fx.Node]) -> None:
    """Puts the values in those places among its outputs."""
    if places.start == places.stop and not values:
        return
    output: Any = module.graph.output_node()
    outputs = list(output.args[0])
    outputs[places] = values
    output.args = (tuple(outputs),)
    for key in output.meta.keys() & _NOTES_ON_EACH_OUTPUT:
        output.meta[key] = notes = list(output.meta[key])
        notes[places] = [None] * len(values)
    module.recompile()


def reached(first: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The `first` nodes, their neighbours, the neighbours of those, and so on."""
    found = set(first)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def with_ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return reached(nodes, lambda node: node.all_input_nodes)


def with_descendants(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return reached(nodes, lambda node: node.users)


def elements_of(node: fx.Node) -> int:
    """As traced, with no guard on a symbolic size. It is 0 for anything but a tensor, and where data decides."""
    value = node.meta.get("val")
    count = value.numel() if is_strided(value) else 0  # type: ignore[union-attr]
    return count.node.hint or 0 if isinstance(count, torch.SymInt) else count


def bytes_of(node: fx.Node) -> int:
    elements = elements_of(node)
    return elements and elements * node.meta["val"].dtype.itemsize

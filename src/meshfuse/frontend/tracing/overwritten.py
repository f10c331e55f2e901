"""Keeps the old value of an argument that a forward overwrites and its backward reads.

The partitioner counts an argument as free to save, so for `y = x * s.cos(); s.add_(1)` it saves `s` and has the
backward take the cosine again.
"""

import functools
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.torch_internals import OpOverload, strided_storage_id

aten = torch.ops.aten


def save_copies_of_overwritten_arguments(forward: fx.GraphModule, results: int) -> None:
    """The forward returns that many results, and then what it saves."""
    graph, output = forward.graph, forward.graph.output_node()
    writes = [node for node in graph.nodes if isinstance(node.target, OpOverload) and node.target._schema.is_mutable]
    if not writes:
        return
    overwritten = {_storage(write.all_input_nodes[0]) for write in writes}

    @functools.cache
    def copy_of(node: fx.Node) -> fx.Node:
        if node.op == "placeholder":
            return _copy_of_argument(node)
        base = node.all_input_nodes[0]
        return _same_view(node, base, copy_of(base))

    returned: Any = output.args[0]
    saved = [copy_of(node) if _storage(node) in overwritten else node for node in returned[results:]]
    output.args = ((*returned[:results], *saved),)
    forward.recompile()


def _storage(node: fx.Node) -> int | None:
    return strided_storage_id(node.meta.get("val"))


def _copy_of_argument(argument: fx.Node) -> fx.Node:
    graph, value = argument.graph, argument.meta["val"]
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        copy = graph.call_function(aten.clone.default, (argument,))
    copy.meta["val"] = value.new_empty_strided(value.shape, value.stride())  # the strides that the backward expects
    return copy


def _same_view(view: fx.Node, base: fx.Node, new_base: fx.Node) -> fx.Node:
    with view.graph.inserting_before(view.graph.output_node()):
        new_view: Any = view.graph.node_copy(view, lambda node: new_base if node is base else node)
    args, kwargs = fx.node.map_arg((new_view.args, new_view.kwargs), lambda node: node.meta["val"])
    new_view.meta["val"] = new_view.target(*args, **kwargs)
    return new_view

"""Indexing by a 0-dim integer tensor.

Eager reads such an index as a Python number and returns a view. A trace cannot read it, so the slice is looked up on
the device instead. That makes a copy, which is kept in step with its source for as long as the graph runs.
A slice that outlives the graph has to be a true view, so its index is read as in eager, once the graph has run.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.torch_internals import count_writes, is_traced, pytree, storage_id, traced_storage_id


def look_up_scalar_indices(root: fx.GraphModule) -> None:
    """Rewrite a Dynamo graph so that its 0-dim indices go through a `ScalarIndexing`."""
    if lookups := [*filter(_can_be_looked_up, root.graph.nodes)]:
        _rewrite(root.graph, lookups)
        root.recompile()
    for node in root.graph.find_nodes(op="get_attr"):
        body = operator.attrgetter(str(node.target))(root)
        # In the functions that `flex_attention` takes, a 0-dim index stands for all positions at once.
        if isinstance(body, fx.GraphModule) and not any("flex_attention" in str(user.target) for user in node.users):
            look_up_scalar_indices(body)


def with_first_slices(target: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of a traced op, with 0 for each 0-dim index. That gives the result's shape without a value."""
    if target not in (operator.getitem, operator.setitem) or not isinstance(args[0], torch.Tensor):
        return args
    source, index, *values = args
    if type(index) is tuple:
        return source, tuple(0 if _is_scalar_index(entry) else entry for entry in index), *values
    return source, 0 if _is_scalar_index(index) else index, *values


def defer_returned_slices(module: fx.GraphModule) -> Callable[[Sequence[Any]], list[Any]] | None:
    """Make a graph return the source and the index of each slice that it returned. The result takes those slices."""
    graph, output = module.graph, module.graph.output_node()
    results: Any = output.args[0]
    if not isinstance(results, tuple | list):
        return None
    slices = {number: node for number, node in enumerate(results) if _is_a_plain_slice(node)}
    if not slices:
        return None
    returned = [None if number in slices else node for number, node in enumerate(results)]
    places: dict[int, dict[fx.Node, int]] = {number: {} for number in slices}
    for number, node in slices.items():
        for operand in node.all_input_nodes:
            with graph.inserting_before(node):  # the function may go on to change the index
                kept = graph.call_method("clone", (operand,)) if _is_scalar_index(_example(operand)) else operand
            kept.meta["example_value"] = _example(operand)
            places[number][operand] = len(returned)
            returned.append(kept)
    operands = {number: node.args for number, node in slices.items()}
    output.args = (tuple(returned),)
    module.recompile()

    def take_slices(outputs: Sequence[Any]) -> list[Any]:
        finished = list(outputs[: len(results)])
        for number, arguments in operands.items():
            values = {node: outputs[place] for node, place in places[number].items()}
            finished[number] = operator.getitem(*fx.node.map_arg(arguments, values.__getitem__))
        return finished

    return take_slices


def _is_a_plain_slice(node: Any) -> bool:
    """Whether taking it after the graph has run gives the same view."""
    if not isinstance(node, fx.Node) or not _has_scalar_index(node) or not _takes_a_view(node):
        return False
    return _example(node.args[0]).requires_grad == _example(node).requires_grad


def _can_be_looked_up(node: fx.Node) -> bool:
    if not _has_scalar_index(node):
        return False
    return not _takes_a_view(node) or not any(user.op == "output" for view in _views_from(node) for user in view.users)


def _takes_a_view(node: fx.Node) -> bool:
    picks_elements = (torch.Tensor, list, tuple, bool)
    entries = [entry for entry in _index_entries(node) if not _is_scalar_index(entry)]
    return node.target is operator.getitem and not any(isinstance(entry, picks_elements) for entry in entries)


def _has_scalar_index(node: fx.Node) -> bool:
    if node.target not in (operator.getitem, operator.setitem) or not isinstance(_example(node.args[0]), torch.Tensor):
        return False
    return any(map(_is_scalar_index, _index_entries(node)))


def _index_entries(node: fx.Node) -> Sequence[Any]:
    index = _example(node.args[1])
    return index if type(index) is tuple else [index]


def _views_from(node: fx.Node) -> list[fx.Node]:
    """The node, and what is made from it without a copy."""
    views = [node]
    for view in views:
        views.extend(user for user in view.users if _storages(user) & _storages(node) and user not in views)
    return views


def _example(argument: Any) -> Any:
    return fx.node.map_arg(argument, lambda node: node.meta.get("example_value"))


def _storages(node: fx.Node) -> set[int]:
    values = pytree.tree_leaves(_example(node))
    return {storage_id(x) for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided}


def _rewrite(graph: fx.Graph, lookups: Sequence[fx.Node]) -> None:
    slices = {view for lookup in lookups for view in _views_from(lookup)}
    with graph.inserting_before(lookups[0]):
        indexing = graph.call_function(ScalarIndexing)
    for node in list(graph.nodes):
        used = [operand for operand in node.all_input_nodes if operand in slices]
        with graph.inserting_before(node):
            if used:
                graph.call_method("before_use", (indexing, used)).stack_trace = node.stack_trace
            if node in lookups:
                rest = graph.call_method("apply", (indexing, *node.args[:2]))
                rest.stack_trace = node.stack_trace
                source, index = (graph.call_function(operator.getitem, (rest, part)) for part in (0, 1))
                node.args = (source, index, *node.args[2:])
                used.append(source)
        if used and node.op != "output":
            with graph.inserting_after(node):
                graph.call_method("after_use", (indexing, used)).stack_trace = node.stack_trace


@dataclass
class _Slice:
    source: torch.Tensor
    index: list[torch.Tensor | None]
    copy: torch.Tensor
    is_grad_enabled: bool
    source_writes: int = 0  # both counts are from when the two last agreed
    copy_writes: int = 0

    def mark_in_step(self) -> None:
        self.source_writes, self.copy_writes = count_writes(self.source), count_writes(self.copy)


class ScalarIndexing:
    """The slices taken in one run of a graph."""

    def __init__(self) -> None:
        self._slices: dict[int | None, _Slice] = {}  # by the storage of the copy, which its views share

    def apply(self, x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        """Takes the 0-dim entries of `index` out of x, and returns what is left of both."""
        if not is_traced(x):  # the graph is running through PyTorch
            return x, index
        entries = list(index) if type(index) is tuple else [index]
        dim = 0
        for entry in entries:
            if _is_scalar_index(entry):
                x = self._select(x, dim, entry)
            else:
                dim += x.dim() - dim - _dims_after_ellipsis(entries) if entry is ... else _dims_indexed(entry)
        return x, tuple(entry for entry in entries if not _is_scalar_index(entry))

    def before_use(self, tree: Any) -> None:
        """A slice shows what has been written to its source."""
        for each in self._slices_in(tree):
            self.before_use(each.source)
            if count_writes(each.source) != each.source_writes:
                with torch.set_grad_enabled(each.is_grad_enabled):
                    each.copy.copy_(torch.ops.aten.index(each.source, each.index))
                each.mark_in_step()

    def after_use(self, tree: Any) -> None:
        """What has been written to a slice reaches its source."""
        for each in self._slices_in(tree):
            if count_writes(each.copy) != each.copy_writes:
                torch.ops.aten.index_put_(each.source, each.index, each.copy)
                each.mark_in_step()
                self.after_use(each.source)

    def _select(self, x: torch.Tensor, dim: int, position: torch.Tensor) -> torch.Tensor:
        """The result has the strides of eager's view, since they decide whether `contiguous` and `reshape` copy."""
        source = x
        for repeated in (other for other in range(x.dim()) if other != dim and x.stride(other) == 0):
            source = source.narrow(repeated, 0, min(x.shape[repeated], 1))
        index = [*[None] * dim, position.clone()]  # the function may go on to change the position
        copy, view = torch.ops.aten.index(source, index), source.select(dim, 0)
        if copy.stride() != view.stride():
            copy = copy.new_empty_strided(view.shape, view.stride()).copy_(copy)
        taken = self._slices[traced_storage_id(copy)] = _Slice(source, index, copy, torch.is_grad_enabled())
        taken.mark_in_step()
        return copy if source is x else copy.expand_as(x.select(dim, 0))

    def _slices_in(self, tree: Any) -> list[_Slice]:
        storages = map(traced_storage_id, pytree.tree_leaves(tree)) if self._slices else ()
        return [self._slices[storage] for storage in storages if storage in self._slices]


def _is_scalar_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dim() == 0 and entry.dtype in (torch.int32, torch.int64)


def _dims_indexed(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 0 if entry is None or isinstance(entry, bool) else 1


def _dims_after_ellipsis(entries: Sequence[Any]) -> int:
    start = next(number for number, entry in enumerate(entries) if entry is ...)
    return sum(map(_dims_indexed, entries[start + 1 :]))

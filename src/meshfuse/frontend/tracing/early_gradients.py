"""Makes the gradients of a loss's last linear layer in the forward, so that its logits need not be saved.

The tangent t of a scalar loss is not known until backward. But if the logits' gradient is proportional to t, the
forward can compute it for t = 1, and multiply it into the layer's gradients, which are much smaller. It saves those,
unrounded, and the backward scales them by t. `streams/losses.py` can then make all of it in one loop over rows.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.aten.choose import device_of, example_of, is_strided, mutates, reveals_a_size
from meshfuse.frontend.aten.rules import aten
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.torch_internals import OpOverload
from meshfuse.frontend.tracing.convention import is_tangent
from meshfuse.frontend.tracing.joint import (
    MATMULS,
    add_call,
    bytes_of,
    elements_of,
    forward_results,
    reached,
    with_ancestors,
    with_descendants,
)
from meshfuse.frontend.tracing.linearity import SUMS, proportional_to
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.ops.matmul import widens_as_it_multiplies
from meshfuse.streams import heights
from meshfuse.targets import generates_for

_SAVING_THAT_REPAYS_WIDENING = 8  # times fewer bytes
_ROUNDS = "rounds_an_early_gradient"
_VIEWS = (aten.permute.default, aten.view.default)


@dataclass(frozen=True)
class _Region:
    tangent: fx.Node
    products: set[fx.Node]  # that make the logits
    ends: list[fx.Node]  # the matmuls and sums that read the logits' gradient
    steps: set[fx.Node]  # from the tangent to the ends, with both


def make_gradients_early(joint: fx.Graph, results: int) -> list[fx.Node]:
    """Returns the new nodes that the forward must compute. The graph's first outputs are that many results."""
    tangents = [node for node in joint.find_nodes(op="placeholder") if is_tangent(node)]
    early: list[fx.Node] = []
    for tangent in filter(_is_scalar, tangents):
        while region := _find_region(tangent, tangents, forward_results(joint, results)):
            early += _compute_early(region)
    return early


def round_last(backward: fx.GraphModule) -> None:
    """Rounds an early gradient at the end of the backward, if less memory is in use there than at its start.

    Its float32 form and its rounded one exist side by side at that point.
    """
    graph, output = backward.graph, backward.graph.output_node()
    roundings = [node for node in graph.nodes if node.meta.get(_ROUNDS)]
    saved = [node for node in graph.find_nodes(op="placeholder") if not node.name.startswith("primals")]
    if not roundings or sum(map(bytes_of, saved)) <= sum(map(bytes_of, output.all_input_nodes)):
        return
    for rounding in roundings:
        moved = with_descendants([rounding]) - {output}
        if all(node is rounding or node.target in _VIEWS for node in moved):
            for node in [node for node in graph.nodes if node in moved]:
                output.prepend(node)
    backward.recompile()


def _is_scalar(tangent: fx.Node) -> bool:
    value: Any = tangent.meta.get("val")
    return is_strided(value) and value.dim() == 0 and generates_for(value.device)


def _find_region(tangent: fx.Node, tangents: list[fx.Node], results: list[fx.Node]) -> _Region | None:
    matmuls = tangent.graph.find_nodes(op="call_function", target=aten.mm.default)
    large = [node for matmul in matmuls for node in matmul.all_input_nodes if heights.is_large(bytes_of(node))]
    if not large:
        return None
    from_tangents = with_descendants(tangents)
    proportional = proportional_to(tangent, from_tangents)
    for gradient in filter(proportional.__contains__, large):
        region = _region_around(gradient, tangent, proportional, from_tangents, results)
        if region and all(map(_may_move, with_ancestors(region.ends) - with_ancestors(results) - region.steps)):
            return region
    return None


def _region_around(
    gradient: fx.Node, tangent: fx.Node, proportional: set[fx.Node], from_tangents: set[fx.Node], results: list[fx.Node]
) -> _Region | None:
    """None unless it leaves the backward with nothing as large as `gradient` to read or to make."""

    def is_wide(node: fx.Node) -> bool:
        return node.op == "call_function" and heights.is_as_large(elements_of(node), elements_of(gradient))

    def wide_neighbours(node: fx.Node) -> list[fx.Node]:
        earlier = () if node.target in MATMULS else node.all_input_nodes
        return [*filter(is_wide, earlier), *(x for x in node.users if is_wide(x) and x.target not in MATMULS)]

    def is_an_end(node: fx.Node) -> bool:
        if node.target in SUMS:
            return node in proportional
        return node.target is aten.mm.default and sum(x in from_tangents for x in node.args) == 1

    interior = reached([gradient], wide_neighbours)
    products = {node for node in interior if node.target in MATMULS}
    if not products or not interior.isdisjoint(results) or not proportional.issuperset(interior & from_tangents):
        return None
    readers = {user for node in interior for user in node.users if user in from_tangents} - interior
    if not all(is_an_end(node) and not (interior - proportional).intersection(node.args[:2]) for node in readers):
        return None
    saved_bytes = sum(elements_of(node) * _wide_dtype(node).itemsize for node in readers)
    if saved_bytes * (_SAVING_THAT_REPAYS_WIDENING if _must_be_widened(gradient) else 1) >= bytes_of(gradient):
        return None
    ends = [node for node in gradient.graph.nodes if node in readers]
    return _Region(tangent, products, ends, with_ancestors(ends) & from_tangents)


def _wide_dtype(node: fx.Node) -> torch.dtype:
    return compute_dtype(example_of(node).dtype)


def _must_be_widened(operand: fx.Node) -> bool:
    """Whether a matmul of it can give a float32 result only by being a float32 matmul, which is slower."""
    return example_of(operand).dtype != _wide_dtype(operand) and not widens_as_it_multiplies(device_of(operand))


def _may_move(node: fx.Node) -> bool:
    """Whether it has no effect, and gives the same value whenever it runs."""
    if node.op != "call_function":
        return node.op == "get_attr" or node.name.startswith("primals")
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)
    is_known = node.target.namespace in ("aten", "prims") or node.target in (annotations.stream, annotations.shard)
    is_pure = not (is_random(node.target) or mutates(node) or reveals_a_size(node))
    return is_known and is_pure and node.meta.get("partitioner_tag") != "must_be_in_backward"


def _compute_early(region: _Region) -> list[fx.Node]:
    tangent, graph = region.tangent, region.tangent.graph
    copies: dict[fx.Node, fx.Node] = {}
    steps = [node for node in graph.nodes if node in region.steps and node is not tangent]
    with graph.inserting_before(steps[0]):
        example = example_of(tangent)
        copies[tangent] = add_call(tangent, aten.full.default, [], 1, dtype=example.dtype, device=example.device)
        copies[tangent].meta = {"val": example_of(copies[tangent])}

    widened = functools.cache(_widened)
    unrounded: dict[fx.Node, fx.Node] = {}
    for node in steps:
        with graph.inserting_before(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: copies.get(operand, operand))
            copies[node] = add_call(node, node.target, *args, **kwargs)
            if node in region.ends:
                unrounded[node] = _unrounded(copies[node], widened)

    for node, value in unrounded.items():
        with graph.inserting_before(node):
            scaled = add_call(node, aten.mul.Tensor, value, tangent)
            if example_of(scaled).dtype != example_of(node).dtype:
                scaled = add_call(node, aten._to_copy.default, scaled, dtype=example_of(node).dtype)
                scaled.meta[_ROUNDS] = True
        node.replace_all_uses_with(scaled)
    graph.eliminate_dead_code()

    early = [value for value in unrounded.values() if value.users]
    for value in early:
        value.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    _hoist_above(region.products, with_ancestors(early))
    return early


def _unrounded(node: fx.Node, widened: Any) -> fx.Node:
    """The same matmul or sum, with its accumulator for a result."""
    dtype = _wide_dtype(node)
    if dtype == example_of(node).dtype:
        return node
    if node.target in SUMS:
        return add_call(node, node.target, *node.args, **{**node.kwargs, "dtype": dtype})
    if not _must_be_widened(node):
        return add_call(node, aten.mm.dtype, *node.args, dtype)
    return add_call(node, aten.mm.default, *(_through_transposes(operand, widened) for operand in node.args))


def _widened(node: fx.Node) -> fx.Node:
    return add_call(node, aten._to_copy.default, node, dtype=_wide_dtype(node))


def _through_transposes(node: Any, change: Any) -> fx.Node:
    """Changes what it is a transpose of, so that a matrix and its transpose share one copy."""
    if node.target is not aten.permute.default:
        return change(node)
    return add_call(node, node.target, _through_transposes(node.args[0], change), node.args[1])


def _hoist_above(products: set[fx.Node], needed: set[fx.Node]) -> None:
    """Moves what the gradients need besides the logits to before the logits.

    Collectives keep their order. So a count of labels must be summed over a mesh before the loss is.
    """
    nodes = list(next(iter(products)).graph.nodes)
    first = min(map(nodes.index, products))
    ready = set(nodes[:first])
    for node in nodes[first:]:
        if node in needed and node not in products and _may_move(node) and ready.issuperset(node.all_input_nodes):
            nodes[first].prepend(node)
            ready.add(node)

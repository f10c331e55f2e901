"""Finds the values of a backward that are proportional to one tangent: f(t) = t * f(1).

That is proved op by op. Backward code need not be linear, since a custom function or a hook may clip a gradient.
"""

from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.aten.choose import is_strided
from meshfuse.frontend.aten.rules import aten

SUMS = (aten.sum.default, aten.sum.dim_IntList)
# In float16 a small gradient would underflow without its tangent, which a loss scaler makes large.
_WIDE_RANGED = (torch.bfloat16, torch.float32, torch.float64)

_MOVES = (
    *(aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.expand.default, aten.alias.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.slice.Tensor, aten.select.int, aten.clone.default, aten._to_copy.default),
    *(annotations.stream, annotations.shard_gradient),
)
_SCALINGS = (
    *(aten.neg.default, aten.mul.Scalar, aten.div.Scalar, aten.div.Tensor),
    *(aten.tanh_backward.default, aten.sigmoid_backward.default, aten.threshold_backward.default),
    *(aten.gelu_backward.default, aten.silu_backward.default),
)
#: For each op, the ways in which it is linear: the arguments that must each be proportional or zero.
_LINEAR_IN: dict[Any, list[tuple[int, ...]]] = {
    **{op: [(0,)] for op in (*_MOVES, *_SCALINGS, *SUMS)},
    **{op: [(0, 1)] for op in (aten.add.Tensor, aten.sub.Tensor)},
    **{op: [(0, 1)] for op in (aten.slice_scatter.default, aten.select_scatter.default)},
    **{op: [(0, 2)] for op in (aten.masked_fill.Scalar, aten.constant_pad_nd.default, aten.index_put.default)},
    **{op: [(0, 3)] for op in (aten.scatter.src, aten.scatter.value, aten.scatter_add.default)},
    aten.mul.Tensor: [(0,), (1,)],
    aten.where.self: [(1, 2)],
}
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_FILL_VALUE_AT = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.new_full.default: 2,
}


def proportional_to(tangent: fx.Node, from_tangents: set[fx.Node]) -> set[fx.Node]:
    """It goes no further than the first matmul. `from_tangents` are the nodes that depend on any tangent."""
    found = {tangent} if _has_wide_range(tangent, tangent) else set()
    for node in tangent.graph.nodes:
        dependent = [operand for operand in node.all_input_nodes if operand in from_tangents]
        if not dependent or not found.issuperset(dependent) or not _has_wide_range(node, tangent):
            continue
        if _is_zero(node) or any(_is_linear_in(node, places, found) for places in _LINEAR_IN.get(node.target, ())):
            found.add(node)
    return found


def _has_wide_range(node: fx.Node, tangent: fx.Node) -> bool:
    value: Any = node.meta.get("val")
    return is_strided(value) and value.dtype in _WIDE_RANGED and value.device == tangent.meta["val"].device


def _is_linear_in(node: fx.Node, places: tuple[int, ...], proportional: set[fx.Node]) -> bool:
    arguments = (*node.args, 0) if node.target is aten.constant_pad_nd.default else node.args  # its default filler
    if len(arguments) <= max(places):
        return False
    others: list[fx.Node] = []
    fx.node.map_arg(([x for place, x in enumerate(arguments) if place not in places], node.kwargs), others.append)
    terms = [arguments[place] for place in places]
    return proportional.isdisjoint(others) and all(term in proportional or _is_zero(term) for term in terms)


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float) and value == 0
    if value.target in _FILL_VALUE_AT:
        return _is_zero(value.args[_FILL_VALUE_AT[value.target]])
    return value.target in _ZEROS or (value.target in _MOVES and _is_zero(value.args[0]))

"""Rewrites that save work and change no result."""

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.combiners import SUM
from meshfuse.graph.ir import (
    Cat,
    Full,
    Graph,
    Iota,
    Node,
    Pointwise,
    Reduce,
    Reshape,
    Result,
    Scatter,
    Store,
    View,
    position,
)
from meshfuse.graph.layout import MAX_INDEX_GROWTH, bind, index_growth, layout_of
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.symbolic import leaves_of, product

# A launch takes 4 KiB of arguments, and each piece of a cat may need a few pointers.
_MOST_PIECES = 128


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _simplified)


def _simplified(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
    match node.op:
        case Reduce(combiner, (dim,)) if combiner is SUM:
            return _sum_of_one_hot(builder, inputs[0], dim)
        case Scatter() if len(inputs) == 2:
            return scatter_into_view(builder, node, *inputs)
        case Cat(dim) if len(inputs) > _MOST_PIECES:
            return _cat_in_groups(builder, [Tensor(builder, piece) for piece in inputs], dim).node
        case Attention(is_backward=True, has_dropout=False):
            return builder.add(node.op, [_without_its_seed(builder, operand) for operand in inputs], None)
        case Reshape() if _is_tangled(inputs[0]):
            # Fusion never stores a view, and a copy gives it something to store.
            return Tensor(builder, inputs[0]).copy().reshape(node.shape).node
    return None


def _without_its_seed(builder: Builder, operand: Node) -> Node:
    """Without dropout, nothing reads the seed that attention returns. It would keep both calls out of a loop."""
    is_from_attention = isinstance(operand.op, Result) and isinstance(operand.inputs[0].op, Attention)
    if not is_from_attention or operand.type is None or len(operand.shape) > 1:
        return operand
    return builder.add(Store((1,) * len(operand.shape)), [], operand.type)


def _cat_in_groups(builder: Builder, pieces: list[Tensor], dim: int) -> Tensor:
    while len(pieces) > _MOST_PIECES:
        starts = range(0, len(pieces), _MOST_PIECES)
        pieces = [builder.cat(pieces[start : start + _MOST_PIECES], dim).stored() for start in starts]
    return builder.cat(pieces, dim)


def _is_tangled(node: Node) -> bool:
    """Whether it ends a chain of views with a large index, which no strides describe."""
    growth, view = 1, node
    while view.is_view:
        growth, view = growth * index_growth(view), view.inputs[0]
    return growth >= MAX_INDEX_GROWTH and layout_of(node) is None


def _sum_of_one_hot(builder: Builder, summed: Node, dim: int) -> Node | None:
    """The sum of where(iota == target, value, 0), which cross-entropy's gradient has, needs no loop."""
    dtype = summed.dtype
    if summed.op == Pointwise(P.cast):  # 16-bit numbers are summed in float32
        summed = summed.inputs[0]
    if summed.op != Pointwise(P.where) or summed.inputs[0].op != Pointwise(P.eq):
        return None
    (place, target), value, zero = summed.inputs[0].inputs, summed.inputs[1], summed.inputs[2]
    along = position(dim, summed.shape)
    if place.op != Iota(along) or not isinstance(zero.op, Full) or zero.op.value != 0:
        return None
    for operand in (target, value):
        if not isinstance(operand.op, View) or any(along in leaves_of(entry) for entry in operand.op.index):
            return None
    chosen, term = (Tensor(builder, operand).slice(dim, 0, 1) for operand in (target, value))
    in_range = (chosen >= 0) & (chosen < builder.iota(summed.shape[dim], (), summed.device).to(torch.int64))
    return (term.where(in_range, 0).to(dtype) + 0).node


def scatter_into_view(builder: Builder, outer: Node, base: Node, inner: Node) -> Node | None:
    """`x[a][b] = v` arrives as a scatter into a view of x, scattered back. Make it one scatter into x."""
    assert isinstance(outer.op, Scatter)
    if not isinstance(inner.op, Scatter) or product(inner.shape) == 0:
        return None
    if inner.inputs[0] is not Tensor(builder, base).view(inner.shape, outer.op.index).node:
        return None
    index = bind(outer.op.index, inner.shape, inner.op.index)
    return builder.add(Scatter(index, inner.op.wraps), [base, *inner.inputs[1:]], outer.type)

"""Pieces of tensors, and an op rebuilt to compute one piece of its results from pieces of its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import (
    Accumulate,
    Compound,
    Constant,
    Gather,
    Iota,
    Node,
    Reduce,
    Reshape,
    Result,
    Scan,
    Scatter,
    Shape,
    Store,
    TensorType,
    View,
    looked_up,
    looked_up_dims,
    positions,
)
from meshfuse.graph.layout import bind, dense_strides, memory_order
from meshfuse.graph.symbolic import Size, exact_quotient, hint, substitute


@dataclass(frozen=True)
class Span:
    """A range within a cut's extent."""

    start: Size
    length: Size


#: Which elements of a tensor a piece holds. Cuts of one dim must not overlap.
Piece = dict[Cut, Span]


def piece_from(shares: Iterable[tuple[Share, Span]]) -> Piece:
    """If a cut is listed twice, the later span is a part of the earlier one, and stands for both."""
    return {share: span for share, span in shares if isinstance(share, Cut)}


def piece_shape(shape: Shape, piece: Piece) -> Shape:
    extents = list(shape)
    for cut, span in piece.items():
        extents[cut.dim] = _quotient(extents[cut.dim], cut.extent) * span.length
    return tuple(extents)


def piece_strides(shape: Shape, strides: Shape, local_shape: Shape) -> Shape:
    """A piece is dense, with its dims in the same order in memory as those of the whole."""
    return strides if local_shape == shape else dense_strides(local_shape, memory_order(strides))


def take_piece(x: Tensor, piece: Piece) -> Tensor:
    # Inner cuts go first, which leaves the `outer` of the others as it is.
    for cut, span in sorted(piece.items(), key=lambda item: -hint(item[0].outer)):
        before, after = x.shape[: cut.dim], x.shape[cut.dim + 1 :]
        inner = _quotient(x.shape[cut.dim], cut.outer * cut.extent)
        shape = (*before, cut.outer * span.length * inner, *after)
        if 0 in shape:
            x = x.builder.full(0, replace(x.type, shape=shape))
        elif cut.outer == 1:
            x = x.slice(cut.dim, span.start * inner, span.length * inner)
        else:
            apart = x.reshape((*before, cut.outer, cut.extent * inner, *after))
            x = apart.slice(cut.dim + 1, span.start * inner, span.length * inner).reshape(shape)
    return x


def _quotient(dividend: Size, divisor: Size) -> Size:
    quotient = 0 if dividend == 0 else exact_quotient(dividend, divisor)
    assert quotient is not None, f"a cut of {divisor} does not fit an extent of {dividend}"
    return quotient


@dataclass(frozen=True)
class Pieces:
    """What a compound op is given to compute one piece of its results."""

    builder: Builder
    operation: Operation  # on whole tensors
    operands: Sequence[Node]  # the pieces that the cut asks for
    results: Sequence[Piece]
    types: Sequence[TensorType | None]  # of those pieces of the results
    is_empty: bool  # its range of some factor has no elements, which many library kernels reject

    def computed_by(self, op: Compound) -> list[Node]:
        whole = self.builder.add(op, self.operands, None)
        results = []
        for result, type in zip(self.operation.results, self.types):
            assert isinstance(result.op, Result)
            strides = piece_strides(result.shape, result.op.strides, type.shape) if type else ()
            results.append(self.builder.add(replace(result.op, strides=strides), [whole], type))
        return results

    def zeros(self) -> list[Node]:
        """With None for each result that is no tensor."""
        return [
            _zeros(self.builder, type, in_memory=True) if type else self.builder.add(Constant((), None), [], None)
            for type in self.types
        ]


def rebuild_for_piece(
    builder: Builder, operation: Operation, operands: Sequence[Node], splits: Sequence[tuple[Split, Span]]
) -> list[Node]:
    """The pieces of the operation's results, given the pieces of its operands that the splits ask for."""
    count, node = len(operation.results), operation.node
    pieces = [piece_from((split.results[n], span) for split, span in splits) for n in range(count)]
    types = [
        result.type and replace(result.type, shape=piece_shape(result.shape, piece))
        for result, piece in zip(operation.results, pieces)
    ]
    if isinstance(operation.op, Compound):
        is_empty = any(span.length == 0 for _, span in splits)
        return operation.op.for_piece(Pieces(builder, operation, operands, pieces, types, is_empty))
    if not splits:
        return [builder.add(operation.op, operands, node.type)]

    (type,), tensors = types, [Tensor(builder, operand) for operand in operands]
    assert type is not None
    if 0 in type.shape:
        return [_zeros(builder, type, in_memory=isinstance(operation.op, Store))]
    match operation.op:
        case Iota():
            return [take_piece(builder.tensor(operation.op, [], node.tensor_type), pieces[0]).node]
        case Reshape():
            return [tensors[0].reshape(type.shape).node]
        case View(index):
            return [tensors[0].view(type.shape, _walking(index, node.shape, type.shape)).node]
        case Reduce(combiner, dims, part):
            return [tensors[0].reduce(combiner, dims, *tensors[1:], part=part).node]
        case Store(strides, distinct):
            return [builder.add(Store(piece_strides(node.shape, strides, type.shape), distinct), operands, type)]
        case Scatter(index, wraps):
            return [
                builder.add(Scatter(_walking(index, node.inputs[1].shape, tensors[1].shape), wraps), operands, type)
            ]
        case Scan(combiner, dim, part):
            return [tensors[0].scan(combiner, dim, *tensors[1:])[part].node]
        case Accumulate():
            return [_accumulate(node, tensors, pieces[0]).node]
        case Gather():
            return [_gather(node, tensors, type, piece_from((split.operands[0], span) for split, span in splits)).node]
    return [builder.add(operation.op, operands, type)]


def _walking(index: Sequence[Size], shape: Shape, local_shape: Shape) -> tuple[Size, ...]:
    return bind(index, shape, positions(local_shape))


def _zeros(builder: Builder, type: TensorType, in_memory: bool) -> Node:
    zeros = builder.full(0, type)
    return (zeros.stored(distinct=True) if in_memory else zeros).node


def looked_up_range(piece: Piece, dim: int, extent: Size) -> Span | None:
    """The range that a piece holds of a dim that is looked up, unless it holds it all."""
    for cut, span in piece.items():
        if cut.dim == dim:
            inner = _quotient(extent, cut.extent)
            return Span(span.start * inner, span.length * inner)
    return None


def _accumulate(node: Node, operands: list[Tensor], piece: Piece) -> Tensor:
    """A piece of a dim that is looked up counts from its own start, which puts the other indices out of range."""
    assert isinstance(node.op, Accumulate)
    base, values, *indices = operands
    if 0 in values.shape:
        return base
    index = list(_walking(node.op.index, node.inputs[1].shape, values.shape))
    for dim, number in looked_up_dims(node.op.index).items():
        if rows := looked_up_range(piece, dim, node.shape[dim]):
            indices[number] = indices[number].to(torch.int64) - base.size(rows.start)
            index[dim] = looked_up(number, rows.length)
    return base.builder.tensor(replace(node.op, index=tuple(index)), [base, values, *indices], base.type)


def _gather(node: Node, operands: list[Tensor], type: TensorType, source_piece: Piece) -> Tensor:
    assert isinstance(node.op, Gather)
    builder, index = operands[0].builder, _walking(node.op.index, node.shape, type.shape)
    for dim, extent in enumerate(node.inputs[0].shape):
        if index[dim] == looked_up(0, extent) and (rows := looked_up_range(source_piece, dim, extent)):
            break
    else:
        return builder.tensor(replace(node.op, index=index), operands, type)

    source, wanted = operands[0], operands[1].to(torch.int64)
    nothing = -0.0 if type.dtype.is_floating_point else 0  # adding it changes no value, not even -0.0
    if rows.length == 0:  # one row of nothing, so that this piece too notices a bad index
        shape = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
        source = builder.full(nothing, replace(source.type, shape=shape)).stored()
    if node.op.wraps:
        wanted = wanted.unless(wanted < 0, wanted + wanted.size(extent))
    local = wanted - wanted.size(rows.start)
    is_ours = (local >= 0) & (local < local.size(rows.length))
    # An index outside the whole table is kept, and so fails in every piece.
    is_valid = (wanted >= 0) & (wanted < wanted.size(extent))
    index = tuple(substitute(entry, {index[dim]: looked_up(0, source.shape[dim])}) for entry in index)
    found = builder.tensor(Gather(index, wraps=False), [source, local.where(is_ours, wanted.unless(is_valid, 0))], type)
    return found.where(is_ours, nothing)

"""Pieces of tensors, and an op rebuilt to compute one piece of its results from pieces of its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import SUM
from meshfuse.graph.factors import Cut, Operation, Share, Split, aten
from meshfuse.graph.ir import (
    Call,
    Gather,
    Iota,
    Node,
    Reduce,
    Reshape,
    Result,
    Scatter,
    Shape,
    Store,
    TensorType,
    View,
    looked_up,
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
    if isinstance(operation.op, Call):
        return _call(builder, operation, operands, types, pieces, is_empty=any(s.length == 0 for _, s in splits))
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
        case Gather():
            return [_gather(node, tensors, type, piece_from((split.operands[0], span) for split, span in splits)).node]
    return [builder.add(operation.op, operands, type)]


def _walking(index: Sequence[Size], shape: Shape, local_shape: Shape) -> tuple[Size, ...]:
    return bind(index, shape, positions(local_shape))


def _zeros(builder: Builder, type: TensorType, in_memory: bool) -> Node:
    zeros = builder.full(0, type)
    return (zeros.stored(distinct=True) if in_memory else zeros).node


def _rows(piece: Piece, dim: int, extent: Size) -> Span | None:
    """The range that a piece holds of a dim that is looked up, unless it holds it all."""
    for cut, span in piece.items():
        if cut.dim == dim:
            inner = _quotient(extent, cut.extent)
            return Span(span.start * inner, span.length * inner)
    return None


def _number(like: Tensor, size: Size) -> Tensor:
    return like.builder.iota(size, (), like.device)


def _gather(node: Node, operands: list[Tensor], type: TensorType, source_piece: Piece) -> Tensor:
    assert isinstance(node.op, Gather)
    builder, index = operands[0].builder, _walking(node.op.index, node.shape, type.shape)
    for dim, extent in enumerate(node.inputs[0].shape):
        if index[dim] == looked_up(0, extent) and (rows := _rows(source_piece, dim, extent)):
            break
    else:
        return builder.tensor(Gather(index, node.op.wraps), operands, type)

    source, wanted = operands[0], operands[1].to(torch.int64)
    nothing = -0.0 if type.dtype.is_floating_point else 0  # adding it changes no value, not even -0.0
    if rows.length == 0:  # one row of nothing, so that this piece too notices a bad index
        shape = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
        source = builder.full(nothing, replace(source.type, shape=shape)).stored()
    if node.op.wraps:
        wanted = wanted.unless(wanted < 0, wanted + _number(wanted, extent))
    local = wanted - _number(wanted, rows.start)
    is_ours = (local >= 0) & (local < _number(local, rows.length))
    # An index outside the whole table is kept, and so fails in every piece.
    is_valid = (wanted >= 0) & (wanted < _number(wanted, extent))
    index = tuple(substitute(entry, {index[dim]: looked_up(0, source.shape[dim])}) for entry in index)
    found = builder.tensor(Gather(index, wraps=False), [source, local.where(is_ours, wanted.unless(is_valid, 0))], type)
    return found.where(is_ours, nothing)


def _call(
    builder: Builder,
    operation: Operation,
    operands: Sequence[Node],
    types: Sequence[TensorType | None],
    pieces: Sequence[Piece],
    is_empty: bool,
) -> list[Node]:
    op = operation.op
    assert isinstance(op, Call)
    # Many library kernels reject an empty tensor. These two take one, and still have their addend to add.
    if is_empty and op.target not in (aten.addmm.default, aten.baddbmm.default):
        return [
            _of_no_elements(builder, op, operands, result, type) if type else _none(builder, result)
            for result, type in zip(operation.results, types)
        ]
    if op.target is aten.embedding_dense_backward.default and (rows := _rows(pieces[0], 0, op.args[2])):
        return [_embedding_backward(*(Tensor(builder, operand) for operand in operands), op, rows).node]  # type: ignore[call-arg, arg-type]
    if op.target is aten.convolution_backward.default and op.args[3] is not None:
        op = replace(op, args=(*op.args[:3], [operands[0].shape[1]], *op.args[4:]))  # the bias's shape

    call = builder.add(op, operands, None)
    results = []
    for result, type in zip(operation.results, types):
        assert isinstance(result.op, Result)
        strides = piece_strides(result.shape, result.op.strides, type.shape) if type else ()
        results.append(builder.add(replace(result.op, strides=strides), [call], type))
    return results


def _of_no_elements(builder: Builder, op: Call, operands: Sequence[Node], result: Node, type: TensorType) -> Node:
    """Zeros, except that a convolution with no input channels still has its bias, and the bias its gradient."""
    assert isinstance(result.op, Result)
    if 0 not in type.shape and op.target is aten.convolution.default and len(operands) == 3:
        bias = Tensor(builder, operands[2])
        return bias.reshape(bias.shape + (1,) * (len(type.shape) - 2)).expand(type.shape).stored().node
    if 0 not in type.shape and op.target is aten.convolution_backward.default and result.op.path == (2,):
        return bias_gradient(Tensor(builder, operands[0])).to(type.dtype).stored().node
    return _zeros(builder, type, in_memory=True)


def bias_gradient(grad: Tensor) -> Tensor:
    """Of a convolution whose result has this gradient, in its accumulation type."""
    return grad.widened().reduce(SUM, [0, *range(2, grad.rank)]).reshape((grad.shape[1],))


def _nothing() -> None:
    return None


def _none(builder: Builder, result: Node) -> Node:
    return builder.add(Result((), ()), [builder.add(Call(_nothing, (), {}, is_listed=False), [], None)], result.type)


def _embedding_backward(grad: Tensor, indices: Tensor, op: Call, rows: Span) -> Tensor:
    """Indices that belong to other pieces go to one extra row, which as the padding row is skipped."""
    builder, indices = grad.builder, indices.to(torch.int64)
    local = indices - _number(indices, rows.start)
    is_ours = (local >= 0) & (local < _number(local, rows.length)) & indices.differs(_number(indices, op.args[3]))
    local = local.where(is_ours, _number(local, rows.length)).stored()
    op = replace(op, args=(*op.args[:2], rows.length + 1, rows.length, *op.args[4:]))
    type = replace(grad.type, shape=(rows.length + 1, grad.shape[-1]))
    table = builder.add(Result(dense_strides(type.shape), ()), [builder.add(op, [grad.node, local.node], None)], type)
    return Tensor(builder, table).slice(0, 0, rows.length)

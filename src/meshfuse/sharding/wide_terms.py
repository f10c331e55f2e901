"""Calls that leave each rank one term of a 16-bit sum. They compute it in float32, and the complete sum rounds once.

The terms of a bfloat16 matrix product are the exception, and stay as they are. Convolutions and attention are products.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Operation, Split, aten
from meshfuse.graph.ir import Call, Node, Operand, Result
from meshfuse.graph.layout import layout_of
from meshfuse.graph.pieces import Span, bias_gradient, rebuild_for_piece
from meshfuse.sharding.forms import strides_like
from meshfuse.sharding.placement import Sharding

Splits = Sequence[tuple[Split, Span]]

# On CUDA these read 16-bit operands and return their float32 accumulator.
_WITH_A_WIDE_RESULT = {
    aten.mm.default: aten.mm.dtype,
    aten.addmm.default: aten.mm.dtype,
    aten.bmm.default: aten.bmm.dtype,
    aten.baddbmm.default: aten.bmm.dtype,
}


def has_wide_terms(node: Node, sharding: Sharding) -> bool:
    """Whether the ranks hold a 16-bit value as float32 terms."""
    if not (sharding.is_partial and isinstance(node.op, Result) and node.dtype in HALF_DTYPES):
        return False
    call = node.inputs[0].op
    assert isinstance(call, Call)
    is_a_plain_sum = call.target is aten.embedding_dense_backward.default or _is_bias_gradient(node)
    return is_a_plain_sum or node.dtype == torch.float16


def rebuild_with_wide_terms(
    builder: Builder, operation: Operation, operands: Sequence[Node], splits: Splits, wide: Sequence[Node]
) -> list[Node]:
    """The pieces of a call's results, of which those in `wide` are float32."""
    assert isinstance(operation.op, Call)
    if all(map(_is_bias_gradient, wide)):
        return _with_wide_bias_gradient(builder, operation, operands, splits)
    widened = replace(operation, results=tuple(map(_in_float32, operation.results)))
    if wide[0].device.type == "cuda" and operation.op.target in _WITH_A_WIDE_RESULT and not operation.op.kwargs:
        return [_product_accumulator(builder, widened, operands, splits)]
    wide_operands = [_converted(builder, x, torch.float32) if _is_16_bit(x) else x for x in operands]
    pieces = rebuild_for_piece(builder, widened, wide_operands, splits)
    return [
        _converted(builder, piece, result.dtype) if _is_16_bit(result) and result not in wide else piece
        for result, piece in zip(operation.results, pieces)
    ]


def _product_accumulator(builder: Builder, operation: Operation, operands: Sequence[Node], splits: Splits) -> Node:
    assert isinstance(operation.op, Call)
    call = Call(_WITH_A_WIDE_RESULT[operation.op.target], (Operand(0), Operand(1), torch.float32), {})
    *addends, left, right = operands
    (product,) = rebuild_for_piece(builder, replace(operation, op=call), [left, right], splits)
    return (Tensor(builder, product) + Tensor(builder, addends[0]).widened()).node if addends else product


def _with_wide_bias_gradient(
    builder: Builder, operation: Operation, operands: Sequence[Node], splits: Splits
) -> list[Node]:
    """The convolution's other gradients still come from the call."""
    assert isinstance(operation.op, Call)
    *arguments, wanted = operation.op.args
    call = replace(operation.op, args=(*arguments, [*wanted[:2], False]))
    results = tuple(replace(x, type=None) if _is_bias_gradient(x) else x for x in operation.results)
    pieces = rebuild_for_piece(builder, replace(operation, op=call, results=results), operands, splits)
    gradient = bias_gradient(Tensor(builder, operands[0])).node
    return [gradient if _is_bias_gradient(result) else piece for result, piece in zip(operation.results, pieces)]


def _is_bias_gradient(result: Node) -> bool:
    call = result.inputs[0].op
    assert isinstance(call, Call) and isinstance(result.op, Result)
    return call.target is aten.convolution_backward.default and result.op.path == (2,)


def _is_16_bit(node: Node) -> bool:
    return node.type is not None and node.dtype in HALF_DTYPES


def _in_float32(result: Node) -> Node:
    return replace(result, type=replace(result.tensor_type, dtype=torch.float32)) if _is_16_bit(result) else result


def _converted(builder: Builder, node: Node, dtype: torch.dtype) -> Node:
    """A copy in memory, with its dims in the same order."""
    layout = layout_of(node)
    return Tensor(builder, node).to(dtype).stored(strides_like(layout.strides, node.shape) if layout else None).node

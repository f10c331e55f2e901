"""Calls that leave each rank one term of a 16-bit sum. They compute it in float32, and the complete sum rounds once.

The terms of a bfloat16 matrix product are the exception, and stay as they are. Convolutions and attention are products.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Operation, Split
from meshfuse.graph.ir import Node, Result
from meshfuse.graph.layout import layout_of
from meshfuse.graph.ops.call import Call, aten
from meshfuse.graph.ops.library import bias_gradient
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.pieces import Span, rebuild_for_piece
from meshfuse.sharding.forms import strides_like
from meshfuse.sharding.placement import Sharding

Splits = Sequence[tuple[Split, Span]]


def has_wide_terms(node: Node, sharding: Sharding) -> bool:
    """Whether the ranks hold a 16-bit value as float32 terms."""
    if not (sharding.is_partial and isinstance(node.op, Result) and node.dtype in HALF_DTYPES):
        return False
    return _is_bias_gradient(node) or node.dtype == torch.float16


def rebuild_with_wide_terms(
    builder: Builder, operation: Operation, operands: Sequence[Node], splits: Splits, wide: Sequence[Node]
) -> list[Node]:
    """The pieces of a call's results, of which those in `wide` are float32."""
    if all(map(_is_bias_gradient, wide)):
        return _with_wide_bias_gradient(builder, operation, operands, splits)
    widened = replace(operation, results=tuple(map(_in_float32, operation.results)))
    if _can_return_its_accumulator(operation):
        return [_product_accumulator(builder, widened, operands, splits)]
    wide_operands = [_converted(builder, x, torch.float32) if _is_16_bit(x) else x for x in operands]
    pieces = rebuild_for_piece(builder, widened, wide_operands, splits)
    return [
        _converted(builder, piece, result.dtype) if _is_16_bit(result) and result not in wide else piece
        for result, piece in zip(operation.results, pieces)
    ]


def _can_return_its_accumulator(operation: Operation) -> bool:
    """On CUDA the library can multiply 16-bit matrices into a float32 result."""
    right = operation.operands[-1]
    is_plain = isinstance(operation.op, Matmul) and not operation.op.is_scaled
    return is_plain and right.device.type == "cuda" and len(right.shape) > 1


def _product_accumulator(builder: Builder, operation: Operation, operands: Sequence[Node], splits: Splits) -> Node:
    matmul = Matmul(result_dtype=torch.float32)
    *addends, left, right = operands
    (product,) = rebuild_for_piece(builder, replace(operation, op=matmul), [left, right], splits)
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
    assert isinstance(result.op, Result)
    return isinstance(call, Call) and call.target is aten.convolution_backward.default and result.op.path == (2,)


def _is_16_bit(node: Node) -> bool:
    return node.type is not None and node.dtype in HALF_DTYPES


def _in_float32(result: Node) -> Node:
    return replace(result, type=replace(result.tensor_type, dtype=torch.float32)) if _is_16_bit(result) else result


def _converted(builder: Builder, node: Node, dtype: torch.dtype) -> Node:
    """A copy in memory, with its dims in the same order."""
    layout = layout_of(node)
    return Tensor(builder, node).to(dtype).stored(strides_like(layout.strides, node.shape) if layout else None).node

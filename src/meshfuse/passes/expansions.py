"""Products and attention, written in primitives so that they fuse like any other reduction."""

import math
from collections.abc import Sequence

import torch

from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import ATTEND_OR_ZERO, DOT, Combiner
from meshfuse.graph.ir import TensorType, positions
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.symbolic import Expr, Size, hint
from meshfuse.passes.masks import with_hidden_tokens_marked


def expand_matmul(op: Matmul, operands: Sequence[Tensor], type: TensorType, left_is_weight: bool) -> Tensor:
    *addends, left, right = operands
    left, right = as_matrices(left), as_matrices(right, is_column=True)
    if left_is_weight:
        total = dot_products(right.permute([0, 2, 1]), left).permute([0, 2, 1])
    else:
        total = dot_products(left, right.permute([0, 2, 1]))
    total = total.reshape(type.shape)
    if op.alpha != 1:
        total = total * op.alpha
    if isinstance(op.beta, Expr):
        is_added = total.builder.iota(op.beta, type.shape, type.device) > 0
        total = (total + addends[0].to(torch.float32)).where(is_added, total)
    elif addends and op.beta != 0:  # as in eager, an addend that is scaled by 0 may hold NaNs
        addend = addends[0].to(torch.float32)
        total = total + (addend if op.beta == 1 else addend * op.beta)
    return total.to(type.dtype)


def as_matrices(x: Tensor, is_column: bool = False) -> Tensor:
    """With one batch dim. A vector becomes a row, or a column."""
    shape = (*x.shape, 1) if is_column and x.rank == 1 else x.shape
    return x.reshape((1,) * (3 - len(shape)) + shape)


def dot_products(activations: Tensor, weights: Tensor) -> Tensor:
    """From (..., rows, depth) and (..., columns, depth) to (..., rows, columns), in float32."""
    *batch, rows, depth = activations.shape
    shape = (*batch, rows, weights.shape[-2], depth)
    left = activations.reshape((*batch, rows, 1, depth)).expand(shape)
    right = weights.reshape((*weights.shape[:-2], 1, *weights.shape[-2:])).expand(shape)
    if depth == 1:  # a sum starts from 0, so a product of -0 gives 0
        return (left.to(torch.float32) * right.to(torch.float32) + 0).reshape(shape[:-1])
    return left.reduce(DOT, [len(shape) - 1], right).reshape(shape[:-1])


def soft_average(combiner: Combiner, scores: Tensor, values: Tensor) -> Tensor:
    """From (..., rows, tokens) and (..., tokens, features) to (..., rows, features), in float32."""
    shape = (*scores.shape, values.shape[-1])
    weighting = scores.reshape((*scores.shape, 1)).expand(shape)
    averaged = values.reshape((*values.shape[:-2], 1, *values.shape[-2:])).expand(shape)
    return weighting.reduce(combiner, [len(shape) - 2], averaged, part=2).reshape((*shape[:-2], shape[-1]))


def expand_attention(op: Attention, operands: Sequence[Tensor], type: TensorType) -> Tensor:
    query, key, value = operands[:3]
    builder, arguments = query.builder, op.call.arguments
    key, value = (_for_each_head(x, query.shape[1]) for x in (key, value))
    scale = arguments["scale"]
    scores = dot_products(query, key) * (hint(query.shape[-1]) ** -0.5 if scale is None else scale)
    if mask := op.operand([operand.node for operand in operands], "attn_mask", "attn_bias"):
        scores = scores + Tensor(builder, mask).to(torch.float32)
    if arguments["is_causal"]:
        *_, row, token = positions(scores.shape)
        scores = scores.where(builder.iota(row - token, scores.shape, scores.device) >= 0, -math.inf)
    return soft_average(ATTEND_OR_ZERO, with_hidden_tokens_marked(scores), value).to(type.dtype)


def _for_each_head(x: Tensor, heads: Size) -> Tensor:
    """Grouped keys or values, as each query head sees them."""
    batch, groups, *rest = x.shape
    return (
        x.reshape((batch, groups, 1, *rest))
        .expand((batch, groups, heads // groups, *rest))
        .reshape((batch, heads, *rest))
    )

"""Scaled dot-product attention, with its backward as an op of its own.

PyTorch's flash kernels do the work where they can. Elsewhere the scores are written out and softmax is fused.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.nvfuser.axes import sized
from meshfuse.nvfuser.dtypes import widened
from meshfuse.nvfuser.fusion import current
from meshfuse.nvfuser.ops import operands, philox
from meshfuse.nvfuser.ops.operands import new_tensor
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.values import Step, TensorView

aten = torch.ops.aten

_HEAD_ALIGNMENT = 8
_WIDEST_FLASH_HEAD = 256


def _checked(name: str, *given: Any) -> list[TensorView]:
    tensors = [operands.tensor(name, x) for x in given]
    operands.require_one_dtype(name, *tensors)
    if len({x.ndim for x in tensors}) > 1 or tensors[0].ndim < 4 or not tensors[0].torch_dtype.is_floating_point:
        found = ", ".join(f"{x.name} is {x.dtype()} of rank {x.ndim}" for x in tensors)
        raise RuntimeError(f"{name}() takes floats shaped [batch..., heads, tokens, features], but {found}")
    return tensors


@op("sdpfa_fwd")
def sdpfa_fwd(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    dropout_p: Any = None,
    is_causal: Any = None,
    scale: Any = None,
) -> tuple[TensorView, ...]:
    """The result, each row's logsumexp, and the seed and offset of the dropout."""
    q, k, v = _checked("sdpfa_fwd", query, key, value)
    if not all(x is None or isinstance(x, TensorView) for x in (bias, mask)):
        bias, mask, dropout_p, is_causal, scale = None, None, *_before_bias(bias, mask, dropout_p, is_causal, scale)
    if mask is not None and mask.torch_dtype != torch.bool:
        raise RuntimeError(f"sdpfa_fwd() takes a Bool mask, but {mask.name} is {mask.dtype()}")
    given = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    options = {keyword: operands.optional_scalar("sdpfa_fwd", x) for keyword, x in given.items()}
    step = Step("sdpfa_fwd", [q, k, v], {"bias": bias, "mask": mask, **options}, _forward, [*options.values()], [-2])
    results = (
        new_tensor(q.torch_dtype, [*q.axes[:-1], v.axes[-1]]),
        new_tensor(widened(q.torch_dtype), q.axes[:-1]),
        new_tensor(torch.uint64, [sized(2)]),
        new_tensor(torch.uint64, []),
    )
    return current().record(step, results)


def _before_bias(fourth: Any, fifth: Any, sixth: Any, is_causal: Any, scale: Any) -> tuple[Any, Any, Any]:
    """Older releases had no bias or mask, and took `dropout_p`, `is_causal` and `scale` in their positions."""
    return fourth, is_causal if fifth is None else fifth, scale if sixth is None else sixth


@op("sdpfa_bwd", log_sumexp="logsumexp")
def sdpfa_bwd(
    grad_output: Any,
    query: Any,
    key: Any,
    value: Any,
    output: Any,
    logsumexp: Any,
    dropout_p: Any,
    is_causal: Any,
    philox_seed: Any,
    philox_offset: Any,
    scale: Any = None,
) -> tuple[TensorView, ...]:
    tensors = _checked("sdpfa_bwd", grad_output, query, key, value, output)
    rows, seed, offset = (operands.tensor("sdpfa_bwd", x) for x in (logsumexp, philox_seed, philox_offset))
    dropout, causal, factor = (operands.optional_scalar("sdpfa_bwd", x) for x in (dropout_p, is_causal, scale))
    given = [*tensors, rows, dropout, causal, seed, offset, factor]
    step = Step("sdpfa_bwd", given, {}, _backward, numbers=[dropout, causal, factor], summed=[-2])
    return current().record(step, tuple(new_tensor(x.torch_dtype, x.axes) for x in tensors[1:4]))


def _has_flash_kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float, is_causal: bool) -> bool:
    """The backward must choose as the forward did, since each way draws its own dropout."""
    if q.size(-1) != v.size(-1) or q.shape[:-2] != k.shape[:-2] or 0 in (q.numel(), k.numel()):
        return False
    if q.device.type == "cpu":
        return not dropout
    is_square_enough = not is_causal or q.size(-2) == k.size(-2)  # or CUDA's mask would start from the other corner
    return q.is_cuda and q.dtype.itemsize == 2 and q.size(-1) <= _WIDEST_FLASH_HEAD and is_square_enough


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, dropout: Any, is_causal: Any, scale: Any
) -> tuple[Tensor, ...]:
    dropout, is_causal, scale = _settings(q, dropout, is_causal, scale)
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    if bias is None and mask is None and _has_flash_kernel(q, k, v, dropout, is_causal):
        heads = [_for_flash(x) for x in (q, k, v)]
        if q.is_cuda:
            results = aten._scaled_dot_product_flash_attention(*heads, dropout, is_causal, scale=scale)
            result, rows, seed, offset = results[0], results[1], results[6], results[7]
        else:
            result, rows = aten._scaled_dot_product_flash_attention_for_cpu(*heads, 0.0, is_causal, scale=scale)
        return _from_flash(result, q), rows.unflatten(0, q.shape[:-3]), seed, offset

    scores = _scores(q, k, is_causal, scale)
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    rows = scores.logsumexp(-1)
    weights = _weights(scores, rows)
    if dropout:
        seed = torch.randint(2**62, (2,)).view(torch.uint64)
        weights = weights * _dropout_factors(weights, seed, dropout)
    result = (weights @ v.to(weights.dtype)).to(q.dtype)
    return _laid_out_like(q, result) if result.shape == q.shape else result, rows, seed, offset


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    rows: Tensor,
    dropout: Any,
    is_causal: Any,
    seed: Tensor,
    offset: Tensor,
    scale: Any,
) -> tuple[Tensor, ...]:
    dropout, is_causal, scale = _settings(q, dropout, is_causal, scale)
    if _has_flash_kernel(q, k, v, dropout, is_causal):
        saved = [*map(_for_flash, (grad, q, k, v, result)), rows.flatten(0, -3)]
        if q.is_cuda:
            gradients = aten._scaled_dot_product_flash_attention_backward(
                *saved, None, None, q.size(-2), k.size(-2), dropout, is_causal, seed, offset, scale=scale
            )
        else:
            gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*saved, 0.0, is_causal, scale=scale)
        return tuple(map(_from_flash, gradients, (q, k, v)))

    weights = _weights(_scores(q, k, is_causal, scale), rows)
    grad, wide_q, wide_k, wide_v, result = (x.to(weights.dtype) for x in (grad, q, k, v, result))
    factors = _dropout_factors(weights, seed, dropout) if dropout else 1
    grad_scores = weights * ((grad @ wide_v.mT) * factors - (grad * result).sum(-1, keepdim=True)) * scale
    gradients = grad_scores @ wide_k, grad_scores.mT @ wide_q, (weights * factors).mT @ grad
    return tuple(_laid_out_like(x, grad.sum_to_size(x.shape).to(x.dtype)) for grad, x in zip(gradients, (q, k, v)))


def _settings(q: Tensor, dropout: Any, is_causal: Any, scale: Any) -> tuple[float, bool, float]:
    if dropout is not None and not 0 <= dropout < 1:
        raise RuntimeError(f"dropout_p must be at least 0 and less than 1, but it is {dropout}")
    return float(dropout or 0), bool(is_causal), 1 / math.sqrt(int(q.size(-1))) if scale is None else float(scale)


def _for_flash(x: Tensor) -> Tensor:
    """With one batch axis, and features that are dense and, on a GPU, aligned."""
    x = x.flatten(0, -4)
    if x.is_cuda and x.size(-1) % _HEAD_ALIGNMENT:
        return F.pad(x, (0, -x.size(-1) % _HEAD_ALIGNMENT)).contiguous()
    return x if x.stride(-1) == 1 else x.contiguous()


def _from_flash(x: Tensor, like: Tensor) -> Tensor:
    return _laid_out_like(like, x[..., : like.size(-1)].unflatten(0, like.shape[:-3]))


def _laid_out_like(like: Tensor, x: Tensor) -> Tensor:
    return x if x.stride() == like.stride() else torch.empty_like(like).copy_(x)


def _scores(q: Tensor, k: Tensor, is_causal: bool, scale: float) -> Tensor:
    scores = (q.to(widened(q.dtype)) @ k.to(widened(k.dtype)).mT) * scale
    if is_causal:
        return scores.masked_fill(torch.arange(k.size(-2)) > torch.arange(q.size(-2)).unsqueeze(1), -math.inf)
    return scores


def _weights(scores: Tensor, rows: Tensor) -> Tensor:
    """A row that is masked out altogether attends to nothing, as in torch."""
    return torch.where(scores == -math.inf, 0, (scores - rows.unsqueeze(-1)).exp())


def _dropout_factors(weights: Tensor, seed: Tensor, dropout: float) -> Tensor:
    key = philox.key_of(*seed.view(torch.int64).unbind())
    is_kept = philox.uniform(key, weights.shape, torch.float32) >= dropout
    return is_kept.to(weights.dtype) / (1 - dropout)

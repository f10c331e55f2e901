"""The ops that AOTAutograd takes apart before we see them.

Most are torch's own decompositions, for the long tail. Ours are those whose insides decide what is saved for
backward: taken apart this early, they leave an input and a few statistics to save instead of a wide result.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten import RULES
from meshfuse.frontend.aten.checks import checked
from meshfuse.frontend.torch_internals import core_aten_decompositions, get_decompositions, suggest_memory_format
from meshfuse.graph.arithmetic import compute_dtype

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # the `reduction` argument of a loss
_LEAST_LOG = -100  # where eager's binary cross-entropy clamps a logarithm

# PyTorch's kernel is faster than the decomposition, or repeats bit for bit where the decomposition would not.
_KEPT_WHOLE = (
    *(aten._scaled_dot_product_flash_attention_for_cpu, aten.baddbmm, aten.mv, aten.dot, aten.vdot),
    *(aten.col2im, aten.unfold_backward, aten._euclidean_dist),
    *(aten.isin, aten.max_unpool2d, aten.max_unpool3d),
)
# These have rules, but the partitioner takes them to be unfusible, and would save their operands for backward.
_OPAQUE_TO_THE_PARTITIONER = (
    *(aten.detach, aten.transpose, aten.t, aten.fill, aten.floor_divide),
    *(aten.ones_like, aten.new_full, aten.new_ones),
)
_ALSO_DECOMPOSED = (
    *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional),
    *(aten._native_batch_norm_legit_no_training, aten._batch_norm_with_update_functional),
    *(aten._batch_norm_no_update, aten.batch_norm_backward, aten._fused_rms_norm, aten.mish_backward),
    *(aten.permute_copy, aten.view_copy, aten.narrow_copy, aten.unbind_copy),
)
_EVENLY_SPACED = (aten.linspace, aten.logspace)
_PADS_FROM_THE_EDGE = (
    *(aten.reflection_pad2d.default, aten.reflection_pad3d.default),
    *(aten.replication_pad2d.default, aten.replication_pad3d.default),
)
_INDEX_FILLS = (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    wide = x.contiguous().to(compute_dtype(x.dtype))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    """Compares each class with the target, where the stock decomposition scatters into a tensor as large as x."""
    counted = target != ignore_index
    scale = -(grad / total if reduction == _MEAN else grad)
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).long().reshape(-1)].reshape(target.shape)
    scale = torch.where(counted, scale, 0)
    is_target = torch.arange(x.shape[-1], device=x.device) == target.unsqueeze(-1)
    return torch.where(is_target, scale.unsqueeze(-1), 0).reshape(x.shape)


def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    """Checks each element where it is used. The stock decomposition checks nothing, or calls an assertion."""
    p, y = (
        _probabilities(values, f"all elements of {name} should be between 0 and 1").to(compute_dtype(x.dtype))
        for name, values in (("input", x), ("target", target))
    )
    loss = (y - 1) * (-p).log1p().clamp_min(_LEAST_LOG) - y * p.log().clamp_min(_LEAST_LOG)
    loss = loss if weight is None else loss * weight
    return (loss.mean() if reduction == _MEAN else loss.sum() if reduction == _SUM else loss).to(x.dtype)


def _probabilities(x: Tensor, message: str) -> Tensor:
    return checked(x, (x >= 0) & (x <= 1), message)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    dtype = compute_dtype(x.dtype)
    grouped = x.to(dtype).reshape(n, groups, channels // groups, area)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight.to(dtype).view(groups, -1, 1)
    memory_format = suggest_memory_format(x)
    if memory_format == torch.contiguous_format:
        result = (grouped - mean) * scale
        result = result if bias is None else result + bias.to(dtype).view(groups, -1, 1)
    else:
        # With a scale and a shift for each channel, a vector of channels need not know where groups end.
        shift = -mean * scale if bias is None else bias.to(dtype).view(groups, -1, 1) - mean * scale
        result = torch.addcmul(shift, grouped, scale)
    statistics_dtype = next((parameter.dtype for parameter in (weight, bias) if parameter is not None), x.dtype)
    statistics = (statistic.reshape(n, groups).to(statistics_dtype) for statistic in (mean, rstd))
    return result.reshape(x.shape).to(x.dtype).contiguous(memory_format=memory_format), *statistics  # type: ignore[return-value]


def weighted_bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """In torch 2.11 the fake result is an integer tensor, whatever the weights are."""
    if weights is None or weights.dim() != 1 or x.dim() != 1:
        return NotImplemented
    if guard_or_false(x.numel() == 0) or guard_or_false(weights.numel() != x.numel()):
        return NotImplemented
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(x.bincount(minlength=minlength).shape).index_add(0, x.long(), weights)


def _into_a_dense_base(scatter: Any) -> Callable[..., Tensor]:
    """In torch 2.11 the fake result keeps the zero strides of an expanded base, and the ops after it rely on those."""

    def decomposition(base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_expanded = any(isinstance(stride, int) and stride == 0 for stride in base.stride())
        if not is_expanded or base.is_contiguous():
            return NotImplemented
        return scatter(base.contiguous(), *args, **kwargs)

    return decomposition


def _for_floats_only(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an integer result, eager truncates the two ends first, and the stock decomposition does not."""

    def decomposition(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
        return stock(*args, dtype=dtype, **kwargs) if dtype is None or dtype.is_floating_point else NotImplemented

    return decomposition


def _in_eagers_format(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only the CPU keeps a batch channels-last when it pads. What the stock decomposition does varies by release."""

    def decomposition(x: Tensor, padding: list[int]) -> Tensor:
        keeps_format = x.device.type == "cpu" and x.dim() == 2 + len(padding) // 2
        memory_format = suggest_memory_format(x) if keeps_format else torch.contiguous_format
        return stock(x, padding).contiguous(memory_format=memory_format)

    return decomposition


def _in_the_inputs_layout(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The stock decomposition gets it by a fallback, or in torch 2.11 by a write that AOTAutograd rejects."""

    def decomposition(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
        # It goes through `index_copy`, which does not count from the end.
        index = torch.where(index < 0, index + (x.shape[dim] if x.dim() else 1), index)
        filled = stock(x.clone(memory_format=torch.contiguous_format), dim, index, value)
        return aten.copy(torch.empty_like(x), filled)

    return decomposition


def _of_probabilities(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager refuses values outside [0, 1]."""

    def decomposition(p: Tensor, **kwargs: Any) -> Tensor:
        return stock(_probabilities(p, "the probabilities of bernoulli should be between 0 and 1"), **kwargs)

    return decomposition


def _without_wrapping(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager refuses a negative index, which the stock decomposition counts from the end."""

    def decomposition(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        past_the_end = x.shape[dim] if x.dim() else 1
        return stock(x, dim, index.masked_fill(index < 0, past_the_end), source)

    return decomposition


def _stays_whole(op: Any) -> bool:
    return op.overloadpacket in _KEPT_WHOLE or (op in RULES and op.overloadpacket not in _OPAQUE_TO_THE_PARTITIONER)


@functools.cache
def decomposition_table() -> dict[Any, Callable[..., Any]]:
    stock: dict[Any, Any] = dict(core_aten_decompositions()) | get_decompositions(_ALSO_DECOMPOSED)
    table: dict[Any, Callable[..., Any]] = {op: rule for op, rule in stock.items() if not _stays_whole(op)}
    table |= {op: _for_floats_only(rule) for op, rule in table.items() if op.overloadpacket in _EVENLY_SPACED}
    table |= {op: _in_eagers_format(table[op]) for op in _PADS_FROM_THE_EDGE}
    table |= {op: _in_the_inputs_layout(table[op]) for op in _INDEX_FILLS}
    table |= {op: _into_a_dense_base(op) for op in _SCATTERS}
    return table | {
        aten.bernoulli.default: _of_probabilities(table[aten.bernoulli.default]),
        aten.binary_cross_entropy.default: binary_cross_entropy,
        aten.bincount.default: weighted_bincount,
        aten.index_copy.default: _without_wrapping(table[aten.index_copy.default]),
        aten._log_softmax.default: log_softmax,
        aten.nll_loss_backward.default: nll_loss_backward,
        aten.native_group_norm.default: group_norm,
    }

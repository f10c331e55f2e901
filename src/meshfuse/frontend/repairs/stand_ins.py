"""Functions traced in place of torch's own, whose traces accept bad classes, give other values or are slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from meshfuse.frontend.aten.checks import checked
from meshfuse.frontend.repairs.associative_scan import associative_scan
from meshfuse.frontend.repairs.grouped_products import GROUPED_MATMUL, grouped_matmul
from meshfuse.frontend.repairs.interpolation import interpolate
from meshfuse.frontend.torch_internals import associative_scan_op, suggest_memory_format


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's trace gives a row of zeros for a class that eager refuses, or in some releases calls an assertion."""
    message = "Class values must be non-negative and smaller than num_classes."
    if input.dtype != torch.int64 or (isinstance(num_classes, int) and num_classes == -1):
        return functional.one_hot(checked(input, input >= 0, message), num_classes)
    classes = checked(input, (input >= 0) & (input < num_classes), message)
    return (classes.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """torch's trace also counts the labels after the first -1."""
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    scores, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    count = scores.shape[-1]
    classes = torch.arange(count, device=scores.device)
    labels = checked(labels, (labels >= -1) & (labels < count), "argument #2 'target' is out of range")
    is_counted = (classes < torch.where(labels == -1, classes, count).amin(-1, keepdim=True)).unsqueeze(-1)
    is_label = (is_counted & (labels.unsqueeze(-1) == classes)).any(-2, keepdim=True)
    margins = (1 - scores.gather(-1, labels.clamp_min(0)).unsqueeze(-1) + scores.unsqueeze(-2)).relu()
    losses = (torch.where(is_counted & ~is_label, margins, 0).sum((-2, -1)) / count).reshape(input.shape[:-1])
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _adaptive_average(pool: Callable[..., Tensor], dims: int) -> Callable[..., Tensor]:
    def adaptive_average(input: Tensor, output_size: Any) -> Tensor:
        """torch gives the mean of a channels-last image its strides by `as_strided_`, which would cut the graph."""
        sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * dims
        is_global = len(sizes) == dims and all(isinstance(size, int) and size == 1 for size in sizes)
        if not is_global or input.dim() != dims + 2 or suggest_memory_format(input) == torch.contiguous_format:
            return pool(input, output_size)
        return input.movedim(1, -1).mean(tuple(range(1, dims + 1)), keepdim=True).movedim(-1, 1)

    return adaptive_average


_STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.one_hot: one_hot,
    functional.multilabel_margin_loss: multilabel_margin_loss,
    functional.interpolate: interpolate,
    functional.adaptive_avg_pool2d: _adaptive_average(functional.adaptive_avg_pool2d, 2),
    functional.adaptive_avg_pool3d: _adaptive_average(functional.adaptive_avg_pool3d, 3),
    associative_scan_op: associative_scan,
}


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    """Another library's op is known by its name, since that library need not be loaded."""
    return grouped_matmul if str(function) == GROUPED_MATMUL else _STAND_INS.get(function)

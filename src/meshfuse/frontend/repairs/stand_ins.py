"""Functions traced in place of torch's own, whose traces accept bad classes, give other values or are slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from meshfuse.frontend.aten.checks import checked
from meshfuse.frontend.repairs.associative_scan import associative_scan
from meshfuse.frontend.repairs.interpolation import interpolate
from meshfuse.frontend.torch_internals import associative_scan_op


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


STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.one_hot: one_hot,
    functional.multilabel_margin_loss: multilabel_margin_loss,
    functional.interpolate: interpolate,
    associative_scan_op: associative_scan,
}

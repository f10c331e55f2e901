"""Ops that cut, extend or mask axes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, broadcast_together, sized
from meshfuse.nvfuser.dtypes import category, converted
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import known, record
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.values import Scalar, Step, TensorView


@op("slice")
def slice_(
    arg: Any, start_indices: Any, end_indices: Any, strides: Any = None, manual_normalization: bool = False
) -> TensorView:
    """Bounds are always normalised, which changes none that `manual_normalization` may be given."""
    x = operands.tensor("slice", arg)
    starts, ends = operands.sizes("slice", start_indices), operands.sizes("slice", end_indices)
    steps = [1] * len(starts) if strides is None else [known(step) for step in operands.sizes("slice", strides)]
    given = f"{x.name} has {x.ndim} axes, and is sliced from {starts} to {ends} by {steps}."
    if len(starts) != len(steps):
        raise RuntimeError(f"Slice start_indices and strides don't match! {given}")
    if len(starts) != x.ndim:
        raise RuntimeError(f"Number of tensor dimensions does not match slice dimensions! {given}")
    if len(starts) != len(ends):
        raise RuntimeError(f"Slice indexing attribute dimensions don't match! {given}")
    for start, end, step in zip(starts, ends, steps):
        if start.is_constant() and (known(start) or 0) < 0:
            raise RuntimeError(f"Slice operation start_indices must be greater than or equal to 0. {given}")
        if start.is_constant() and end.is_constant() and (known(end) or 0) < (known(start) or 0):
            raise RuntimeError(f"Slice operation end_indices must be greater than or equal to start_indices. {given}")
        if step != 1:
            raise RuntimeError(f"nvFuser Limitation: All slice operation strides must be of const size 1. {given}")

    def compute(x: Tensor, starts: Sequence[int], ends: Sequence[int]) -> Tensor:
        return x[tuple(map(slice, starts, ends))]

    keywords = {"start_indices": starts, "end_indices": ends}
    domain = [*map(_sliced, x.axes, starts, ends)]
    return record(Step("slice", [x], keywords, compute, numbers=starts + ends), x.torch_dtype, domain)


def _sliced(axis: IterDomain, start: Scalar, end: Scalar) -> IterDomain:
    is_to_the_end = end.step is not None and end.step.name == "size" and _measured(end.step) is axis
    if known(start) == 0 and is_to_the_end:
        return axis
    if axis.size is None or known(start) is None or known(end) is None:
        return sized(None)
    size = len(range(axis.size)[known(start) : known(end)])
    return axis if size == axis.size else sized(size)


def _measured(size: Step) -> IterDomain:
    return size.operands[0].axes[size.keywords["dim"]]


@op("pad")
def pad(arg: Any, pad_widths: Any, value: Any = None) -> TensorView:
    """The widths come in pairs, for the last axis first. A negative one trims."""
    x, widths = operands.tensor("pad", arg), operands.sizes("pad", pad_widths)
    fill = operands.optional_scalar("pad", value)
    if fill is not None and category(fill.torch_dtype) != category(x.torch_dtype):
        raise RuntimeError(
            f"Tensor arg and pad value must have the same dtype. {x.name} is {x.dtype()}, and the value {fill.dtype()}."
        )
    if len(widths) % 2:
        raise RuntimeError(f"Invalid number of padding widths for {x.name}: {widths} do not come in pairs")
    if len(widths) > 2 * x.ndim:
        raise RuntimeError(f"Number of pad widths must be at most twice the input dimension: {widths} for {x.name}")

    def compute(data: Tensor, widths: Sequence[int], fill: Operand | None) -> Tensor:
        for dim, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
            if data.size(dim) + before + after < 0:
                raise RuntimeError(f"Invalid resized domain extent: axis {dim} of {x.name} is trimmed below nothing")
        if isinstance(fill, Tensor | torch.SymInt | complex):
            is_inside = F.pad(torch.ones_like(data, dtype=torch.bool), widths)
            return torch.where(is_inside, F.pad(data, widths), as_tensor(fill, data.dtype))
        return torch.constant_pad_nd(data, widths, 0 if fill is None else converted(fill, data.dtype))

    domain = list(x.axes)
    for dim, before, after in zip(reversed(range(x.ndim)), map(known, widths[::2]), map(known, widths[1::2])):
        size = x.axes[dim].size
        if (before, after) != (0, 0):
            domain[dim] = sized(None if size is None or before is None or after is None else size + before + after)
    step = Step("pad", [x], {"pad_widths": widths, "value": fill}, compute, numbers=widths)
    return record(step, x.torch_dtype, domain)


@op("cat")
def cat(tensors: Sequence[Any], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """With `manual_padding`, each operand is the result of a `pad` that puts it in its place."""
    parts = [operands.tensor("cat", part) for part in arguments.listed("cat", "tensors", tensors)]
    if not parts:
        raise RuntimeError("Attempting to concatenate empty list of tensors")
    first = parts[0]
    operands.require_one_dtype("cat", *parts)
    if not -first.ndim <= arguments.integer("cat", "dim", dim) < first.ndim:
        raise RuntimeError(f"Invalid dimension to cat: {dim}, for {first.name} with {first.ndim} axes")
    if other := next((part for part in parts if part.ndim != first.ndim), None):
        raise RuntimeError(f"Unexpected number of dimensions: {other.name} has {other.ndim}, {first.name} {first.ndim}")
    dim %= first.ndim
    if manual_padding:
        parts = [_before_padding(part) for part in parts]

    domain = broadcast_together([part.axes[:dim] + part.axes[dim + 1 :] for part in parts])
    sizes = [size for part in parts if (size := part.axes[dim].size) is not None]
    domain.insert(dim, sized(sum(sizes) if len(sizes) == len(parts) else None))
    return record(Step("cat", [parts], {"dim": dim}, _concatenate), first.torch_dtype, domain)


def _before_padding(part: TensorView) -> TensorView:
    if part.step is None or part.step.name != "pad":
        raise RuntimeError(f"cat() with manual_padding takes the results of pad(), which {part.name} is not")
    return part.step.operands[0]


def _concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    for other in (other for other in range(parts[0].dim()) if other != dim):
        if any(part.size(other) != parts[0].size(other) for part in parts):
            sizes = [part.size(other) for part in parts]
            raise RuntimeError(f"a conflict was found with 2 different sizes of axis {other}: {sizes}")
    return torch.cat(list(parts), dim)


@op("triu")
def triu(arg: Any, diagonal: Any = 0) -> TensorView:
    x, offset = operands.tensor("triu", arg), operands.size("triu", diagonal)
    if x.ndim < 2:
        raise RuntimeError(f"input tensor for triu must have 2 or more dims, but got {x.ndim} dims in {x.name}")

    def compute(x: Tensor, offset: Operand) -> Tensor:
        steps_right = torch.arange(x.size(-1)) - torch.arange(x.size(-2)).unsqueeze(1)
        return torch.where(steps_right >= as_tensor(offset, torch.int64), x, as_tensor(0, x.dtype))

    return record(Step("triu", [x], {"diagonal": offset}, compute), x.torch_dtype, x.axes)

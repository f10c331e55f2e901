"""Keeps `interpolate` whole. Tracing would take it apart before we see it, and its gradient into many scatters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from meshfuse.frontend.aten import interpolation
from meshfuse.frontend.aten.taps import for_each_dim
from meshfuse.frontend.torch_internals import is_cast_by_autocast


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Dynamo has already checked the arguments, by calling the real function."""
    dims = input.dim() - 2
    if mode not in interpolation.TAPS or any(isinstance(x, Tensor) for x in for_each_dim(size or scale_factor, dims)):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    scales: Sequence[float] | None = None if size is not None else list(map(float, for_each_dim(scale_factor, dims)))
    if scales and recompute_scale_factor:
        size, scales = [torch.sym_int(length * scale) for length, scale in zip(input.shape[2:], scales)], None
    if input.dtype in (torch.float16, torch.bfloat16) and is_cast_by_autocast(
        interpolation.aten_name(mode, dims, antialias), input.device
    ):
        input = input.float()
    return interpolation.interpolate(
        input, None if scales else for_each_dim(size, dims), scales, mode, align_corners, antialias
    )

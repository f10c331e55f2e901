"""`interpolate`, as an op of our own with its own gradient. PyTorch's tracing would take it apart into scatters."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn import functional

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.frontend.aten.taps import Taps, has_elements, weighted_sum
from meshfuse.frontend.torch_internals import suggest_memory_format
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Shape, position, positions
from meshfuse.graph.symbolic import Size, exact_quotient, hint, larger, power_of_two, smaller

_CUBIC_SLOPE = -0.75
_LONGEST = 1 << 20  # positions along a dim, which float32 holds to a small fraction of a step
TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}


def aten_name(mode: str, dims: int, antialias: bool) -> str:
    name = f"upsample_{mode.replace('-', '_')}{dims}d{'_aa' * antialias}"
    return f"_{name}" if antialias or mode == "nearest-exact" else name


def _interpolate(
    x: torch.Tensor,
    size: list[int] | None,
    scales: list[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    result = functional.interpolate(x, size, scales, mode, align_corners, antialias=antialias)
    # That is eager's layout, which torch's fake op drops on CUDA if there are few channels.
    return result.contiguous(memory_format=suggest_memory_format(x))


def _gradient(
    grad: torch.Tensor,
    shape: list[int],
    scales: list[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    backward = getattr(aten, f"{aten_name(mode, grad.dim() - 2, antialias)}_backward")
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return backward(grad, grad.shape[2:], shape, *corners, *(scales or ()))


def _fake_gradient(grad: torch.Tensor, shape: list[int], *args: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.arguments = (inputs[0].shape, *inputs[2:])


interpolate = torch.library.custom_op("meshfuse::interpolate", _interpolate, mutates_args=())
interpolate.register_fake(_interpolate)
_backward = torch.library.custom_op("meshfuse::interpolate_backward", _gradient, mutates_args=())
_backward.register_fake(_fake_gradient)
interpolate.register_autograd(
    lambda ctx, grad: (_backward(grad, *ctx.arguments), *[None] * 5), setup_context=_keep_arguments
)


@dataclass(frozen=True)
class _Resampling:
    """Along one dim, from `length` elements to `extent` results."""

    site: Site
    dim: int
    length: Size
    extent: Size
    scale_factor: float | None
    mode: str
    align_corners: bool

    @property
    def factor(self) -> int | None:
        """How many results there are to an element, if that is whole and float32 cannot put any in the wrong place."""
        factor = exact_quotient(self.extent, self.length)
        is_whole = isinstance(factor, int) and self.scale_factor in (None, factor) and not self.align_corners
        return (
            hint(factor or 0)
            if is_whole and (TAPS[self.mode] > 1 or factor == power_of_two(hint(factor or 0)))
            else None
        )

    @property
    def step(self) -> Tensor:
        """The distance between two results, in elements."""
        dtype = torch.float32 if TAPS[self.mode] == 1 else self.site.wide_dtype
        if self.align_corners:
            return self.site.as_tensor(self.length - 1, dtype) / self.site.as_tensor(larger(self.extent - 1, 1), dtype)
        if self.scale_factor:
            return self.site.as_tensor(1 / self.scale_factor, dtype)
        return self.site.as_tensor(self.length, dtype) / self.site.as_tensor(self.extent, dtype)

    def source(self, result: Tensor) -> Tensor:
        """Where a result lies among the elements, as eager's kernels round it."""
        at = result.to(self.step.dtype)
        if self.align_corners or self.mode == "nearest":
            return self.step * at
        return self.step * (at + 0.5) if TAPS[self.mode] == 1 else self.step.map(P.fma, at + 0.5, -0.5)

    def taps_at(self, result: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The place and the weight of each."""
        source, last = self.source(result), result.size(self.length - 1)
        if TAPS[self.mode] == 1:
            return [(source.to(torch.int64).map(P.minimum, last), source.to(self.site.wide_dtype).filled(1))]
        source = source.map(P.maximum, 0) if TAPS[self.mode] == 2 else source
        whole = source.map(P.floor).to(torch.int64).map(P.minimum, last)
        part = (source - whole.to(source.dtype)).map(P.minimum, 1)
        weights = (
            [1 - part, part] if TAPS[self.mode] == 2 else [_far(part + 1), _near(part), _near(1 - part), _far(2 - part)]
        )
        places = ((whole + shift).map(P.maximum, 0).map(P.minimum, last) for shift in range(1 - len(weights) // 2, 3))
        return list(zip(places, weights))

    @property
    def taps(self) -> Taps:
        shape = (TAPS[self.mode], self.extent)
        if shape[0] == 1 and self.factor:
            return Taps(self.dim, shape, position(1, shape) // self.factor)
        columns = zip(*self.taps_at(self.site.iota(position(1, shape), (1, self.extent))))
        places, weights = (self.site.builder.cat(rows, 0) for rows in columns)
        return Taps(
            self.dim, shape, places.to(torch.int32).stored(), weights=weights.stored() if shape[0] > 1 else None
        )

    @property
    def taps_of_gradient(self) -> Taps:
        width = TAPS[self.mode]
        shape = (width * self.factor if self.factor else self._most_results(width), self.length)
        tap, own = positions(shape)
        element = self.site.iota(own, shape)
        if self.factor:
            place = own * self.factor - ((width - 1) * self.factor + 1) // 2 + tap
            weights = self._weights(self.site.iota(place, shape).map(P.maximum, 0), element) if width > 1 else None
            return Taps(self.dim, shape, place, weights=weights and weights.stored())
        result = self._first_result(element) + self.site.iota(tap, shape)
        is_inside = result < result.size(self.extent)
        places, weights = result.where(is_inside, 0), self._weights(result, element).where(is_inside, 0)
        return Taps(self.dim, shape, places.to(torch.int32).stored(), weights=weights.stored(), skips_zeros=True)

    def _weights(self, result: Tensor, element: Tensor) -> Tensor:
        terms = (weight.where(place.equals(element), 0) for place, weight in self.taps_at(result))
        return functools.reduce(operator.add, terms)

    def _most_results(self, width: int) -> Size:
        """That take any one element, with some room for rounding."""
        if self.length == 1:
            return self.extent
        if self.scale_factor and not self.align_corners:
            return smaller(int(width * self.scale_factor + 0.25) + 1, self.extent)
        results, elements = self.extent - self.align_corners, self.length - self.align_corners
        return smaller((4 * width * results + elements) // (4 * elements) + 1, self.extent)

    def _first_result(self, element: Tensor) -> Tensor:
        """That takes an element: a guess that is a little too low, moved past the results that end before it."""
        if self.length == 1 or self.extent == 1:
            return element.filled(0)
        width, shift = TAPS[self.mode], 0 if self.align_corners or self.mode == "nearest" else 0.5
        source = element.to(torch.float64) - width // 2 + (shift if width > 1 else 0)
        guess = ((source / self.step.to(torch.float64) - shift).map(P.floor).to(torch.int64) - 1).map(P.maximum, 0)
        least = (element - width // 2).to(self.step.dtype)
        ends_before = ((self.source(guess + ahead) < least).to(torch.int64) for ahead in range(3))
        return functools.reduce(operator.add, ends_before, guess)


def _near(distance: Tensor) -> Tensor:
    return distance.polynomial(1, 0, -(_CUBIC_SLOPE + 3), _CUBIC_SLOPE + 2)


def _far(distance: Tensor) -> Tensor:
    return distance.polynomial(*(_CUBIC_SLOPE * factor for factor in (-4, 8, -5, 1)))


def _resamplings(site: Site, before: Shape, after: Shape, scales: Any, mode: str, corners: Any) -> list[_Resampling]:
    dims = zip(range(2, len(before)), before[2:], after[2:], scales or itertools.repeat(None))
    return [_Resampling(site, *each, mode, bool(corners)) for each in dims if each[1] != each[2]]


def _can_resample(
    x: torch.Tensor, before: Sequence[Any], after: Sequence[Any], scales: Any, mode: str, antialias: bool
) -> bool:
    """Where a size stays, or for the nearest neighbour doubles, some of eager's kernels ignore a scale that is more."""
    ratios = (1, 2) if mode == "nearest" else (1,)
    for scale, length, extent in zip(scales or (), before, after):
        if any(ratio < scale < ratio + 1 and not guard_or_false(extent != length * ratio) for ratio in ratios):
            return False
    return not antialias and has_elements(x) and all(guard_or_false(size < _LONGEST) for size in (*before, *after))


def _can_interpolate(x: torch.Tensor, size: Any, scales: Any, mode: str, corners: Any, antialias: bool) -> bool:
    after = size or [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales)]
    return _can_resample(x, x.shape[2:], after, scales, mode, antialias)


@lowers(torch.ops.meshfuse.interpolate.default, when=_can_interpolate, dtypes=FLOATS)
def lower_interpolate(
    site: Site, x: Tensor, size: Any, scales: Any, mode: str, corners: Any, antialias: bool
) -> Tensor:
    return weighted_sum(x, [each.taps for each in _resamplings(site, x.shape, site.shape, scales, mode, corners)])


def _can_differentiate(grad: torch.Tensor, shape: Any, scales: Any, mode: str, corners: Any, antialias: bool) -> bool:
    return _can_resample(grad, shape[2:], grad.shape[2:], scales, mode, antialias)


@lowers(torch.ops.meshfuse.interpolate_backward.default, when=_can_differentiate, dtypes=FLOATS)
def lower_backward(
    site: Site, grad: Tensor, shape: Any, scales: Any, mode: str, corners: Any, antialias: bool
) -> Tensor:
    resamplings = _resamplings(site, site.shape, grad.shape, scales, mode, corners)
    return weighted_sum(grad, [each.taps_of_gradient for each in resamplings])

"""Max, average and adaptive pooling, and the gradients of the pads that repeat an edge."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.frontend.aten.taps import Taps, Windows, for_each_dim, has_elements, weighted_sum
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import MAX, SUM
from meshfuse.graph.ir import Shape, position, positions
from meshfuse.graph.symbolic import Size, ceil_div, exact_quotient, is_fixed_below, is_nonnegative, product, total


@dataclass(frozen=True)
class Sliding:
    """Windows of one size along one dim, from `length` elements to `extent` results."""

    dim: int
    length: Size
    extent: Size
    size: Size
    stride: Size
    padding: Size = 0
    dilation: int = 1

    def start(self, result: Size) -> Size:
        return result * self.stride - self.padding

    @property
    def taps(self) -> Taps:
        tap, result = positions(shape := (self.size, self.extent))
        return Taps(self.dim, shape, self.start(result) + tap * self.dilation)

    @property
    def taps_of_gradient(self) -> Taps:
        reach = (self.size - 1) * self.dilation
        tap, element = positions(shape := (reach // self.stride + 1, self.length))
        result = (element + self.padding) // self.stride - (shape[0] - 1) + tap
        within = (element + self.padding) % self.stride + (shape[0] - 1 - tap) * self.stride
        return Taps(self.dim, shape, result, reach - within - within % self.dilation * (reach + 1))

    def count(self, like: Tensor, with_padding: bool) -> Tensor:
        """The number of elements in each window, along this dim of a tensor of results."""
        low, high = (-self.padding, self.length + self.padding) if with_padding else (0, self.length)
        if is_nonnegative(self.start(0) - low) and is_nonnegative(high - self.start(self.extent - 1) - self.size):
            return like.size(self.size)
        start = _along(like, self.dim, self.start)
        return (start + like.size(self.size)).map(P.minimum, like.size(high)) - start.map(P.maximum, like.size(low))


@dataclass(frozen=True)
class Adaptive:
    """Windows that cover `length` elements with `extent` results, where that is no whole number each."""

    dim: int
    length: Size
    extent: Size
    dilation = 1

    def start(self, result: Size) -> Size:
        return result * self.length // self.extent

    def stop(self, result: Size) -> Size:
        return ceil_div((result + 1) * self.length, self.extent)

    @property
    def taps(self) -> Taps:
        tap, result = positions(shape := (ceil_div(self.length, self.extent) + 1, self.extent))
        place = self.start(result) + tap
        return Taps(self.dim, shape, place, self.stop(result) - 1 - place)

    @property
    def taps_of_gradient(self) -> Taps:
        tap, element = positions(shape := (ceil_div(self.extent, self.length) + 1, self.length))
        result = element * self.extent // self.length + tap
        return Taps(self.dim, shape, result, element - self.start(result))

    def count(self, like: Tensor, with_padding: bool) -> Tensor:
        return _along(like, self.dim, lambda result: self.stop(result) - self.start(result))


Pools = Sequence[Sliding | Adaptive]  # one for each of the last dims


def _along(like: Tensor, dim: int, value: Callable[[Size], Size]) -> Tensor:
    return like.builder.iota(value(position(dim, like.shape)), like.shape, like.device)


def _sliding(before: Shape, after: Shape, dims: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Pools:
    settings = zip(*(for_each_dim(each, dims) for each in (size, stride or size, padding, dilation)))
    return [
        Sliding(dim, before[dim], after[dim], *each)
        for dim, each in zip(range(len(before) - dims, len(before)), settings)
    ]


def _adaptive(before: Shape, after: Shape, dims: int) -> Pools:
    def pool(dim: int) -> Sliding | Adaptive:
        size = exact_quotient(before[dim], after[dim])
        return Sliding(dim, before[dim], after[dim], size, size) if size else Adaptive(dim, before[dim], after[dim])

    return list(map(pool, range(len(before) - dims, len(before))))


def _divided(x: Tensor, pools: Pools, with_padding: bool = False, divisor: Size | None = None) -> Tensor:
    counts = [x.size(divisor)] if divisor else [pool.count(x, with_padding) for pool in pools]
    return x.widened() / functools.reduce(operator.mul, counts).to(compute_dtype(x.dtype))


def _summed(x: Tensor, pools: Pools) -> Tensor:
    return weighted_sum(x, [pool.taps for pool in pools])


def _handed_back(grad: Tensor, pools: Pools) -> Tensor:
    return weighted_sum(grad, [pool.taps_of_gradient for pool in pools])


def _in_plane(pools: Pools, places: Iterable[Any]) -> Any:
    """The row-major position among the dims that are pooled."""
    return total(place * product(later.length for later in pools[n + 1 :]) for n, place in enumerate(places))


def _maxima(x: Tensor, pools: Pools) -> list[Tensor]:
    """The values, and as in eager the position of a window's last NaN, or else of its first maximum."""
    windows = Windows(x.shape, [pool.taps for pool in pools])
    taps = windows.of(x, -math.inf).widened()
    peak = windows.reduced(MAX, taps)
    dtype = torch.int32 if is_fixed_below(product(pool.length for pool in pools), 2**29) else torch.int64
    steps = (position(at, windows.shape) * pool.dilation for at, pool in zip(windows.tap_dims, pools))
    offset = x.builder.iota(_in_plane(pools, steps), windows.shape, x.device).to(dtype)
    merit = offset.where(taps.is_nan(), ~offset).unless(taps < windows.spread(peak), torch.iinfo(dtype).min)
    best = windows.reduced(MAX, merit)
    starts = [pool.start(position(pool.dim, peak.shape)) for pool in pools]
    place = x.builder.iota(_in_plane(pools, starts), peak.shape, x.device) + best.unless(best < 0, ~best).to(
        torch.int64
    )

    # Among elements that are all -inf, the padding must not win.
    first = x.size(0)
    for pool, start in zip(pools, starts):
        at, in_step = (x.builder.iota(size, peak.shape, x.device) for size in (start, start % pool.dilation))
        first = first * x.size(pool.length) + at.map(P.maximum, in_step)
    return [peak, place.unless(peak.equals(-math.inf), first)]


def _gradient_of_maxima(grad: Tensor, indices: Tensor, pools: Pools) -> Tensor:
    """`indices` may have been narrowed to their low bits: see tracing/windows.py."""
    windows = Windows(grad.shape, [pool.taps_of_gradient for pool in pools])
    own = _in_plane(pools, (position(at + 1, windows.shape) for at in windows.tap_dims))
    is_winner = windows.of(indices).equals(grad.builder.iota(own, windows.shape, grad.device).to(indices.dtype))
    return windows.reduced(SUM, windows.of(grad).widened().where(is_winner, 0))


def _can_pool(x: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return has_elements(x)


def _register(dims: int) -> None:
    def op(name: str) -> Any:
        return getattr(aten, name.format(f"pool{dims}d")).default

    @lowers(op("avg_{}"), when=_can_pool, dtypes=FLOATS)
    def average(
        site: Site,
        x: Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        pools = _sliding(x.shape, site.shape, dims, size, stride, padding)
        return _divided(_summed(x, pools), pools, count_include_pad, divisor_override)

    @lowers(op("avg_{}_backward"), when=_can_pool, dtypes=FLOATS)
    def average_backward(
        site: Site, grad: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, ceil_mode: bool, *counting: Any
    ) -> Tensor:
        pools = _sliding(site.shape, grad.shape, dims, size, stride, padding)
        return _handed_back(_divided(grad, pools, *counting), pools)

    @lowers(op("_adaptive_avg_{}"), when=_can_pool, dtypes=FLOATS)
    def adaptive_average(site: Site, x: Tensor, output_size: Any) -> Tensor:
        pools = _adaptive(x.shape, site.shape, dims)
        return _divided(_summed(x, pools), pools)

    @lowers(op("_adaptive_avg_{}_backward"), when=_can_pool, dtypes=FLOATS)
    def adaptive_average_backward(site: Site, grad: Tensor, x: Tensor) -> Tensor:
        pools = _adaptive(site.shape, grad.shape, dims)
        return _handed_back(_divided(grad, pools), pools)

    @lowers(op("max_{}_with_indices"), when=_can_pool, dtypes=FLOATS)
    def maximum(
        site: Site, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> list[Tensor]:
        return _maxima(x, _sliding(x.shape, site.shape, dims, size, stride, padding, dilation))

    @lowers(op("max_{}_with_indices_backward"), when=_can_pool, dtypes=FLOATS)
    def maximum_backward(site: Site, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
        *settings, _, indices = args
        return _gradient_of_maxima(grad, indices, _sliding(site.shape, grad.shape, dims, *settings))

    @lowers(
        op("adaptive_max_{}"),
        when=lambda x, size: has_elements(x) and all(guard_or_false(n > 0) for n in size),
        dtypes=FLOATS,
    )
    def adaptive_maximum(site: Site, x: Tensor, output_size: Any) -> list[Tensor]:
        return _maxima(x, _adaptive(x.shape, site.shape, dims))

    @lowers(op("adaptive_max_{}_backward"), when=_can_pool, dtypes=FLOATS)
    def adaptive_maximum_backward(site: Site, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _gradient_of_maxima(grad, indices, _adaptive(site.shape, grad.shape, dims))


_register(2)
_register(3)


def _can_fold_back(grad: torch.Tensor, x: torch.Tensor, padding: Sequence[Any]) -> bool:
    return has_elements(x) and all(guard_or_false(width >= 0) for width in padding)


def _register_pad(name: str, is_reflected: bool) -> None:
    @lowers(
        *(getattr(aten, f"{name}{dims}d_backward").default for dims in (1, 2, 3)), when=_can_fold_back, dtypes=FLOATS
    )
    def fold_back(site: Site, grad: Tensor, x: Tensor, padding: Sequence[Size]) -> Tensor:
        grad = grad.widened()
        for dim, before, after in zip(reversed(range(x.rank)), padding[::2], padding[1::2]):
            length = site.shape[dim]
            summed = grad.slice(dim, before, length)
            for width, last, is_after in ((before, before - 1, False), (after, before + length + after - 1, True)):
                if width != 0:
                    edge = grad.slice(dim, last, width, -1)
                    edge = edge if is_reflected else edge.reduce(SUM, [dim])
                    margins = (int(is_reflected), length - edge.shape[dim] - is_reflected)
                    ahead, behind = margins[::-1] if is_after else margins
                    summed += edge.padded(dim, ahead, behind, 0)
            grad = summed
        return grad


_register_pad("reflection_pad", is_reflected=True)
_register_pad("replication_pad", is_reflected=False)

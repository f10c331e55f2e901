"""What the window ops share. Each element of a result takes a few elements along a dim, its *taps*.

The taps become one more dim, which a reduction then takes away. A gradient has taps too: the results that an element
went into. So no window op scatters.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.graph.arithmetic import Number
from meshfuse.graph.builder import Tensor, with_extent
from meshfuse.graph.combiners import SUM, Combiner
from meshfuse.graph.ir import Shape, positions
from meshfuse.graph.layout import bind
from meshfuse.graph.symbolic import Size, is_fixed_below, is_nonnegative, larger, product

_MOST_TAPS_AT_ONCE = 27  # more are taken one dim at a time


@dataclass(frozen=True)
class Taps:
    """Its sizes and tensors are tables, with a row for each tap and a column for each position of the result."""

    dim: int
    shape: tuple[Size, Size]
    places: Size | Tensor  # a size may be out of range, and never decreases along a row or a column
    limit: Size = 0  # where this is negative there is no tap
    weights: Tensor | None = None
    skips_zeros: bool = False  # a weight of 0 stands for no tap, so that it does not pass on a NaN


class Windows:
    """Tensors that have, for each of some dims in ascending order, a dim of taps just before it."""

    def __init__(self, shape: Shape, every_taps: Sequence[Taps]) -> None:
        self.every_taps = every_taps
        self.tap_dims = [taps.dim + number for number, taps in enumerate(every_taps)]
        self.shape = self.result_shape = shape
        for taps, at in zip(every_taps, self.tap_dims):
            self.shape = (*self.shape[:at], *taps.shape, *self.shape[at + 1 :])
            self.result_shape = with_extent(self.result_shape, taps.dim, taps.shape[1])

    def of(self, x: Tensor, filler: Number = 0) -> Tensor:
        """The taps of x. `filler` stands where there is none."""
        index = list(positions(self.shape))
        for taps, at in zip(self.every_taps, self.tap_dims):
            if isinstance(taps.places, Tensor):
                places = taps.places.reshape((product(taps.shape), *[1] * (x.rank - taps.dim - 1)))
                x = x.take(taps.dim, places.reshape((1,) * taps.dim + places.shape))
                index[at + 1] += index[at] * taps.shape[1]
            else:
                first, last = (bind([taps.places], taps.shape, end)[0] for end in ((0, 0), [n - 1 for n in taps.shape]))
                before = larger(-first, 0)
                x = x.padded(taps.dim, before, larger(last + 1 - x.shape[taps.dim], 0), filler)
                index[at + 1] = self.index(taps, taps.places) + before
        x = x.view(self.shape, [entry for dim, entry in enumerate(index) if dim not in self.tap_dims])
        for taps in self.every_taps:
            if not is_nonnegative(taps.limit):
                x = x.where(x.builder.iota(self.index(taps, taps.limit), self.shape, x.device) >= 0, filler)
        return x

    def index(self, taps: Taps, table: Size) -> Size:
        at = self.tap_dims[self.every_taps.index(taps)]
        return bind([table], taps.shape, positions(self.shape)[at : at + 2])[0]

    def table(self, taps: Taps, table: Tensor) -> Tensor:
        return table.view(self.shape, [self.index(taps, at) for at in positions(taps.shape)])

    def spread(self, result: Tensor) -> Tensor:
        """A tensor of the result's shape, repeated for every tap."""
        return result.view(self.shape, [at for dim, at in enumerate(positions(self.shape)) if dim not in self.tap_dims])

    def reduced(self, combiner: Combiner, x: Tensor) -> Tensor:
        return x.reduce(combiner, self.tap_dims).reshape(self.result_shape)


def weighted_sum(x: Tensor, every_taps: Sequence[Taps]) -> Tensor:
    count = product(taps.shape[0] for taps in every_taps)
    if (
        any(taps.weights for taps in every_taps)
        and every_taps[1:]
        and not is_fixed_below(count, _MOST_TAPS_AT_ONCE + 1)
    ):
        return weighted_sum(weighted_sum(x, every_taps[:1]), every_taps[1:])
    windows = Windows(x.shape, every_taps)
    terms = windows.of(x).widened()
    if weights := [windows.table(taps, taps.weights) for taps in every_taps if taps.weights]:
        weight = functools.reduce(operator.mul, weights)
        terms = (terms.unless(weight.equals(0), 0) if any(taps.skips_zeros for taps in every_taps) else terms) * weight
    return windows.reduced(SUM, terms)


def for_each_dim(values: Sequence[Any] | int, dims: int) -> list[Any]:
    """ATen takes one number for all of the dims."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * dims if len(listed) == 1 else listed


def has_elements(x: torch.Tensor) -> bool:
    return guard_or_false(x.numel() > 0)

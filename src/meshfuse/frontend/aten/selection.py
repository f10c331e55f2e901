"""Sorting, and picking elements by rank.

An element and its position become one integer key, or two if they do not fit. The keys of a row all differ, so any
way of sorting them is stable, and both halves are read back from the key.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import NUMBERS
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.frontend.aten.taps import has_elements
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import MIN
from meshfuse.graph.symbolic import Size, ceil_div, power_of_two

LONGEST_SORTED = 8192  # keys, which the registers of one CUDA block hold
_MOST_OF_A_LONG_ROW = LONGEST_SORTED // 8
_GROUPED_CANDIDATES = 1024  # keys that are sorted about as quickly as a kernel starts
_LONGEST_GROUP = 256
_NAN_BITS = {2: 0x7FFF, 4: 0x7FFFFFFF, 8: 0x7FFFFFFFFFFFFFFF}
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Keys:
    """How the elements of one dtype, in rows of one length, are written as keys."""

    dtype: torch.dtype
    length: Size
    descending: bool

    @property
    def tag_bits(self) -> int:
        """A tag is a position, and then the sign of a float: -0.0 ties with 0.0, and has to come back."""
        longest = self.length if isinstance(self.length, int) else LONGEST_SORTED
        return (longest - 1).bit_length() + self.dtype.is_floating_point

    @property
    def key_dtype(self) -> torch.dtype | None:
        """None if a key takes two integers."""
        bits = 8 * self.dtype.itemsize + (not self.dtype.is_signed) + self.tag_bits
        return torch.int32 if bits <= 32 else torch.int64 if bits <= 64 else None

    def order(self, x: Tensor) -> Tensor:
        """Integers in the order wanted. NaN is greater than any number."""
        dtype = torch.int64 if self.dtype.itemsize == 8 else torch.int32
        if self.dtype.is_floating_point:
            bits, nan = x.bits_as(_INTEGERS[self.dtype.itemsize]).to(dtype), _NAN_BITS[self.dtype.itemsize]
            size = bits & nan
            x = size.unless(bits < 0, -size).unless(size > _INFINITY_BITS[self.dtype], nan)
        return ~x.to(dtype) if self.descending else x.to(dtype)

    def of(self, x: Tensor, places: Tensor) -> list[Tensor]:
        tag = places.to(torch.int32)
        if self.dtype.is_floating_point:
            tag = tag * 2 + (x.bits_as(_INTEGERS[self.dtype.itemsize]) < 0).to(tag.dtype)
        if self.key_dtype is None:
            return [self.order(x), tag]
        return [(self.order(x).to(self.key_dtype) << self._shift) | tag.to(self.key_dtype)]

    def read(self, key: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The elements, and their positions."""
        order, tag = key if len(key) == 2 else (key[0] >> self._shift, key[0] & ((1 << self._shift) - 1))
        order = ~order if self.descending else order
        if not self.dtype.is_floating_point:
            return order.to(self.dtype), tag.to(torch.int64)
        integer = _INTEGERS[self.dtype.itemsize]
        bits = abs(order).to(integer) | (tag.to(integer) << (8 * integer.itemsize - 1))
        return bits.bits_as(self.dtype), (tag >> 1).to(torch.int64)

    @property
    def _shift(self) -> int:
        """Halves of an int64 are put together with no instruction at all."""
        return 32 if self.key_dtype == torch.int64 else self.tag_bits


def _least(x: Tensor, dim: int, first: Size, count: Size, descending: bool) -> tuple[Tensor, Tensor]:
    """The elements of `count` ranks from `first` on, and their positions."""
    keys, places, group = _Keys(x.dtype, x.shape[dim], descending), x.places(dim), _group(x.shape[dim], first + count)
    if group is None:
        key = keys.of(x, places)
    else:
        places = _candidates(keys.order(x), dim, first + count, group)
        is_inside = places < x.size(x.shape[dim])
        key = keys.of(x.take(dim, places.where(is_inside, 0)), places)
        key = [part.where(is_inside, torch.iinfo(part.dtype).max) for part in key]
    return keys.read(key[0].ranked(dim, first, count, *key[1:]))


def _group(length: Size, needed: Size) -> int | None:
    """How many neighbours to stand for by their least, where few keys of a long row are needed."""
    if not isinstance(length, int) or not isinstance(needed, int) or length <= _GROUPED_CANDIDATES or needed == 0:
        return None
    group = min(
        max(_GROUPED_CANDIDATES // power_of_two(needed), 8), _LONGEST_GROUP, power_of_two(math.isqrt(length // needed))
    )
    group = max(group, 8) if length > LONGEST_SORTED else group
    return group if length > LONGEST_SORTED or (group >= 8 and 4 * group * needed <= length) else None


def _candidates(order: Tensor, dim: int, needed: Size, group: int) -> Tensor:
    """Positions among which the least are sure to be: those of the groups with the least minima. Some may overhang."""
    before, after, groups = order.shape[:dim], order.shape[dim + 1 :], ceil_div(order.shape[dim], group)
    padded = order.padded(dim, 0, groups * group - order.shape[dim], torch.iinfo(order.dtype).max)
    minima = padded.reshape((*before, groups, group, *after)).reduce(MIN, [dim + 1]).reshape((*before, groups, *after))
    _, chosen = _least(minima, dim, 0, needed, descending=False)
    chosen = chosen.reshape((*before, needed, 1, *after)).expand((*before, needed, group, *after))
    return (chosen * group + chosen.places(dim + 1)).reshape((*before, needed * group, *after))


def _can_rank(x: torch.Tensor, dim: int, needed: Any = None) -> bool:
    """With a symbolic length these comparisons become guards."""
    if x.dim() == 0 or not guard_or_false(x.shape[dim] > 0) or any(isinstance(n, int) and n == 0 for n in x.shape):
        return False
    length = x.shape[dim]
    if needed is not None and not (guard_or_false(needed > 0) and guard_or_false(needed <= length)):
        return False
    is_grouped = (
        isinstance(length, int) and length < 2**30 and isinstance(needed, int) and needed <= _MOST_OF_A_LONG_ROW
    )
    return is_grouped or guard_or_false(length <= LONGEST_SORTED)


@lowers(aten.sort.default, when=lambda x, dim=-1, descending=False: _can_rank(x, dim))
@lowers(aten.sort.stable, when=lambda x, stable, dim=-1, descending=False: _can_rank(x, dim))
def sort(
    site: Site, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Sequence[Tensor]:
    return _least(x, dim % x.rank, 0, x.shape[dim], descending)


@lowers(aten.topk.default, when=lambda x, k, dim=-1, *_, **__: _can_rank(x, dim, k), dtypes=NUMBERS)
def topk(site: Site, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Tensor]:
    return _least(x, dim % x.rank, 0, k, largest)


@lowers(aten.kthvalue.default, when=lambda x, k, dim=-1, *_, **__: _can_rank(x, dim, k), dtypes=NUMBERS)
def kthvalue(site: Site, x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Sequence[Tensor]:
    return [part.reshape(site.shape) for part in _least(x, dim % x.rank, k - 1, 1, descending=False)]


@lowers(aten.median.dim, when=lambda x, dim, *_, **__: _can_rank(x, dim), dtypes=NUMBERS)
def median_along(site: Site, x: Tensor, dim: int, keepdim: bool = False) -> Sequence[Tensor]:
    """The lower of the two in the middle, or the first NaN."""
    dim %= x.rank
    value, place = _least(x, dim, (x.shape[dim] - 1) // 2, 1, descending=False)
    if x.dtype.is_floating_point:
        first_nan = x.places(dim).where(x.is_nan(), x.size(x.shape[dim])).reduce(MIN, [dim])
        has_nan = first_nan < x.size(x.shape[dim])
        value, place = value.unless(has_nan, math.nan), place.unless(has_nan, first_nan)
    return value.reshape(site.shape), place.reshape(site.shape)


@lowers(
    aten.median.default,
    when=lambda x: has_elements(x) and guard_or_false(x.numel() <= LONGEST_SORTED),
    dtypes=NUMBERS,
)
def median(site: Site, x: Tensor) -> Tensor:
    return median_along(site, x.reshape((x.node.numel,)), 0)[0]

"""Scatters that accumulate, and the histograms that are built from them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import FLOATS, INTEGERS, NUMBERS
from meshfuse.frontend.aten.indexing import (
    accumulated,
    can_look_up,
    has_same_rank,
    in_range,
    index_along,
    one_in_each_line,
    placed_at,
)
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers
from meshfuse.frontend.aten.taps import has_elements
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor, with_extent
from meshfuse.graph.combiners import MAX, MIN, PRODUCT, SUM
from meshfuse.graph.ir import Check, Result, Role, Scatter, TensorType, looked_up, positions
from meshfuse.graph.ops.call import Call
from meshfuse.graph.ops.call import Operand as CallOperand
from meshfuse.graph.symbolic import Size

_COMBINERS = {"sum": SUM, "add": SUM, "mean": SUM, "prod": PRODUCT, "multiply": PRODUCT, "amax": MAX, "amin": MIN}


def _reduced_into(
    x: Tensor, at: Sequence[Size], values: Tensor, index: Tensor, name: str, include_self: bool
) -> Tensor:
    combiner = _COMBINERS[name]
    if include_self and name != "mean":
        return accumulated(combiner, x, at, values, index)
    counts = accumulated(SUM, x.to(torch.int64).filled(0), at, values.filled(1), index)
    start = x if include_self else x.unless(counts > 0, combiner.neutral(x.dtype))
    result = accumulated(combiner, start.widened(), at, values, index)
    if name != "mean":
        return result
    divisor = (counts + int(include_self)).map(P.maximum, 1)
    if x.dtype.is_floating_point:
        return result / divisor.to(result.dtype)
    total = result.to(torch.int64)
    return total.unless(total < 0, total - divisor + 1) / divisor  # it rounds down


def _can_reduce(x: torch.Tensor, dim: int, index: torch.Tensor, src: Any, reduce: str = "sum", **options: Any) -> bool:
    is_matching = not isinstance(src, torch.Tensor) or (src.dtype == x.dtype and src.dim() == x.dim())
    return has_same_rank(x, dim, index) and is_matching and (x.dtype != torch.bool or reduce != "mean")


@lowers(aten.scatter_add.default, aten.scatter_reduce.two, when=_can_reduce)
@lowers(aten.scatter.reduce, aten.scatter.value_reduce, when=_can_reduce, converts_numbers=True)
def scatter_reduce(
    site: Site, x: Tensor, dim: int, index: Tensor, src: Operand, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x
    dim, values = dim % x.rank, site.as_tensor(src, site.dtype)
    values = values.view(index.shape, positions(index.shape)) if values.rank else values.expand(index.shape)
    # The index may be smaller than x along the other dims too.
    covered = with_extent(index.shape, dim, x.shape[dim])
    is_a_sum = _COMBINERS[reduce] is SUM and reduce != "mean" and include_self and x.dtype != torch.bool
    if is_a_sum and x.constant is not None and covered == x.shape and index.shape[dim] == 1:
        return one_in_each_line(x, dim, values, in_range(index, x.shape[dim]))
    part = x.view(covered, positions(covered))
    at = index_along(dim, part, index.shape)
    result = _reduced_into(part, at, values, in_range(index, x.shape[dim]), reduce, include_self).to(x.dtype)
    return result if covered == x.shape else site.builder.tensor(Scatter(positions(covered)), [x, result], x.type)


def _can_index_reduce(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any
) -> bool:
    """The fake ops check none of this."""
    if not can_look_up(x, index) or index.dim() > 1 or (source.dtype, source.dim()) != (x.dtype, x.dim()):
        return False
    expected = with_extent(tuple(x.shape), dim % x.dim(), index.numel())
    return -x.dim() <= dim < x.dim() and all(guard_or_false(a == b) for a, b in zip(source.shape, expected))


@lowers(aten.index_reduce.default, when=_can_index_reduce, dtypes=NUMBERS)
def index_reduce(
    site: Site, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    dim %= x.rank
    source = source.expand(with_extent(x.shape, dim, source.shape[dim]))
    index = placed_at(in_range(index, x.shape[dim]), dim, source.shape)
    return _reduced_into(x, index_along(dim, x, source.shape), source, index, reduce, include_self)


@lowers(aten.index_add.default, when=_can_index_reduce, converts_numbers=True)
def index_add(site: Site, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1) -> Tensor:
    if not isinstance(alpha, int) or alpha != 1:
        factor = site.as_tensor(alpha, site.dtype)
        source = source & factor if site.dtype == torch.bool else (source.widened() * factor.widened()).to(site.dtype)
    return index_reduce(site, x, dim, index, source, "sum")


def occurrences(index: Tensor, length: Size) -> Tensor:
    """How often each of range(length) occurs. Any other index is left out."""
    zeros = index.builder.full(0, TensorType((length,), torch.int64, index.device))
    return accumulated(SUM, zeros, [looked_up(0, length)], index.filled(1), index)


def summed_by_row(site: Site, rows: Tensor, index: Tensor, padding_idx: Size, by_frequency: bool) -> Tensor:
    """The gradient of a table, from that of each row that was looked up."""
    table, index = site.builder.full(0, site.type), index.to(torch.int64)
    at = (looked_up(0, table.shape[0]), positions(rows.shape)[-1])
    is_used = index.differs(index.size(padding_idx))
    total = accumulated(SUM, table, at, rows, placed_at(index.where(is_used, -1), 0, rows.shape))
    if not by_frequency:
        return total
    return total / placed_at(occurrences(index, table.shape[0]).map(P.maximum, 1).to(total.dtype), 0, total.shape)


@lowers(aten.embedding_dense_backward.default, dtypes=FLOATS)
def embedding_backward(
    site: Site, grad: Tensor, indices: Tensor, rows: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    return summed_by_row(site, grad, indices, padding_idx, scale_grad_by_freq)


def _can_count(x: torch.Tensor, bins: Any = 100, min: Any = 0, max: Any = 0) -> bool:
    """For 16 bits, the CPU's kernel rounds in ways of its own."""
    is_fixed = all(isinstance(end, int | float) and math.isfinite(end) for end in (min, max))
    is_wide = x.dtype in (torch.float32, torch.float64) or (x.is_cuda and x.dtype in (torch.int32, torch.int64))
    return is_fixed and is_wide and min <= max and (min != max or has_elements(x))


@lowers(aten.histc.default, when=_can_count, dtypes=NUMBERS)
def histc(site: Site, x: Tensor, bins: Size = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x if x.dtype.is_floating_point else x.to(torch.int64)
    low, high = (site.as_tensor(end, x.dtype) for end in (min, max))
    if low.constant == high.constant:
        least, most = (x.reduce(combiner, range(x.rank)) for combiner in (MIN, MAX))
        low, high = least.unless(least.equals(most), least - 1), most.unless(least.equals(most), most + 1)
        is_finite = (low - low).equals(high - high)
        low = site.builder.tensor(
            Check("torch.histc: the range of the input is not finite"), [low, is_finite], low.type
        )
    place = ((x - low) * site.as_tensor(bins, x.dtype) / (high - low)).to(torch.int64).map(P.minimum, x.size(bins - 1))
    return occurrences(place.where((x >= low) & (x <= high), -1), bins)


def count_of_bins(least: torch.Tensor, most: torch.Tensor, at_least: int) -> int:
    if least.item() < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    return max(int(most.item()) + 1, at_least)


def _can_bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> bool:
    is_filled = x.dim() == 1 and has_elements(x) and x.dtype in INTEGERS
    return is_filled and weights is None and guard_or_false(minlength >= 0)


@lowers(aten.bincount.default, when=_can_bincount, reveals_its_size=True)
def bincount(site: Site, x: Tensor, weights: None = None, minlength: Size = 0) -> Tensor:
    """The host reads the largest element, as eager's does, to learn how long the result is."""
    (length,), x = site.shape, x.to(torch.int64)
    ends = [x.reduce(combiner, [0]).stored().node for combiner in (MIN, MAX)]
    measure = Call(count_of_bins, (CallOperand(0), CallOperand(1), minlength), {}, mutates=True, role=Role.OURS)
    site.builder.add(Result((), (), length), [site.builder.add(measure, ends, None)], None)
    return occurrences(x, length)

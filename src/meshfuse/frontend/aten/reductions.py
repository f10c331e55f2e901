"""Reductions. They accumulate in float32 or wider."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers, wrap_dims
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Combiner
from meshfuse.graph.ir import position
from meshfuse.graph.symbolic import flatten, is_fixed_below, product

Dims = int | Sequence[int] | None


def count(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return site.as_tensor(product(x.shape[dim] for dim in dims), x.dtype)


def mean_over(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.reduce(SUM, dims) / count(site, x, dims)


def squared_deviations(site: Site, x: Tensor, dims: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Their sum, and the mean, both in `dtype`.

    This takes two passes, which a schedule merges where memory would be read twice: see `merge_passes`.
    """
    mean = _exact_mean(site, x, dims, dtype)
    deviations = x.to(dtype) - mean
    return (deviations * deviations).reduce(SUM, dims), mean


def _exact_mean(site: Site, x: Tensor, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A mean that is exact for equal elements, so that their deviations are 0. A sum alone may round, or overflow."""
    wide, narrow_type, wide_type = x.to(dtype), torch.finfo(x.dtype), torch.finfo(dtype)
    exact_terms = int(narrow_type.eps / wide_type.eps)  # this many equal elements add up with no rounding
    if not is_fixed_below(product(x.shape[dim] for dim in dims), exact_terms + 1):
        # Integers compare in one instruction, with no care for NaN.
        bits = wide.bits_as(torch.int32 if dtype == torch.float32 else torch.int64)
        least, greatest = bits.reduce(MIN, dims), bits.reduce(MAX, dims)
        return least.bits_as(dtype).where(least.equals(greatest), mean_over(site, wide, dims))
    if narrow_type.max * exact_terms <= wide_type.max:
        return mean_over(site, wide, dims)
    # bfloat16 has all of float32's range. This scale keeps the sum within it, and loses no bit.
    return (wide * (1 / exact_terms)).reduce(SUM, dims) / (count(site, wide, dims) * (1 / exact_terms))


def _register(combiner: Combiner, on_bools: Combiner, *ops: Any) -> None:
    @lowers(*ops)
    def lower(site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        chosen = on_bools if site.dtype == torch.bool else combiner
        return x.to(site.dtype).widened().reduce(chosen, wrap_dims(dim, x.rank)).reshape(site.shape)


_register(SUM, MAX, aten.sum.default, aten.sum.dim_IntList)
_register(PRODUCT, MIN, aten.prod.default, aten.prod.dim_int)
_register(MAX, MAX, aten.amax.default, aten.max.default)
_register(MIN, MIN, aten.amin.default, aten.min.default)


def _register_truth(combiner: Combiner, op: Any) -> None:
    @lowers(op.default, op.dim, op.dims)
    def lower(site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        dims = [] if dim is not None and not isinstance(dim, int) and not dim else wrap_dims(dim, x.rank)
        return x.to(torch.bool).reduce(combiner, dims).reshape(site.shape)


_register_truth(MAX, aten.any)
_register_truth(MIN, aten.all)


@lowers(aten.mean.default, aten.mean.dim, dtypes=FLOATS)
def mean(site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return mean_over(site, x.to(site.wide_dtype), wrap_dims(dim, x.rank)).reshape(site.shape)


def _variance_dtype(site: Site, x: Tensor) -> torch.dtype:
    """On the CPU eager's variance of float32 has float64's range, though not the one inside a norm."""
    is_inside_a_norm = "_norm" in site.builder.origin.op
    has_more_range = x.device.type == "cpu" and x.dtype == torch.float32 and not is_inside_a_norm
    return torch.float64 if has_more_range else compute_dtype(x.dtype)


@lowers(aten.var_mean.correction, dtypes=FLOATS)
def var_mean(
    site: Site, x: Tensor, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    dims, dtype = wrap_dims(dim, x.rank), _variance_dtype(site, x)
    squares, centre = squared_deviations(site, x, dims, dtype)
    freedom = count(site, x.to(dtype), dims) - site.as_tensor(1 if correction is None else correction, dtype)
    return (squares / freedom.map(P.maximum, 0)).reshape(site.shape), centre.reshape(site.shape)


@lowers(aten.var.correction, dtypes=FLOATS)
def var(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return var_mean(site, *args, **kwargs)[0]


@lowers(aten.std_mean.correction, dtypes=FLOATS)
def std_mean(site: Site, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The root comes before any rounding, since the variance may be out of the result's range."""
    variance, centre = var_mean(site, *args, **kwargs)
    return variance.map(P.sqrt), centre


@lowers(aten.std.correction, dtypes=FLOATS)
def std(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return std_mean(site, *args, **kwargs)[0]


def _register_extreme(combiner: Combiner, with_values: Any, positions_only: Any) -> None:
    @lowers(with_values)
    def both(site: Site, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
        dims = wrap_dims(dim, x.rank)
        place = site.iota(flatten((position(d, x.shape) for d in dims), (x.shape[d] for d in dims)), x.shape)
        return [x.widened().reduce(combiner, dims, place, part=part).reshape(site.shape) for part in (0, 1)]

    @lowers(positions_only, when=lambda x, *_, **__: x.dtype != torch.bool)
    def second(site: Site, *args: Any, **kwargs: Any) -> Tensor:
        return both(site, *args, **kwargs)[1]


_register_extreme(ARGMAX, aten.max.dim, aten.argmax.default)
_register_extreme(ARGMIN, aten.min.dim, aten.argmin.default)


@lowers(aten.linalg_vector_norm.default, when=lambda x, ord=2, *_, **__: isinstance(ord, int | float), dtypes=FLOATS)
def vector_norm(
    site: Site, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x, dims = x.to(site.wide_dtype), wrap_dims(dim, x.rank)
    if ord == 2:
        norm = (x * x).reduce(SUM, dims).map(P.sqrt)
    elif math.isinf(ord):
        norm = abs(x).reduce(MAX if ord > 0 else MIN, dims)
    elif ord in (0, 1):
        norm = (abs(x) if ord else x.differs(0).to(x.dtype)).reduce(SUM, dims)
    else:
        norm = abs(x).map(P.power, ord).reduce(SUM, dims).map(P.power, 1 / ord)
    return norm.reshape(site.shape)

"""Reductions. They accumulate in float32 or wider."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers, wrap_dims
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Combiner
from meshfuse.graph.ir import position
from meshfuse.graph.symbolic import flatten, product

Dims = int | Sequence[int] | None


def count(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return site.as_tensor(product(x.shape[dim] for dim in dims), x.dtype)


def mean_over(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.reduce(SUM, dims) / count(site, x, dims)


def squared_deviations(site: Site, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Their sum, and the mean. This takes two passes, which a schedule merges where memory would be read twice."""
    mean = mean_over(site, x, dims)
    return ((x - mean) * (x - mean)).reduce(SUM, dims), mean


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


@lowers(aten.var_mean.correction, dtypes=FLOATS)
def var_mean(
    site: Site, x: Tensor, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    x, dims = x.widened(), wrap_dims(dim, x.rank)
    squares, centre = squared_deviations(site, x, dims)
    freedom = count(site, x, dims) - site.as_tensor(1 if correction is None else correction, x.dtype)
    return (squares / freedom.map(P.maximum, 0)).reshape(site.shape), centre.reshape(site.shape)


@lowers(aten.var.correction, dtypes=FLOATS)
def var(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return var_mean(site, *args, **kwargs)[0]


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

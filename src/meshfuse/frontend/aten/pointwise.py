"""Maths functions, rounding, extremes, selections and comparisons."""

import math
from collections.abc import Callable
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import FLOATS, NUMBERS, STORABLE
from meshfuse.frontend.aten.rules import (
    Operand,
    Site,
    aten,
    common_dtype,
    lowers,
)
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Tensor
from meshfuse.graph.primitives import Primitive


def _register_primitive(primitive: Primitive) -> None:
    @lowers(getattr(aten, primitive.aten or ""), dtypes=FLOATS)
    def lower(site: Site, *operands: Operand) -> Tensor:
        first, *others = (site.as_tensor(operand, site.dtype).widened() for operand in operands)
        return first.map(primitive, *others)


for _primitive in P.PRIMITIVES.values():
    if _primitive.aten:
        _register_primitive(_primitive)


@lowers(aten.neg.default, dtypes=NUMBERS)
def neg(site: Site, x: Tensor) -> Tensor:
    return -x


@lowers(aten.abs.default, when=lambda x: x.is_cuda or x.dtype != torch.bool)
def absolute(site: Site, x: Tensor) -> Tensor:
    return abs(x)


@lowers(aten.sign.default, aten.sgn.default)
def sign(site: Site, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(site.wide_dtype) - (x < 0).to(site.wide_dtype)


@lowers(aten.signbit.default)
def signbit(site: Site, x: Tensor) -> Tensor:
    return (x.widened().filled(1).map(P.copysign, x.widened()) if x.dtype.is_floating_point else x) < 0


def _register_rounding(op: Any, primitive: Primitive) -> None:
    @lowers(op, dtypes=NUMBERS)
    def lower(site: Site, x: Tensor) -> Tensor:
        return x.widened().map(primitive) if x.dtype.is_floating_point else x


_register_rounding(aten.floor.default, P.floor)
_register_rounding(aten.ceil.default, P.ceil)
_register_rounding(aten.trunc.default, P.trunc)
_register_rounding(aten.round.default, P.round_even)


@lowers(aten.frac.default, dtypes=FLOATS)
def frac(site: Site, x: Tensor) -> Tensor:
    return x.widened() - x.widened().map(P.trunc)


@lowers(aten.nextafter.default, dtypes=frozenset((torch.float32, torch.float64)))
def nextafter(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return site.wide(a).map(P.nextafter, site.wide(b))


def _register_in_float64(op: Any, primitive: Primitive) -> None:
    """For the functions whose float32 versions in libm or CUDA are off by more than 4 ulp."""

    @lowers(op, dtypes=FLOATS)
    def lower(site: Site, x: Tensor) -> Tensor:
        return x.to(site.dtype).to(torch.float64).map(primitive)


_register_in_float64(aten.erfc.default, P.erfc)
_register_in_float64(aten.lgamma.default, P.lgamma)


@lowers(aten.maximum.default, aten.clamp_min, converts_numbers=True)
def maximum(site: Site, a: Operand, b: Operand) -> Tensor:
    return site.as_tensor(a, site.dtype).map(P.maximum, site.as_tensor(b, site.dtype))


@lowers(aten.minimum.default, aten.clamp_max, converts_numbers=True)
def minimum(site: Site, a: Operand, b: Operand) -> Tensor:
    return site.as_tensor(a, site.dtype).map(P.minimum, site.as_tensor(b, site.dtype))


@lowers(aten.fmax.default)
def fmax(site: Site, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.to(site.dtype), b.to(site.dtype)
    return a.unless(a.is_nan() | (a < b), b)


@lowers(aten.fmin.default)
def fmin(site: Site, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.to(site.dtype), b.to(site.dtype)
    return a.unless(a.is_nan() | (a > b), b)


@lowers(aten.clamp, dtypes=NUMBERS, converts_numbers=True)
def clamp(site: Site, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    raised = x if min is None else maximum(site, x, min)
    return raised if max is None else minimum(site, raised, max)


@lowers(aten.where.self, dtypes=STORABLE)
def where(site: Site, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return site.as_tensor(a, site.dtype).where(condition.to(torch.bool), site.as_tensor(b, site.dtype))


@lowers(aten.masked_fill, when=lambda x, mask, value: mask.dtype == torch.bool, converts_numbers=True)
def masked_fill(site: Site, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(site, mask, value, x)


def _register_comparison(op: Any, compare: Callable[[Tensor, Tensor], Tensor]) -> None:
    @lowers(op.Tensor, op.Scalar)
    def lower(site: Site, a: Operand, b: Operand) -> Tensor:
        dtype = common_dtype(a, b)
        return compare(*(site.as_tensor(x, dtype).to(compute_dtype(dtype)) for x in (a, b)))


_register_comparison(aten.eq, Tensor.equals)
_register_comparison(aten.ne, Tensor.differs)
_register_comparison(aten.lt, Tensor.__lt__)
_register_comparison(aten.le, Tensor.__le__)
_register_comparison(aten.gt, Tensor.__gt__)
_register_comparison(aten.ge, Tensor.__ge__)


@lowers(aten.isnan.default)
def isnan(site: Site, x: Tensor) -> Tensor:
    return x.widened().is_nan()


@lowers(aten.isinf.default)
def isinf(site: Site, x: Tensor) -> Tensor:
    return abs(x.widened()).equals(math.inf) if x.dtype.is_floating_point else site.as_tensor(False, torch.bool)

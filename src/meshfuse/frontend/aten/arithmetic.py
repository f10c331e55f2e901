"""Sums, products and powers. Add, subtract and multiply match eager bit for bit, scalar operands included."""

from typing import Any

import torch
from torch._inductor.inductor_prims import fma

from meshfuse.frontend.aten.dtypes import FLOATS, NUMBERS
from meshfuse.frontend.aten.rules import (
    Operand,
    Site,
    aten,
    is_number,
    is_on_host,
    lowers,
)
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES, round_to
from meshfuse.graph.builder import Tensor
from meshfuse.graph.primitives import Primitive


def _exactly(site: Site, primitive: Primitive, a: Tensor, b: Tensor) -> Tensor:
    """Stay in 16 bits when both operands fit: widening, computing and rounding gives the same bits, more slowly."""
    fits = (x.dtype == site.dtype or _is_representable(x.constant, site.dtype) for x in (a, b))
    dtype = site.dtype if site.dtype in HALF_DTYPES and all(fits) else site.wide_dtype
    return a.to(dtype).map(primitive, b.to(dtype))


def _is_representable(constant: float | None, dtype: torch.dtype) -> bool:
    return constant is not None and round_to(constant, dtype) == constant


def as_operand(site: Site, operand: Operand, keeps_precision_on_cpu: bool = False) -> Tensor:
    """CUDA never rounds a host scalar to 16 bits. The CPU does, except for the second operand of * and /."""
    is_scalar = is_number(operand) or (
        isinstance(operand, Tensor) and operand.rank == 0 and operand.dtype != site.dtype
    )
    unrounded = is_on_host(operand) if site.on_cuda else is_scalar and keeps_precision_on_cpu
    return site.as_tensor(operand, site.wide_dtype if unrounded else site.dtype)


def _is_one(value: Operand) -> bool:
    return isinstance(value, int | float) and value == 1


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if a.dtype == torch.bool:
        return (a & b) | c
    return a.map(P.fma, b, c) if a.dtype.is_floating_point else a * b + c


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    left, right = as_operand(site, a), as_operand(site, b)
    if not _is_one(alpha):
        return _multiply_add(right.widened(), as_operand(site, alpha).widened(), left.widened())
    return _exactly(site, P.bit_or if site.dtype == torch.bool else P.add, left, right)


def _has_no_bools(*operands: Any, **kwargs: Any) -> bool:
    return not any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in operands)


@lowers(aten.sub.Tensor, aten.sub.Scalar, when=_has_no_bools)
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    left, right = as_operand(site, a), as_operand(site, b)
    if not _is_one(alpha):
        return _multiply_add(right.widened(), -as_operand(site, alpha).widened(), left.widened())
    return _exactly(site, P.sub, left, right)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, when=_has_no_bools)
def rsub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return sub(site, b, a, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(site: Site, a: Operand, b: Operand) -> Tensor:
    primitive = P.bit_and if site.dtype == torch.bool else P.mul
    return _exactly(site, primitive, as_operand(site, a), as_operand(site, b, keeps_precision_on_cpu=True))


@lowers(aten.reciprocal.default)
def reciprocal(site: Site, x: Tensor) -> Tensor:
    return 1 / site.wide(x)


def _can_raise(base: Any, exponent: Any) -> bool:
    is_real = any(
        isinstance(x, float) or (isinstance(x, torch.Tensor) and x.is_floating_point()) for x in (base, exponent)
    )
    return is_real or (type(exponent) is int and exponent >= 0)


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, when=_can_raise)
def power(site: Site, base: Operand, exponent: Operand) -> Tensor:
    x = site.as_tensor(base, site.dtype).widened()
    if isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3) or not site.dtype.is_floating_point:
            return _whole_power(x, int(exponent))
        if exponent in (-1, -2):
            return 1 / _whole_power(x, -int(exponent))
        if exponent in (0.5, -0.5):
            return x.map(P.sqrt if exponent > 0 else P.rsqrt)
    return x.map(P.power, site.as_tensor(exponent, site.dtype).widened())


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else x.filled(1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowers(aten.addcmul.default, dtypes=NUMBERS)
def addcmul(site: Site, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    scaled = site.wide(a) if _is_one(value) else site.wide(a) * site.wide(value)
    return _multiply_add(scaled, site.wide(b), site.wide(x))


@lowers(aten.addcdiv.default, dtypes=FLOATS)
def addcdiv(site: Site, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    return _multiply_add(site.wide(a) / site.wide(b), site.wide(value), site.wide(x))


@lowers(fma, dtypes=NUMBERS)
def fused_multiply_add(site: Site, a: Operand, b: Operand, c: Operand) -> Tensor:
    """Dynamo writes `addcmul_`, `addcdiv_` and `add_` with a tensor for `alpha` in terms of this."""
    return _multiply_add(site.wide(a), site.wide(b), site.wide(c))


def _has_one_dtype(*operands: Any) -> bool:
    return len({x.dtype for x in operands if isinstance(x, torch.Tensor) and x.dim() > 0}) <= 1


@lowers(aten.lerp, when=_has_one_dtype, dtypes=FLOATS)
def lerp(site: Site, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Steps from the nearer end, so that both ends are exact."""
    first, last, fraction = site.wide(start), site.wide(end), site.wide(weight)
    near = (
        abs(fraction) < 0.5 if fraction.constant is None else site.as_tensor(abs(fraction.constant) < 0.5, torch.bool)
    )
    return (last - first).map(P.fma, fraction.where(near, fraction - 1), first.where(near, last))

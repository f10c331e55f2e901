"""Quotients and remainders, rounded as eager rounds them on each device."""

import math

import torch

from meshfuse.frontend.aten.arithmetic import as_operand
from meshfuse.frontend.aten.dtypes import NUMBERS
from meshfuse.frontend.aten.rules import (
    Operand,
    Site,
    aten,
    is_on_host,
    lowers,
)
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Check


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, dtypes=NUMBERS)
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if not site.dtype.is_floating_point:
        quotient, rest, divisor = _divide_integers(site, a, b)
        return quotient - _has_other_sign(rest, divisor).to(site.dtype) if rounding_mode == "floor" else quotient
    dividend, divisor = (
        site.as_tensor(a, site.dtype).widened(),
        as_operand(site, b, keeps_precision_on_cpu=True).widened(),
    )
    reciprocal = None
    if site.on_cuda and is_on_host(b):
        reciprocal = _host_reciprocal(site, b, site.wide_dtype if rounding_mode else torch.float64)
    if rounding_mode == "floor":
        return _floor_quotient(dividend, divisor, reciprocal)
    quotient = dividend / divisor if reciprocal is None else dividend * reciprocal
    if rounding_mode is None:
        return quotient
    is_scalar = is_on_host(b)
    return (quotient if is_scalar else quotient.to(site.dtype).widened()).map(P.trunc)


def _host_reciprocal(site: Site, divisor: Operand, dtype: torch.dtype) -> Tensor:
    """CUDA divides by a host scalar through its reciprocal, which it computes in `dtype`."""
    exact = site.as_tensor(divisor, dtype)
    if exact.constant is None:
        return (1 / exact).to(site.wide_dtype)
    return site.as_tensor(
        1 / exact.constant if exact.constant else math.copysign(math.inf, exact.constant), site.wide_dtype
    )


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar, dtypes=NUMBERS)
def floor_divide(site: Site, a: Operand, b: Operand) -> Tensor:
    return div(site, a, b, "floor")


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def _floor_quotient(a: Tensor, b: Tensor, reciprocal: Tensor | None) -> Tensor:
    """Python's algorithm, which is exact where floor(a / b) is not."""

    def over_b(x: Tensor) -> Tensor:
        return x / b if reciprocal is None else x * reciprocal

    rest = a.map(P.rem, b)
    quotient = over_b(a - rest)
    quotient = quotient.unless(_has_other_sign(rest, b), quotient - 1)
    floored = quotient.map(P.floor)
    floored = floored.unless(quotient - floored > 0.5, floored + 1)
    return floored.unless(quotient.equals(0), a.filled(0).map(P.copysign, over_b(a))).unless(b.equals(0), over_b(a))


def _divide_integers(site: Site, a: Operand, b: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """The quotient rounded toward zero, the remainder, and the divisor."""
    dividend, divisor = site.as_tensor(a, site.dtype), site.as_tensor(b, site.dtype)
    if divisor.constant is not None and divisor.constant not in (0, -1):
        return dividend / divisor, dividend.map(P.rem, divisor), divisor
    if site.on_cuda:
        safe = divisor.unless(divisor.equals(0), 1)
    else:
        safe = site.builder.tensor(Check("ZeroDivisionError"), [divisor, divisor.differs(0)], divisor.type)
    if not site.dtype.is_signed:
        return dividend / safe, dividend.map(P.rem, safe), divisor
    # The least integer over -1 traps in hardware.
    negates = safe.equals(-1)
    safe = safe.unless(negates, 1)
    return (dividend / safe).unless(negates, -dividend), dividend.map(P.rem, safe), divisor


@lowers(aten.fmod, dtypes=NUMBERS)
def fmod(site: Site, a: Operand, b: Operand) -> Tensor:
    if not site.dtype.is_floating_point:
        return _divide_integers(site, a, b)[1]
    return site.as_tensor(a, site.dtype).widened().map(P.rem, site.as_tensor(b, site.dtype).widened())


@lowers(aten.remainder, dtypes=NUMBERS)
def remainder(site: Site, a: Operand, b: Operand) -> Tensor:
    rest, divisor = fmod(site, a, b), site.as_tensor(b, site.dtype).widened()
    return rest.unless(_has_other_sign(rest, divisor), rest + divisor)

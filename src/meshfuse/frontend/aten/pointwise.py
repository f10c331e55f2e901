"""Arithmetic, comparisons and casts, which match eager bit for bit."""

import math
from collections.abc import Callable
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import BITS, FLOATS, INTEGERS, NUMBERS, STORABLE
from meshfuse.frontend.aten.rules import (
    Operand,
    Site,
    aten,
    common_dtype,
    is_number,
    is_on_host,
    known_to_broadcast,
    lowers,
)
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES, compute_dtype, round_to
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Check
from meshfuse.graph.primitives import Primitive


def _register_primitive(primitive: Primitive) -> None:
    @lowers(getattr(aten, primitive.aten or ""), dtypes=FLOATS)
    def lower(site: Site, *operands: Operand) -> Tensor:
        first, *others = (site.as_tensor(operand, site.dtype).widened() for operand in operands)
        return first.map(primitive, *others)


for _primitive in P.PRIMITIVES.values():
    if _primitive.aten:
        _register_primitive(_primitive)


def _keeps_device(x: torch.Tensor, *, device: torch.device | None = None, pin_memory: bool = False, **_: Any) -> bool:
    return not pin_memory and (device is None or device.type == x.device.type)


@lowers(aten._to_copy.default, when=_keeps_device, dtypes=STORABLE)
@lowers(aten.clone.default, aten.lift_fresh_copy.default, torch.ops.prims.convert_element_type.default, dtypes=STORABLE)
def same_values(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


@lowers(aten.copy.default, when=lambda x, src, *_, **__: known_to_broadcast(src.shape, x.shape), dtypes=STORABLE)
def copy(site: Site, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.reshape(source.shape[max(source.rank - target.rank, 0) :])


@lowers(
    aten.view.dtype,
    when=lambda x, dtype: x.dtype.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype),
    is_view=True,
)
def reinterpret(site: Site, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.bits_as(dtype)


def _exactly(site: Site, primitive: Primitive, a: Tensor, b: Tensor) -> Tensor:
    """Stay in 16 bits when both operands fit: widening, computing and rounding gives the same bits, more slowly."""
    fits = (x.dtype == site.dtype or _is_representable(x.constant, site.dtype) for x in (a, b))
    dtype = site.dtype if site.dtype in HALF_DTYPES and all(fits) else site.wide_dtype
    return a.to(dtype).map(primitive, b.to(dtype))


def _is_representable(constant: float | None, dtype: torch.dtype) -> bool:
    return constant is not None and round_to(constant, dtype) == constant


def _factor(site: Site, operand: Operand, keeps_precision_on_cpu: bool = False) -> Tensor:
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
    left, right = _factor(site, a), _factor(site, b)
    if not _is_one(alpha):
        return _multiply_add(right.widened(), _factor(site, alpha).widened(), left.widened())
    return _exactly(site, P.bit_or if site.dtype == torch.bool else P.add, left, right)


def _has_no_bools(*operands: Any, **kwargs: Any) -> bool:
    return not any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in operands)


@lowers(aten.sub.Tensor, aten.sub.Scalar, when=_has_no_bools)
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    left, right = _factor(site, a), _factor(site, b)
    if not _is_one(alpha):
        return _multiply_add(right.widened(), -_factor(site, alpha).widened(), left.widened())
    return _exactly(site, P.sub, left, right)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, when=_has_no_bools)
def rsub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return sub(site, b, a, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(site: Site, a: Operand, b: Operand) -> Tensor:
    primitive = P.bit_and if site.dtype == torch.bool else P.mul
    return _exactly(site, primitive, _factor(site, a), _factor(site, b, keeps_precision_on_cpu=True))


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, dtypes=NUMBERS)
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if not site.dtype.is_floating_point:
        quotient, rest, divisor = _divide_integers(site, a, b)
        return quotient - _has_other_sign(rest, divisor).to(site.dtype) if rounding_mode == "floor" else quotient
    dividend, divisor = site.as_tensor(a, site.dtype).widened(), _factor(site, b, True).widened()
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


def _has_one_dtype(*operands: Any) -> bool:
    return len({x.dtype for x in operands if isinstance(x, torch.Tensor) and x.dim() > 0}) <= 1


@lowers(aten.lerp, when=_has_one_dtype, dtypes=FLOATS)
def lerp(site: Site, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Steps from the nearer end, so that both ends are exact."""
    first, last, share = site.wide(start), site.wide(end), site.wide(weight)
    near = abs(share) < 0.5 if share.constant is None else site.as_tensor(abs(share.constant) < 0.5, torch.bool)
    return (last - first).map(P.fma, share.where(near, share - 1), first.where(near, last))


@lowers(aten.neg.default, dtypes=NUMBERS)
def neg(site: Site, x: Tensor) -> Tensor:
    return -x


@lowers(aten.abs.default, dtypes=NUMBERS)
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


@lowers(aten.lgamma.default, dtypes=FLOATS)
def lgamma(site: Site, x: Tensor) -> Tensor:
    """In float32, the libraries lose their relative accuracy near its zeros."""
    return x.to(site.dtype).to(torch.float64).map(P.lgamma)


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


def _register_bitwise(primitive: Primitive, *ops: Any) -> None:
    @lowers(*ops, dtypes=BITS)
    def lower(site: Site, a: Operand, b: Operand) -> Tensor:
        return site.as_tensor(a, site.dtype).map(primitive, site.as_tensor(b, site.dtype))


_register_bitwise(P.bit_and, aten.bitwise_and, aten.logical_and)
_register_bitwise(P.bit_or, aten.bitwise_or, aten.logical_or)
_register_bitwise(P.bit_xor, aten.bitwise_xor, aten.logical_xor)


@lowers(aten.bitwise_not.default, aten.logical_not.default, dtypes=BITS)
def invert(site: Site, x: Tensor) -> Tensor:
    return ~x.to(site.dtype)


def _shift_operands(site: Site, x: Operand, amount: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """The value, an amount that the hardware accepts, and where the true amount shifts everything out."""
    steps, width = site.as_tensor(amount, site.dtype), site.dtype.itemsize * 8
    too_far = (steps < 0) | (steps >= width)
    return site.as_tensor(x, site.dtype), steps.unless(too_far, width - 1), too_far


@lowers(aten.bitwise_left_shift, aten.__lshift__, dtypes=INTEGERS)
def shift_left(site: Site, x: Operand, amount: Operand) -> Tensor:
    value, steps, too_far = _shift_operands(site, x, amount)
    return (value << steps).unless(too_far, 0)


@lowers(aten.bitwise_right_shift, aten.__rshift__, dtypes=INTEGERS)
def shift_right(site: Site, x: Operand, amount: Operand) -> Tensor:
    value, steps, too_far = _shift_operands(site, x, amount)
    return value >> steps if site.dtype.is_signed else (value >> steps).unless(too_far, 0)

"""Python's operators for anything that primitives apply to, so that formulas read as formulas at every level."""

import math
from typing import Any, Self

import numpy
import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.primitives import Primitive

Number = bool | int | float

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that eager does arithmetic in."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def representable(number: Number, dtype: torch.dtype) -> Number:
    """`number` as a cast to `dtype` leaves it."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        return round_to(number, dtype)
    bits = dtype.itemsize * 8
    least = -(1 << (bits - 1)) if dtype.is_signed else 0
    return (int(number) - least) % (1 << bits) + least


def round_to(number: Number, dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return float(number)
    with numpy.errstate(over="ignore"):
        single = numpy.float32(numpy.int64(number) if isinstance(number, int) and abs(number) < 2**63 else number)
    if dtype == torch.float32 or not math.isfinite(single) or single == 0:
        return float(single)
    info = torch.finfo(dtype)
    spacing = max(2.0 ** (math.frexp(single)[1] - 1), info.smallest_normal) * info.eps
    rounded = round(abs(float(single)) / spacing) * spacing
    return math.copysign(rounded if rounded <= info.max else math.inf, single)


class Arithmetic:
    """A Python number beside a value takes the value's dtype. `==` stays identity: compare with `equals`."""

    __slots__ = ()
    dtype: torch.dtype

    def apply(self, primitive: Primitive, *operands: Any, dtype: torch.dtype | None = None) -> Self:
        """Apply `primitive` to `operands`, which need not include this value: it gives the numbers their dtype."""
        raise NotImplementedError

    def filled(self, number: Number) -> Self:
        """A constant of this value's dtype and shape."""
        raise NotImplementedError

    def to(self, dtype: torch.dtype) -> Self:
        return self if dtype == self.dtype else self.apply(P.cast, self, dtype=dtype)

    def bits_as(self, dtype: torch.dtype) -> Self:
        return self if dtype == self.dtype else self.apply(P.bitcast, self, dtype=dtype)

    def map(self, primitive: Primitive, *others: Self | Number) -> Self:
        return self.apply(primitive, self, *others)

    def where(self, condition: Self, otherwise: Self | Number) -> Self:
        """This value where `condition` holds."""
        return self.apply(P.where, condition, self, otherwise)

    def unless(self, condition: Self, instead: Self | Number) -> Self:
        """This value, except where `condition` holds."""
        return self.apply(P.where, condition, instead, self)

    def equals(self, other: Self | Number) -> Self:
        return self.apply(P.eq, self, other)

    def differs(self, other: Self | Number) -> Self:
        return self.apply(P.ne, self, other)

    def is_nan(self) -> Self:
        return self.differs(self)

    def polynomial(self, *coefficients: float) -> Self:
        """By Horner's rule. The constant term comes first."""
        result: Self | float = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            result = self.map(P.fma, result, coefficient)
        assert not isinstance(result, float)
        return result

    def __add__(self, other: Self | Number) -> Self:
        return self.apply(P.add, self, other)

    def __radd__(self, other: Number) -> Self:
        return self.apply(P.add, self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply(P.sub, self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.apply(P.sub, other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply(P.mul, self, other)

    def __rmul__(self, other: Number) -> Self:
        return self.apply(P.mul, self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply(P.div, self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.apply(P.div, other, self)

    def __neg__(self) -> Self:
        return self.apply(P.neg, self)

    def __abs__(self) -> Self:
        if self.dtype.is_floating_point:
            return self.apply(P.fabs, self)
        return self.unless(self < 0, -self) if self.dtype.is_signed else self

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply(P.lt, self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply(P.le, self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply(P.lt, other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply(P.le, other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply(P.bit_and, self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply(P.bit_or, self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply(P.bit_xor, self, other)

    def __invert__(self) -> Self:
        return self ^ -1

    def __lshift__(self, amount: Self | int) -> Self:
        return self.apply(P.shift_left, self, amount)

    def __rshift__(self, amount: Self | int) -> Self:
        return self.apply(P.shift_right, self, amount)


def result_dtype(primitive: Primitive, operand_dtype: torch.dtype, given: torch.dtype | None) -> torch.dtype:
    return given or (torch.bool if primitive.compares else operand_dtype)

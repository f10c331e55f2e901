"""Floats narrower than float32, in terms of float32 and integers."""

import functools
import math
from collections.abc import Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.primitives import Primitive
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Value
from meshfuse.support.torch_runtime import without_dispatch_modes

_INFINITY_BITS = 0x7F800000


def is_narrow(dtype: torch.dtype) -> bool:
    return compute_dtype(dtype) != dtype


def through_float32(code: Code, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
    """Any primitive on narrow floats, by way of the two casts to and from float32."""
    source = operands[-1].dtype
    if primitive in (P.where, P.bitcast) or not (is_narrow(source) or is_narrow(dtype)):
        return None
    if primitive is not P.cast:
        return code.apply(primitive, [operand.to(torch.float32) for operand in operands], compute_dtype(dtype)).to(
            dtype
        )
    if operands[0].constant is not None and dtype == torch.float32:
        return code.constant(operands[0].constant, dtype)
    if torch.float32 not in (source, dtype):
        return operands[0].to(torch.float32).to(dtype)
    return widen(operands[0]) if dtype == torch.float32 else narrow(operands[0], dtype)


def _storage(dtype: torch.dtype) -> torch.dtype:
    return torch.uint16 if dtype.itemsize == 2 else torch.uint8


def _format(dtype: torch.dtype) -> tuple[int, int, int]:
    """Its width, the width of its mantissa, and its exponent's bias."""
    info = torch.finfo(dtype)
    return info.bits, round(-math.log2(info.eps)), 1 - round(math.log2(info.smallest_normal))


def bits_of(number: float, dtype: torch.dtype) -> int:
    """The encoding of a number that `dtype` holds exactly."""
    width, mantissa, bias = _format(dtype)
    sign = (math.copysign(1, number) < 0) << (width - 1)
    if math.isnan(number) or (math.isinf(number) and dtype == torch.float8_e4m3fn):
        return (1 << (width - 1)) - 1
    if math.isinf(number):
        return sign | ((2 * bias + 1) << mantissa)
    exponent = max(math.frexp(number)[1] - 1, 1 - bias) if number else 1 - bias
    return sign | (((exponent + bias - 1) << mantissa) + int(abs(number) * 2.0 ** (mantissa - exponent)))


def widen(value: Value) -> Value:
    width, mantissa, bias = _format(value.dtype)
    bits = value.bits_as(_storage(value.dtype)).to(torch.uint32)
    if value.dtype == torch.bfloat16:
        return (bits << 16).bits_as(torch.float32)
    magnitude = bits & ((1 << (width - 1)) - 1)
    shifted = magnitude << (23 - mantissa)
    finite = (shifted.bits_as(torch.float32) * 2.0 ** (127 - bias)).bits_as(torch.uint32)
    is_special = magnitude > bits_of(torch.finfo(value.dtype).max, value.dtype)
    return (finite.unless(is_special, shifted | _INFINITY_BITS) | ((bits >> (width - 1)) << 31)).bits_as(torch.float32)


def narrow(value: Value, dtype: torch.dtype) -> Value:
    """Rounds to the nearest, and ties to even."""
    if dtype == torch.bfloat16:
        return to_bfloat16(value)
    width, mantissa, bias = _format(dtype)
    dropped, bits, size = 23 - mantissa, value.bits_as(torch.uint32), abs(value).bits_as(torch.uint32)
    rounded = size + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)
    normal = (rounded - ((127 - bias) << 23)) >> dropped
    # Adding a power of two whose spacing is that of the subnormals lets the hardware round them.
    spacing_exponent = 1 - bias + dropped
    subnormal = (abs(value) + 2.0**spacing_exponent).bits_as(torch.uint32) - ((127 + spacing_exponent) << 23)
    magnitude = normal.unless(abs(value) < torch.finfo(dtype).smallest_normal, subnormal)
    magnitude = magnitude.map(P.minimum, _overflow_bits(dtype)).unless(value.is_nan(), bits_of(math.nan, dtype))
    return (magnitude | ((bits >> 31) << (width - 1))).to(_storage(dtype)).bits_as(dtype)


def to_bfloat16(value: Value, has_short_nans: bool = False) -> Value:
    """A short NaN has no bit set in its low half, so rounding cannot turn it into a number."""
    bits = value.bits_as(torch.uint32)
    # Half a step is added except to an even number or to the tie above it. AVX-512 does this in two instructions.
    rounded = (bits + 0x8000).unless((bits & 0x17FFF).equals(0), bits)
    if not has_short_nans:
        rounded = rounded.unless(value.is_nan(), 0x7FC00000)
    return (rounded >> 16).to(torch.uint16).bits_as(torch.bfloat16)


def overflowing(saturated: Value, value: Value, dtype: torch.dtype) -> Value:
    """`value` as an 8-bit float, given the bits of a conversion that stops at the largest finite number."""
    info = torch.finfo(dtype)
    largest = bits_of(info.max, dtype)
    if _overflow_bits(dtype) == largest:
        return saturated.bits_as(dtype)
    halfway = info.max + 2.0 ** (math.frexp(info.max)[1] - 2) * info.eps
    overflows = abs(value) >= halfway if largest % 2 else abs(value) > halfway  # ties go to even
    return saturated.unless(overflows, saturated + 1).bits_as(dtype)


@functools.cache
def _overflow_bits(dtype: torch.dtype) -> int:
    """Releases of torch differ: float8_e4m3fn overflows to NaN in some, and saturates in others."""
    with without_dispatch_modes():
        return bits_of(torch.tensor(math.inf, device="cpu").to(dtype).float().item(), dtype)

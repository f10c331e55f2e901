"""The maths that is inlined on the CPU. The polynomials are minimax fits; the rest is called from SLEEF or libm."""

import math
from collections.abc import Callable

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.primitives import Primitive
from meshfuse.loops.ir import Value

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
# Adding this rounds to a whole number n, and leaves the exponent field of 2**n in the lowest bits.
_ROUNDS_TO_EXPONENT = 1.5 * 2**23 + 127


def exp(x: Value) -> Value:
    return scaled_exp(x.map(P.minimum, 89), _scale_in_two_steps)


def scaled_exp(x: Value, scale: Callable[[Value, Value], Value]) -> Value:
    """`scale(a, n)` is a * 2**n. If it is infinite for an infinite n, even where a is NaN, x may be of any size."""
    exponent = (x * (1 / math.log(2))).map(P.round_even)
    rest = exponent.map(P.fma, -_LN2_LOW, exponent.map(P.fma, -_LN2_HIGH, x))
    mantissa = rest.polynomial(1, 1, 0.49999994, 0.166665211, 0.0416683853, 0.00836873427, 0.00138148002)
    # Underflow would give 0 too, but Intel's processors do it in microcode, and a masked softmax is full of -inf.
    return scale(mantissa.unless(x < -104, 0), exponent)


def _scale_in_two_steps(value: Value, exponent: Value) -> Value:
    """2**n itself may be out of range where the product is not."""
    whole = exponent.map(P.maximum, -150).to(torch.int32)
    for part in (whole >> 1, whole - (whole >> 1)):
        value = value * ((part + 127) << 23).bits_as(torch.float32)
    return value


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = x.unless(is_subnormal, x * 2.0**23).bits_as(torch.int32)
    whole = (bits - 0x3F3504F3) >> 23  # so that the mantissa lies in [sqrt(1/2), sqrt(2))
    f = (bits - (whole << 23)).bits_as(torch.float32) - 1
    exponent = whole.unless(is_subnormal, whole - 23).to(torch.float32)
    curve = f.polynomial(
        *(-0.499999881, 0.333333254, -0.250015825, 0.200019762, -0.166090772),
        *(0.141817793, -0.132429764, 0.129046902, -0.0762210861),
    )
    result = exponent.map(P.fma, _LN2_HIGH, f + exponent.map(P.fma, _LN2_LOW, f * f * curve))
    return result.where(x < math.inf, x).unless(x.equals(0), -math.inf).unless(x < 0, math.nan)


def tanh(x: Value) -> Value:
    """As h / (h + 1), where h is half of expm1(2|x|). Beyond 10 the result rounds to 1."""
    size = abs(x).map(P.minimum, 10)
    biased = size.map(P.fma, 2 / math.log(2), _ROUNDS_TO_EXPONENT)
    power = (biased.bits_as(torch.int32) << 23).bits_as(torch.float32)
    rest = (biased - _ROUNDS_TO_EXPONENT).map(P.fma, -math.log(2) / 2, size)
    curve = rest.polynomial(0.99999994, 0.66666174, 0.333337605, 0.133864224, 0.044424072)
    half = power.map(P.fma, (rest * rest).map(P.fma, curve, rest), power.map(P.fma, 0.5, -0.5))
    return (half / (half + 1)).map(P.copysign, x)


def erf(x: Value) -> Value:
    size = abs(x)
    curve = (x * x).polynomial(
        0.128379166, -0.37612626, 0.112836003, -0.0268544443, 0.00518953567, -0.000802084222, 7.88912294e-05
    )
    log_complement = size.map(P.minimum, 4).polynomial(
        -0.000733600813, -1.12545931, -0.640915871, -0.100642882, 0.0206309948, -0.0026390336, 0.000154234614
    )
    return size.map(P.fma, curve, size).where(size < 1, 1 - log_complement.map(P.exp)).map(P.copysign, x)


def philox(seed: Value, counter: Value, word: Value) -> Value:
    def halves(value: Value) -> list[Value]:
        return [value.to(torch.uint32), (value >> 32).to(torch.uint32)]

    keys, (a, b) = halves(seed), halves(counter)
    c = d = a.filled(0)
    for _ in range(P.PHILOX_ROUNDS):
        first, second = (halves(x.to(torch.uint64) * factor) for x, factor in zip((a, c), P.PHILOX_MULTIPLIERS))
        a, b, c, d = second[1] ^ b ^ keys[0], second[0], first[1] ^ d ^ keys[1], first[0]
        keys = [key + step for key, step in zip(keys, P.PHILOX_KEY_STEPS)]
    which = word.to(torch.int32)
    return a.where(which.equals(0), b).where(which < 2, c.where(which.equals(2), d)).to(torch.int64)


#: For every float dtype. x86's own maximum drops a NaN in one of its operands, which the second step restores.
#: Were that step to pick `b` itself, LLVM would merge the two into three slower instructions.
OF_FLOATS: dict[Primitive, Callable[..., Value]] = {
    P.maximum: lambda a, b: a.unless(b > a, b).unless(b.is_nan(), b + b),
    P.minimum: lambda a, b: a.unless(b < a, b).unless(b.is_nan(), b + b),
    P.rsqrt: lambda x: 1 / x.map(P.sqrt),
    P.rough_exp: lambda x: x.map(P.exp),
    P.rough_reciprocal: lambda x: 1 / x,
    P.reciprocal_from_one: lambda x: 1 / x,
}
OF_FLOAT32: dict[Primitive, Callable[..., Value]] = {P.exp: exp, P.log: log, P.tanh: tanh, P.erf: erf}

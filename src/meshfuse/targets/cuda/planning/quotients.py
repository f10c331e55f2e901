"""Divides many bfloat16 numbers by one with two multiplications each, and gets the bits that a division gives.

A quotient of two 8-bit significands is never nearer than 2**-17 of itself to a point where its rounding to 8 bits
changes, and a product with the rounded reciprocal is off by 2**-23 at most. A subnormal quotient can lie on such a
point, but then the product is within half a step of float32, and lands on it too.
"""

import functools

import torch

from meshfuse.graph import primitives as P
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Apply, Rewriter, Scalar

_EXTREME = 2.0**100  # beyond it, or below its reciprocal, both operands are scaled, to keep the reciprocal normal
_SCALE = 2.0**32


@functools.lru_cache(maxsize=256)
def with_reciprocals(kernel: Kernel) -> Kernel:
    def is_shared(divisor: Scalar) -> bool:
        is_a_rows = divisor.stage > 0 and divisor.axes.isdisjoint(kernel.reduced)
        return is_a_rows or kernel.axes[-1] not in divisor.axes

    def multiplied(scalar: Scalar) -> Scalar:
        match scalar:
            case Apply(P.cast, (Apply(P.div, (a, b)),), torch.bfloat16) if (
                _is_widened(a) and _is_widened(b) and a.axes - b.axes and is_shared(b)
            ):
                scale = b.filled(1).unless(abs(b) > _EXTREME, 1 / _SCALE).unless(abs(b) < 1 / _EXTREME, _SCALE)
                return (a * scale * (1 / (b * scale))).to(torch.bfloat16)
        return scalar

    has_divisions = any(isinstance(scalar, Apply) and scalar.primitive is P.div for scalar in kernel.scalars)
    return kernel.rewritten(Rewriter(replace=multiplied)) if has_divisions else kernel


def _is_widened(scalar: Scalar) -> bool:
    match scalar:
        case Apply(P.cast, (narrow,), torch.float32):
            return narrow.dtype == torch.bfloat16
    return False

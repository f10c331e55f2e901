"""Bitwise and logical ops, and shifts."""

from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import BITS, INTEGERS
from meshfuse.frontend.aten.rules import (
    Operand,
    Site,
    aten,
    lowers,
)
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.primitives import Primitive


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
    if isinstance(amount, int) and 0 <= amount < width:
        return site.as_tensor(x, site.dtype), steps, site.as_tensor(False, torch.bool)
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

"""Turns small integers into floats, several to an instruction, without the GPU's slow conversions.

It follows the shifts, masks and sums that pick a field out of the words that were loaded. When such a field is cast
to a float, its bits are put in the mantissa of a power of two, which is then subtracted. That is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import FLOAT8_DTYPES, Number
from meshfuse.graph.primitives import Primitive
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Value
from meshfuse.targets.cuda.printer import type_of

_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
_POWER_OF_TWO_BITS = {torch.bfloat16: 0x4300, torch.float16: 0x6400, torch.float32: 0x4B000000}  # of 2**mantissa bits


@dataclass(frozen=True)
class Field:
    """In each lane, ((bits `first` to `first + width` of an element) XOR `flip`, plus `offset`) times 2**`power`."""

    words: Value
    element_bytes: int
    first: int
    width: int
    flip: int = 0
    offset: int = 0
    power: int = 0

    @property
    def lanes(self) -> int:
        return self.words.lanes * 4 // self.element_bytes

    @property
    def range(self) -> tuple[int, int]:
        return self.offset << self.power, (self.offset + (1 << self.width) - 1) << self.power

    def fits(self, dtype: torch.dtype) -> bool:
        return torch.iinfo(dtype).min <= self.range[0] and self.range[1] <= torch.iinfo(dtype).max

    def low_bits(self, count: int, is_signed: bool = False) -> "Field | None":
        if self.power or not 0 < count <= self.width or self.offset % (1 << count):
            return None
        sign = 1 << (count - 1) if is_signed else 0
        return replace(self, width=count, flip=self.flip % (1 << count) ^ sign, offset=-sign)

    def shifted_right(self, count: int) -> "Field | None":
        dropped = count - self.power
        if dropped <= 0:
            return replace(self, power=-dropped)
        if dropped >= self.width or self.offset % (1 << dropped):
            return None
        first, width = self.first + dropped, self.width - dropped
        return Field(self.words, self.element_bytes, first, width, self.flip >> dropped, self.offset >> dropped)

    def plus(self, number: int) -> "Field | None":
        return None if self.power else replace(self, offset=self.offset + number)


class BitFields:
    def __init__(self, code: Code, has_float8_casts: bool) -> None:
        self._code, self._has_float8_casts = code, has_float8_casts
        self._fields: dict[Value, Field] = {}  # of integers, and of the floats that have been made of them
        self._float8_words: dict[Value, Value] = {}

    def start(self, vector: Value, words: Value) -> None:
        """`vector` is the elements of `words`."""
        dtype = vector.dtype
        if dtype in FLOAT8_DTYPES and self._has_float8_casts:
            self._float8_words[vector] = words
        elif not dtype.is_floating_point and vector.lanes > 1:
            whole = Field(words, dtype.itemsize, 0, dtype.itemsize * 8)
            self._fields[vector] = whole.low_bits(whole.width, dtype.is_signed) or whole

    def follow(self, result: Value, primitive: Primitive, operands: Sequence[Value]) -> None:
        """Notes the field that an integer result is, if it is one."""
        if result.dtype.is_floating_point or result.dtype == torch.bool or result in self._fields:
            return
        value, number = operands[0], operands[-1].constant
        field = self._fields.get(value)
        if primitive is P.bit_and and field is None and value.dtype == torch.int32 and value.lanes > 1:
            field = Field(value, 4, 0, 32)  # as after a shift by an amount that is data
        if field and not value.dtype.is_floating_point:
            field = _after(field, primitive, number, result.dtype)
            self._fields.update({result: field} if field and field.fits(result.dtype) else {})

    def converted(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
        """The result of a cast to a float, or of a whole number's sum with that, if a field gives it sooner."""
        value, number = operands[0], operands[-1].constant
        if primitive is P.cast and value in self._float8_words and dtype in _MANTISSA_BITS:
            name = str(value.dtype).removeprefix("torch.")
            words = [self._float8_words[value]]
            return self._code.native(f"widen_{name}<{value.lanes}>({{0}})", words, torch.float16, value.lanes).to(dtype)
        field = self._fields.get(value)
        if field is None or dtype not in _MANTISSA_BITS:
            return None
        if primitive in (P.add, P.sub) and number is not None and float(number).is_integer():
            field = field.plus(int(number) if primitive is P.add else -int(number))
        elif primitive is not P.cast:
            return None
        result = self._as_floats(field, dtype) if field else None
        if field and result:
            self._fields[result] = field
        return result

    def _as_floats(self, field: Field, dtype: torch.dtype) -> Value | None:
        mantissa = _MANTISSA_BITS[dtype]
        if field.power or max(map(abs, field.range)) > 1 << (mantissa + 1) or field.offset < -(1 << mantissa):
            return None
        if dtype == torch.float32:
            template = f"elements_of<{field.element_bytes}, {field.lanes}>({{0}})"
            elements = self._code.native(template, [field.words], torch.uint32, field.lanes) >> field.first
            return self._less_power(elements, field, dtype) if field.width <= mantissa else None
        # Each half of a word gets the byte, or the two bytes, in which one lane's field lies.
        window = min(field.element_bytes, 2)
        start, skipped = divmod(field.first, 8 * window)
        if skipped + field.width > 16:
            return None
        template = f"pairs_of<{field.element_bytes}, {start * window}, {field.lanes}>({{0}})"
        pairs = self._code.native(template, [field.words], torch.uint32, field.lanes // 2)
        pairs = pairs >> skipped if skipped else pairs
        if field.width <= mantissa:
            return self._less_power(pairs, field, dtype)
        return self._of_a_byte(pairs, field) if (field.width, dtype) == (8, torch.bfloat16) else None

    def _less_power(self, words: Value, field: Field, dtype: torch.dtype) -> Value:
        biased = self._in_mantissa(words, (1 << field.width) - 1, field.flip, dtype)
        return biased - float((1 << _MANTISSA_BITS[dtype]) - field.offset)

    def _of_a_byte(self, pairs: Value, field: Field) -> Value | None:
        """bfloat16 has room for seven bits. The eighth lands in the exponent, and so makes 256 of 128."""
        low = self._in_mantissa(pairs, 0x7F, field.flip & 0x7F, torch.bfloat16)
        high = self._in_mantissa(pairs, 0x80, ~field.flip & 0x80, torch.bfloat16)
        centred = low - high  # the field's bits less 128
        return centred if field.offset == -128 else centred + float(field.offset + 128)

    def _in_mantissa(self, words: Value, mask: int, flip: int, dtype: torch.dtype) -> Value:
        code, copies = self._code, 1 if dtype == torch.float32 else 0x10001
        template = f"masked<{mask * copies:#x}u, {(_POWER_OF_TWO_BITS[dtype] | flip) * copies:#x}u>({{0}})"
        bits, lanes = code.native(template, [words], torch.uint32, words.lanes), words.lanes * 4 // dtype.itemsize
        return code.native(f"bit_cast<{type_of(dtype, lanes)}>({{0}})", [bits], dtype, lanes)


def _after(field: Field, primitive: Primitive, number: Number | None, dtype: torch.dtype) -> Field | None:
    """The field that an operation on integers leaves. `number` is its second operand, if that is a constant."""
    if primitive in (P.cast, P.bitcast):
        return field if field.fits(dtype) else field.low_bits(dtype.itemsize * 8, dtype.is_signed)
    if not isinstance(number, int):
        return None
    match primitive:
        case P.bit_and if number > 0 and number & (number + 1) == 0:
            return field.low_bits(number.bit_length())
        case P.bit_xor if 0 <= number < 1 << field.width and field.offset == field.power == 0:
            return replace(field, flip=field.flip ^ number)
        case P.shift_right:
            return field.shifted_right(number)
        case P.shift_left if kept := field.low_bits(dtype.itemsize * 8 - number, dtype.is_signed):
            return replace(kept, power=number)
        case P.add | P.sub:
            return field.plus(number if primitive is P.add else -number)
    return None

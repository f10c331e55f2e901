"""Builds the loop IR.

The builder numbers values, and puts each in the outermost block that has its operands. So a schedule asks for what
it needs where it needs it, and whatever does not depend on a loop is computed before the loop.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import Number, representable
from meshfuse.graph.combiners import Simple
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.interleave import interleaved_groups
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, Load, Space
from meshfuse.loops.ir import (
    Alias,
    Array,
    Compute,
    Get,
    If,
    Loop,
    Native,
    Pick,
    Place,
    Read,
    Set,
    Shuffle,
    Statement,
    Value,
    Write,
    index_add,
    index_mul,
)

if TYPE_CHECKING:
    from meshfuse.loops.points import Point

_ON_INTEGER_CONSTANTS: dict[Primitive, Callable[..., Any]] = {
    P.add: operator.add,
    P.sub: operator.sub,
    P.mul: operator.mul,
    P.bit_and: operator.and_,
    P.bit_or: operator.or_,
    P.eq: operator.eq,
    P.lt: operator.lt,
    P.le: operator.le,
    P.cast: operator.pos,
    P.bitcast: operator.pos,
    index_add: operator.add,
    index_mul: operator.mul,
}
_NEUTRAL_INTEGERS = {P.add: 0, P.sub: 0, P.mul: 1, P.div: 1, index_add: 0, index_mul: 1}


@dataclass
class _Block:
    is_conditional: bool = False
    is_rare: bool = False  # so nothing is moved out of it
    statements: list[Statement] = field(default_factory=list)
    known: dict[tuple[Any, ...], Value] = field(default_factory=dict)


class Code:
    """Builds the body of one function. A target's subclass says which primitives it spells in other terms."""

    def __init__(self, kernel: Kernel, index_dtype: torch.dtype, misaligned: frozenset[Buffer]) -> None:
        self.index_dtype, self.misaligned = index_dtype, misaligned
        self.arrays: list[Array] = []
        self.interleaved = {load: group for group in interleaved_groups(kernel.loads) for load in group}
        self._blocks = [_Block()]
        self._numbers = itertools.count()

    @property
    def body(self) -> tuple[Statement, ...]:
        return tuple(self._blocks[0].statements)

    @property
    def arguments(self) -> list[Value]:
        return [value for key, value in self._blocks[0].known.items() if key[0] == "argument"]

    def expand(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
        raise NotImplementedError

    def argument(self, name: str, dtype: torch.dtype) -> Value:
        """A size or a number that the launch passes in."""
        return self._blocks[0].known.setdefault(("argument", name), Value(self, name, dtype))

    def constant(self, number: Number, dtype: torch.dtype | None = None) -> Value:
        dtype = dtype or self.index_dtype
        number = representable(number, dtype)
        return self._blocks[0].known.setdefault(
            (repr(number), dtype), Value(self, repr(number), dtype, constant=number)
        )

    def apply(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        return (
            self._folded(primitive, operands, dtype)
            or self.expand(primitive, operands, dtype)
            or self.compute(primitive, operands, dtype)
        )

    def compute(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        lanes = max(operand.lanes for operand in operands)
        return self._define(Compute, (primitive, tuple(operands)), operands, dtype, lanes)

    def _folded(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
        constants = [operand.constant for operand in operands]
        if primitive is P.where and constants[0] is not None:
            return operands[1] if constants[0] else operands[2]
        if operands[0].dtype.is_floating_point:
            return None
        if (
            None not in constants
            and primitive in _ON_INTEGER_CONSTANTS
            and not (primitive is P.bitcast and dtype.is_floating_point)
        ):
            return (
                self.constant(_ON_INTEGER_CONSTANTS[primitive](*constants), dtype)
                if dtype.itemsize > 1 or not dtype.is_floating_point
                else None
            )
        if primitive in _NEUTRAL_INTEGERS and constants[1] == _NEUTRAL_INTEGERS[primitive]:
            return operands[0]
        return None

    def spread(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self._define(Pick, (value,), [value], value.dtype, lanes)

    def lanes_of(self, value: Value, first: int, count: int) -> Value:
        return value if value.lanes == count else self._define(Pick, (value, first), [value], value.dtype, count)

    def shuffle(self, sources: Sequence[Value], chosen: tuple[int, ...]) -> Value:
        return self._define(Shuffle, (tuple(sources), chosen), sources, sources[0].dtype, len(chosen))

    def lane_numbers(self, lanes: int) -> Value:
        return self._define(Pick, (None,), [], self.index_dtype, lanes)

    def native(self, template: str, operands: Sequence[Value], dtype: torch.dtype, lanes: int = 1) -> Value:
        """A pure function of its operands."""
        return self._define(Native, (template, tuple(operands)), operands, dtype, lanes)

    def fresh(self, dtype: torch.dtype, lanes: int = 1) -> Value:
        """A value for the result of a statement that is emitted here, and must stay here."""
        return self._fresh(dtype, lanes, len(self._blocks) - 1)

    def read(self, place: Place, lanes: int) -> Value:
        if place.buffer.space is Space.SHARED:  # the kernel also writes it, so the read stays where it is
            return self._read_here(place, lanes)
        return self._read(Read, place, place.buffer.dtype, lanes)

    def _read_here(self, place: Place, lanes: int) -> Value:
        result = self.fresh(place.buffer.dtype, lanes)
        self.emit(Read(result, place))
        return result

    def read_nearby(self, point: "Point", load: Load, place: Place, guard: Value | None) -> Value | None:
        """A target's better way, if it has one, to read lanes that lie close together but are no aligned vector."""
        return None

    def accumulate(self, place: Place, value: Value, combiner: Simple) -> None:
        """The schedule sees to it that no other thread or lane has the same place."""
        self.emit(Write(place, *combiner.merge((self._read_here(place, value.lanes),), (value,))))

    def _read(self, kind: Any, place: Place, dtype: torch.dtype, lanes: int) -> Value:
        # A condition around the read may be all that keeps it in bounds.
        guarded = max((depth for depth, block in enumerate(self._blocks) if block.is_conditional), default=0)
        operands = [place.offset] if place.mask is None else [place.offset, place.mask]
        return self._define(kind, (place,), operands, dtype, lanes, guarded)

    def shared_buffer(self, name: str, dtype: torch.dtype, length: Size) -> Buffer:
        """Memory on the chip, which loads and stores can name."""
        buffer = Buffer(name, dtype, Space.SHARED)
        self.emit(Alias(buffer, self.shared(dtype, 1, length)))
        return buffer

    def shared(self, dtype: torch.dtype, lanes: int, length: Size) -> Array:
        return self.array(dtype, lanes, length, shared_at=self.constant(0))

    def array(self, dtype: torch.dtype, lanes: int, length: Size = 1, shared_at: Value | None = None) -> Array:
        self.arrays.append(Array(f"array{len(self.arrays)}", dtype, lanes, length, shared_at))
        return self.arrays[-1]

    def get(self, array: Array, index: Value | None = None) -> Value:
        result = self.fresh(array.dtype, array.lanes)
        self.emit(Get(result, array, index or self.constant(0)))
        return result

    def set(self, array: Array, value: Value, index: Value | None = None) -> None:
        self.emit(Set(array, index or self.constant(0), self.spread(value, array.lanes)))

    def emit(self, statement: Statement) -> None:
        self._blocks[-1].statements.append(statement)

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, unrolled: bool = False
    ) -> Iterator[Value]:
        first, last, stride = (
            bound if isinstance(bound, Value) else self.constant(bound) for bound in (start, stop, step)
        )
        has_fixed_steps = first.constant is not None and stride.constant is not None
        if has_fixed_steps and (last - first).constant == stride.constant:  # a single step needs no loop
            yield first
            return
        counter = self._fresh(self.index_dtype, 1, len(self._blocks))
        self._blocks.append(_Block())
        yield counter
        body = self._blocks.pop().statements
        if body:
            self.emit(Loop(counter, first, last, stride, tuple(body), unrolled))

    @contextmanager
    def when(self, condition: Value | None, is_rare: bool = False) -> Iterator[None]:
        if condition is None or condition.constant:
            yield
            return
        self._blocks.append(_Block(is_conditional=True, is_rare=is_rare))
        yield
        body = self._blocks.pop().statements
        if condition.constant is None and body:
            self.emit(If(condition, tuple(body)))

    def _fresh(self, dtype: torch.dtype, lanes: int, depth: int) -> Value:
        return Value(self, f"v{next(self._numbers)}", dtype, lanes, depth)

    def _define(
        self,
        kind: Any,
        fields: tuple[Any, ...],
        operands: Sequence[Value],
        dtype: torch.dtype,
        lanes: int,
        depth: int = 0,
    ) -> Value:
        depth = max([depth, *(operand.depth for operand in operands)])
        if self._blocks[-1].is_rare:
            depth = len(self._blocks) - 1
        block, key = self._blocks[depth], (kind, fields, dtype, lanes)
        if key not in block.known:
            block.known[key] = self._fresh(dtype, lanes, depth)
            block.statements.append(kind(block.known[key], *fields))
        return block.known[key]

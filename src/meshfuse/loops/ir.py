"""The loop IR: statements on values that are single numbers or short vectors. Schedules build it; targets print it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.graph.arithmetic import Arithmetic, Number, result_dtype
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.scalars import Buffer

if TYPE_CHECKING:
    from meshfuse.loops.builder import Code

# Indices never overflow, and saying so lets a compiler fold them into addresses.
index_add = Primitive("index_add", None, "{0} + {1}", "add nsw {T} {0}, {1}")
index_mul = Primitive("index_mul", None, "{0} * {1}", "mul nsw {T} {0}, {1}")


@dataclass(frozen=True, eq=False, repr=False)
class Value(Arithmetic):
    code: Code
    name: str
    dtype: torch.dtype
    lanes: int = 1  # a value with one lane stands for itself in every lane of a wider operand
    depth: int = 0  # of the block that defines it
    constant: Number | None = None

    def apply(self, primitive: Primitive, *operands: Any, dtype: torch.dtype | None = None) -> Value:
        values = [
            operand if isinstance(operand, Value) else self.code.constant(operand, self.dtype) for operand in operands
        ]
        return self.code.apply(primitive, values, result_dtype(primitive, self.dtype, dtype))

    def filled(self, number: Number) -> Value:
        return self.code.spread(self.code.constant(number, self.dtype), self.lanes)


@dataclass(frozen=True)
class Array:
    """Vectors that belong to one thread, or to a block of CUDA threads if they have a place in its shared memory."""

    name: str
    dtype: torch.dtype
    lanes: int
    length: Size
    shared_at: Value | None = None  # in bytes

    @property
    def is_shared(self) -> bool:
        return self.shared_at is not None


@dataclass(frozen=True)
class Compute:
    result: Value
    primitive: Primitive
    operands: tuple[Value, ...]


@dataclass(frozen=True)
class Pick:
    """Lane i of the result is lane `first + i` of the source, or its only lane. With no source it is i."""

    result: Value
    source: Value | None
    first: int = 0


@dataclass(frozen=True)
class Shuffle:
    """Lane i of the result is lane `chosen[i]` of the sources, laid end to end."""

    result: Value
    sources: tuple[Value, ...]
    chosen: tuple[int, ...]


@dataclass(frozen=True)
class Native:
    """A pure expression in the target's own language, with {0}, {1}, ... for the operands."""

    result: Value
    template: str
    operands: tuple[Value, ...]


@dataclass(frozen=True)
class Place:
    """Elements of a buffer: consecutive ones if `offset` is a single number, or else one for each of its lanes."""

    buffer: Buffer
    offset: Value
    mask: Value | None
    is_aligned: bool  # to the size of the whole vector

    @property
    def is_one_vector(self) -> bool:
        """Whether one aligned access, or none, moves all of its lanes."""
        return self.is_aligned and (self.mask is None or self.mask.lanes == 1)


@dataclass(frozen=True)
class Read:
    result: Value
    place: Place


@dataclass(frozen=True)
class Write:
    place: Place
    value: Value


@dataclass(frozen=True)
class ReadOnce:
    """An aligned vector that no thread will read again, as 32-bit words. It is the first to leave the caches."""

    result: Value
    place: Place


@dataclass(frozen=True)
class Atomic:
    """Merges one integer into memory, whatever other threads do there. The order changes no result."""

    place: Place
    value: Value
    primitive: Primitive


@dataclass(frozen=True)
class Get:
    result: Value
    array: Array
    index: Value


@dataclass(frozen=True)
class Set:
    array: Array
    index: Value
    value: Value


@dataclass(frozen=True)
class Transpose:
    """Lane j of vector i changes places with lane i of vector j."""

    array: Array


@dataclass(frozen=True)
class Prefetch:
    """Starts to bring into the cache what lies some bytes past a place. It never faults."""

    place: Place
    bytes_ahead: int = 0


@dataclass(frozen=True)
class Alias:
    """From here on, a buffer of the shared space is the memory of an array."""

    buffer: Buffer
    array: Array


class Among(Enum):
    """The CUDA threads that meet at a barrier."""

    WARP = auto()
    BLOCK = auto()
    CLUSTER = auto()


@dataclass(frozen=True)
class Barrier:
    """All the threads wait for one another, and afterwards see what the others have put in shared memory."""

    among: Among


@dataclass(frozen=True)
class Exchange:
    """The value of the thread in this warp whose number is ours XOR `distance`. The whole warp takes part."""

    result: Value
    value: Value
    distance: Value


@dataclass(frozen=True)
class GetFromBlock:
    """An element of a shared array, as another block of the cluster has it."""

    result: Value
    array: Array
    index: Value
    block: Value


@dataclass(frozen=True)
class AnyInWarp:
    """Whether a condition holds in any thread of this warp. The whole warp takes part."""

    result: Value
    condition: Value


@dataclass(frozen=True)
class Element:
    """One lane of a value, or 0 where `inside` is false."""

    value: Value
    lane: int = 0
    inside: Value | None = None


@dataclass(frozen=True)
class MultiplyTiles:
    """sums + left @ right for a whole warp, with `left` of 16 x 16 and `right` of 16 x 8. Sums are float32.

    Thread 4 * line + quarter has four elements of each of: the left's row `line` (`top`), its row `line + 8`
    (`bottom`, or none for zeros), and the right's column `line`. They are at the same four places along the summed
    axis. Of the sums it has columns 2 * quarter and the next, first in the top row and then in the bottom row.
    """

    result: Value
    sums: Value
    top: tuple[Element, ...]
    bottom: tuple[Element, ...]
    right: tuple[Element, ...]
    columns: int = 8  # of the result that are wanted


@dataclass(frozen=True)
class AwaitSums:
    """Runs the main loop of a large product, after which this thread has its sums of the current tile."""


@dataclass(frozen=True)
class WaitForPrevious:
    """Waits for the launch ahead of this one to end. Before it, only settled buffers may be read, and none written."""

    releases_next: bool = False  # the launch after this one may start at once, up to its own wait


@dataclass(frozen=True)
class Fail:
    """The kernel fails if any lane of `condition` holds."""

    condition: Value
    message: str


@dataclass(frozen=True)
class Loop:
    counter: Value
    start: Value
    stop: Value
    step: Value
    body: tuple[Statement, ...]
    unrolled: bool


@dataclass(frozen=True)
class If:
    condition: Value
    body: tuple[Statement, ...]


OfAnyTarget = Compute | Pick | Shuffle | Native | Read | Write | Get | Set | Transpose | Prefetch | Fail | Loop | If
OfCuda = Atomic | ReadOnce | Barrier | Exchange | AnyInWarp | GetFromBlock | WaitForPrevious
Statement = OfAnyTarget | Alias | OfCuda | MultiplyTiles | AwaitSums


def every_statement(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Loop | If):
            yield from every_statement(statement.body)


def all_of(conditions: Sequence[Value | None]) -> Value | None:
    """None stands for true."""
    result = None
    for condition in conditions:
        if condition is not None and condition.constant is not True:
            result = condition if result is None else result & condition
    return result


def operands_of(statement: Statement) -> list[Value]:
    """The values that a statement uses itself, leaving out those of its body."""
    return [
        value
        for name, part in vars(statement).items()
        if name not in ("result", "counter")
        for value in _values_in(part)
    ]


def _values_in(part: Any) -> list[Value]:
    if isinstance(part, Value):
        return [part]
    if isinstance(part, Place | Element):
        part = tuple(vars(part).values())
    return [value for item in part for value in _values_in(item)] if isinstance(part, tuple) else []

"""The invariants of the loop IR."""

from collections.abc import Collection, Sequence

import torch

from meshfuse.kernel.scalars import Buffer, Space
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import (
    Alias,
    Atomic,
    Barrier,
    Compute,
    GetFromBlock,
    If,
    Loop,
    Place,
    Read,
    Set,
    Statement,
    Value,
    Write,
    operands_of,
)


def verify(code: Code, thread_numbers: Collection[Value] = ()) -> None:
    """`thread_numbers` are the values that tell the threads of a block apart."""
    _Verifier(thread_numbers).block(code.body, set(code.arguments), is_divergent=False)


class _Verifier:
    def __init__(self, thread_numbers: Collection[Value]) -> None:
        self.per_thread = set(thread_numbers)  # the values that are computed from those
        self.aliased: set[Buffer] = set()

    def block(self, statements: Sequence[Statement], visible: set[Value], is_divergent: bool) -> None:
        """A block is divergent if some threads may run it while others do not."""
        defined = []
        for statement in statements:
            operands = [operand for operand in operands_of(statement) if operand.constant is None]
            if not visible.issuperset(operands):
                _fail(statement, "uses a value before it is defined, or outside its block")
            if problem := self._problem(statement, is_divergent):
                _fail(statement, problem)
            is_per_thread = not self.per_thread.isdisjoint(operands)
            if result := getattr(statement, "result", None) or getattr(statement, "counter", None):
                visible.add(result)
                defined.append(result)
                self.per_thread.update([result] if is_per_thread else [])
            if isinstance(statement, Loop | If):
                self.block(statement.body, visible, is_divergent or is_per_thread)
            if isinstance(statement, Loop):
                visible.remove(statement.counter)
            if isinstance(statement, Alias):
                self.aliased.add(statement.buffer)
        visible.difference_update(defined)

    def _problem(self, statement: Statement, is_divergent: bool) -> str | None:
        match statement:
            case Compute(result, _, operands) if any(operand.lanes not in (1, result.lanes) for operand in operands):
                return "mixes vectors of different widths"
            case Read(value, place) | Write(place, value) | Atomic(place, value):
                return self._problem_of_access(value, place)
            case Set(array, _, value) if (value.dtype, value.lanes) != (array.dtype, array.lanes):
                return "puts a value in an array of another type"
            case Alias(_, array) | GetFromBlock(_, array) if not array.is_shared:
                return "needs an array in shared memory"
            case If(condition) if (condition.dtype, condition.lanes) != (torch.bool, 1):
                return "has a condition that is not a single bool"
            case Barrier() if is_divergent:
                return "may be reached by only some of the threads"
        return None

    def _problem_of_access(self, value: Value, place: Place) -> str | None:
        if value.dtype != place.buffer.dtype:
            return f"moves a {value.dtype} to or from {place.buffer}, which holds {place.buffer.dtype}"
        if any(part and part.lanes not in (1, value.lanes) for part in (place.offset, place.mask)):
            return "has an offset or a mask of another width than its value"
        if place.buffer.space is Space.SHARED and place.buffer not in self.aliased:
            return f"uses {place.buffer} before it has a place in shared memory"
        return None


def _fail(statement: Statement, problem: str) -> None:
    raise AssertionError(f"a {type(statement).__name__} of the loop IR {problem}")

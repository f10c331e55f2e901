"""A loop over chunks, which is what `stream` becomes."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.graph.factors import Operation, operations
from meshfuse.graph.ir import Compound, Cost, Graph, Node
from meshfuse.graph.symbolic import Size, Symbol, ceil_div, hint, smaller

if TYPE_CHECKING:
    from meshfuse.graph.interpret import Interpreter

#: Where chunks communicate, they are dealt in turn to this many workers, so that one can compute meanwhile.
WORKERS = 2


@dataclass(frozen=True)
class Chunks:
    """range(extent), cut into at most `most` parts whose lengths differ by no more than one."""

    extent: Size
    most: Size
    depth: int = 0  # how many loops are around this one
    workers: int = 1
    lag: int = 0  # in a stage of a pipeline: how many more chunks start before one finishes

    @property
    def count(self) -> Size:
        return smaller(self.most, self.extent)

    @property
    def symbols(self) -> tuple[Symbol, Symbol, Symbol]:
        """A chunk's number, start and length, which the sizes in a loop's body may use."""
        suffix, typical_length = str(self.depth or ""), hint(ceil_div(self.extent, self.most))
        return (
            Symbol(f"number{suffix}", 0, hint=0),
            Symbol(f"start{suffix}", 0, hint=0),
            Symbol(f"length{suffix}", 1, typical_length),
        )


def chunk_range(number: int, count: int, extent: int) -> tuple[int, int]:
    """A chunk's start and length."""
    start = extent * number // count
    return start, extent * (number + 1) // count - start


@dataclass(frozen=True)
class Sliced:
    """A result of which each chunk fills its own part."""


@dataclass(frozen=True)
class Carried:
    """A result with a row for each worker, into which that worker's chunks merge their values, one after another."""

    initial: int  # the operand that holds the rows before the first chunk. The result is that same memory.


@dataclass(frozen=True, eq=False)
class Loop(Compound):
    """Runs `body` once for each chunk.

    The body's inputs are views: first of each result, which it writes, and then of each operand that it reads.
    The initial values of carried results are the last operands. A body may have loops of its own.
    """

    body: Graph
    chunks: Chunks
    results: tuple[Sliced | Carried, ...]
    offsets: tuple[Size | None, ...]  # of those views; None for an operand that is taken as it is
    device: torch.device

    def cost(self, operation: Operation) -> Cost:
        costs = [each.op.cost(each) for each in operations(self.body) if isinstance(each.op, Compound)]
        multiplications = hint(self.chunks.count) * sum(cost.multiplications for cost in costs)
        return replace(super().cost(operation), multiplications=multiplications)

    def reference(self, operation: Operation, values: Sequence[Any], interpreter: Interpreter) -> Any:
        results = [
            values[kind.initial] if isinstance(kind, Carried) else interpreter.empty_result(result)
            for kind, result in zip(self.results, operation.results)
        ]
        count, extent = interpreter.size(self.chunks.count), interpreter.size(self.chunks.extent)
        for number in range(count):
            inner = interpreter.inside(
                self.body, zip(self.chunks.symbols, (number, *chunk_range(number, count, extent)))
            )
            views = zip([*results, *values], self.body.inputs, self.offsets)
            inner.run([whole if offset is None else inner.view(whole, node, offset) for whole, node, offset in views])
        return results

    def __str__(self) -> str:
        body = textwrap.indent(str(self.body), "    ")
        return f"loop in {self.chunks.most} chunks of {self.chunks.extent}:\n{body}\n  of "


def loop_of(node: Node) -> Loop | None:
    return node.op if isinstance(node.op, Loop) else None

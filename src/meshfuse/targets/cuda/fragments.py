"""One thread's part of the tiles that its warp multiplies.

A dot product does not care in which order it is summed. So the consecutive elements that a thread loads serve as its
places along the summed axis, and nothing is permuted or passes through shared memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import stride_along
from meshfuse.kernel.scalars import Load, Scalar
from meshfuse.loops.ir import Element, Value
from meshfuse.loops.points import Point
from meshfuse.loops.positions import dividing, is_inside, moved_to
from meshfuse.loops.row_passes import elementwise
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.machine import LINES, QUARTERS, RUN, VECTOR_BYTES


class Thread:
    """Where a thread is in its block, which is `width` threads wide."""

    def __init__(self, code: CudaCode, width: int) -> None:
        self.number = stepped(code.x, code.y, width)
        self.warp = self.number >> 5
        self.line, self.quarter = (self.number >> 2) & (LINES - 1), self.number & (QUARTERS - 1)


@dataclass(frozen=True)
class Vector:
    """A point that is never past the end, and whether it would not have been."""

    point: Point
    inside: Value | None

    def elements(self, scalar: Scalar) -> list[Element]:
        value = self.point.value(scalar)
        return [Element(value, lane % value.lanes, self.inside) for lane in range(self.point.lanes)]


def vectors_of_run(
    point: Point, axes: Sequence[Axis], run: Value, length: int, lanes: int, may_overrun: bool
) -> list[Vector]:
    """The vectors that cover run number `run` of `length` consecutive positions along some axes."""
    numbers = [stepped(point.code.constant(part), run, length // lanes) for part in range(length // lanes)]
    return [
        Vector(
            moved_to(point, axes, number, lanes, may_overrun),
            is_inside(point, axes, number, lanes) if may_overrun else None,
        )
        for number in numbers
    ]


def elements_of(vectors: Sequence[Vector], scalar: Scalar) -> list[Element]:
    return [element for vector in vectors for element in vector.elements(scalar)]


def in_runs(elements: Sequence[Element]) -> list[Sequence[Element]]:
    """As many at a time as one multiplication takes."""
    return [elements[first : first + RUN] for first in range(0, len(elements), RUN)]


def lanes_along(load: Load | None, axes: Sequence[Axis]) -> int:
    """The widest vector that a load fills along the last of some axes."""
    if load is None or stride_along(load, axes[-1]) != 1:
        return 1
    return dividing(VECTOR_BYTES // load.dtype.itemsize, axes[-1].extent)


def loads_in(scalars: Sequence[Scalar]) -> list[Load]:
    """Those that wait for no reduction."""
    return [scalar for scalar in elementwise(scalars) if isinstance(scalar, Load) and not scalar.stage]


def is_settled(code: CudaCode, scalars: Sequence[Scalar]) -> bool:
    """Whether they can be computed before the launch ahead has ended."""
    return all(load.buffer in code.settled or load.buffer.by_value for load in loads_in(scalars))


def zeros(code: CudaCode) -> Value:
    """The sums of a tile, before any multiplication."""
    return code.spread(code.constant(0, torch.float32), 4)

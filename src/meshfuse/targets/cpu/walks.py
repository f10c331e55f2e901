"""One thread's part of a kernel's positions, and the vectors that cover it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div, is_nonnegative
from meshfuse.kernel.ir import extent_of
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.targets.cpu.code import CpuCode


@contextmanager
def tasks(code: CpuCode, axes: Sequence[Axis]) -> Iterator[tuple[Point, dict[Axis, Value]]]:
    """A loop over this thread's part of the positions along `axes`."""
    with code.loop(*code.thread_range(extent_of(axes))) as number:
        yield task_at(Point(code), axes, number)


def task_at(outer: Point, axes: Sequence[Axis], number: Value) -> tuple[Point, dict[Axis, Value]]:
    task = Axis("task_" + "_".join(axis.name for axis in axes), extent_of(axes))
    positions = positions_at(task, axes)
    point = outer.at(positions, {task: number})
    return point, {axis: point.index(position) for axis, position in positions.items()}


class Run:
    """Vectors along some axes taken as one: all of them, or those of one chunk.

    The first `head` elements get a masked vector of their own, so that the others are aligned.
    """

    def __init__(
        self, outer: Point, axes: Sequence[Axis], chunk: tuple[Value, int] | None = None, head: Size = 0
    ) -> None:
        assert isinstance(outer.code, CpuCode)
        self.outer, self.axes, self.head, self.code = outer, axes, head, outer.code
        self.lanes, self.length = self.code.lanes, extent_of(axes) - head
        self.first, self.count = self.code.constant(0), outer.index(ceil_div(self.length, self.lanes))
        self.whole = outer.index(self.length // self.lanes)
        if chunk and not is_nonnegative(chunk[1] - self.length):
            number, size = chunk[0], chunk[1] // self.lanes
            self.first = number * size
            self.count, self.whole = ((end - self.first).map(P.minimum, size) for end in (self.count, self.whole))
            if head != 0:  # the row may now end before its last chunk starts
                self.whole = self.whole.map(P.maximum, 0)

    def point(self, slot: Value, is_masked: bool) -> Point:
        vector, number = Axis("vector", ceil_div(extent_of(self.axes), self.lanes)), self.first + slot
        mask = self._first_lanes(self.outer.index(self.length) - number * self.lanes) if is_masked else None
        positions = positions_at(self.head + vector * self.lanes + lane_axis(self.lanes), self.axes)
        return self.outer.at(positions, {vector: number}, self.lanes, mask)

    def _first_lanes(self, count: Value) -> Value:
        return self.code.lane_numbers(self.lanes) < count

    def batches(self, size: int) -> Iterator[list[tuple[Point, Value]]]:
        """Whole vectors `size` at a time, then one by one, then the masked ones. Each comes with a slot of its own."""
        code, done = self.code, self.code.constant(0)
        if not is_nonnegative(size * self.lanes - 1 - self.length):
            done = (
                self.whole / size * size
                if self.whole.constant is None
                else code.constant(self.whole.constant // size * size)
            )
            with code.loop(0, done, size) as slot:
                yield [(self.point(slot + number, False), slot + number) for number in range(size)]
        if size > 1 and self.length // self.lanes % size != 0:
            with code.loop(done, self.whole) as slot:
                yield [(self.point(slot, False), slot)]
        if self.length % self.lanes != 0:
            with code.when(self.whole < self.count):
                yield [(self.point(self.whole, True), self.whole)]
        if self.head != 0:
            head, positions = self.outer.index(self.head), positions_at(lane_axis(self.lanes), self.axes)
            with code.when(self.first.equals(0) & (head > 0)):
                yield [(self.outer.at(positions, {}, self.lanes, self._first_lanes(head)), self.count)]


def part_of(code: CpuCode, count: Size, piece: tuple[Value, Size] | None) -> tuple[Value, Value]:
    if piece is None:
        return code.constant(0), code.size(count)
    size = code.size(ceil_div(count, piece[1]))
    return piece[0] * size, ((piece[0] + 1) * size).map(P.minimum, code.size(count))

"""One thread's part of a row, and the passes that it makes over it."""

import functools
from collections.abc import Callable, Iterator, Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div, hint, larger
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import Load, Scalar
from meshfuse.loops.accumulate import Accumulator, publish, state_of
from meshfuse.loops.ir import Array, Value, all_of
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.row_passes import Pass, passes_of
from meshfuse.loops.scans import Scanner, lane_by_lane
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.schedules import Rows
from meshfuse.targets.cuda.threads import States, scan_across_team


class Walk:
    """The positions along the reduced axes that one thread visits: vectors `member`, `member + stride` and so on."""

    def __init__(
        self, kernel: Kernel, row: Point, lanes: int, member: Value, stride: Size, peels: bool = False
    ) -> None:
        self.kernel, self.row, self.lanes, self.member, self.stride = kernel, row, lanes, member, stride
        self.length, self.peels = extent_of(kernel.reduced), peels
        self.most = self.least = self.length // lanes
        self.head: Size = 0
        self.count = row.index(self.most)
        if peels:
            self.head = row.misaligned_head(kernel, lanes)
            self.least = larger(self.length - lanes + 1, 0) // lanes
            self.count = (row.index(self.length) - row.index(self.head)).map(P.maximum, 0) / lanes

    def point(self, item: Value | int, is_inside: bool) -> Point:
        vector, number = Axis("vector", self.most), stepped(self.member, item, self.row.index(self.stride))
        positions = positions_at(self.head + vector * self.lanes + lane_axis(self.lanes), self.kernel.reduced)
        return self.row.at(positions, {vector: number}, self.lanes, None if is_inside else number < self.count)

    def last_points(self, first: Size, count: int) -> list[Point]:
        """Items from `first` on, of which some may be past the end."""
        spare = [self.least - (first + number + 1) * self.stride for number in range(count)]
        return [
            self.point(self.row.index(first + n), isinstance(left, int) and left >= 0) for n, left in enumerate(spare)
        ]

    def edges(self) -> list[Point]:
        """The elements before the first aligned vector and after the last, one to a thread."""
        if not self.peels:
            return []
        element = Axis("element", self.length)
        number = self.member.where(
            self.member < self.row.index(self.head), stepped(self.member, self.count, self.lanes)
        )
        return [
            self.row.at({self.kernel.axes[-1]: element}, {element: number}, 1, number < self.row.index(self.length))
        ]

    def scanner(self, one: Pass, across_lanes: bool) -> Scanner:
        """Along a row a team shares a scan. Down columns, each thread walks its own."""
        code = self.row.code
        assert isinstance(code, CudaCode)
        scan = functools.partial(scan_across_team, code, hint(self.stride)) if across_lanes else lane_by_lane
        scanner = Scanner(code, one, scan, 1 if across_lanes else self.row.lanes)
        scanner.clear()
        return scanner

    def all_points(self, items: int) -> list[Point]:
        """The thread's whole part of a row that fits its registers."""
        return self.last_points(0, items) + self.edges()

    def batches(self, unroll: int) -> Iterator[tuple[list[Point], Value]]:
        """Groups of points, with the item that each starts at. The code for the first group goes inside a loop."""
        code, whole = self.row.code, self.least // (self.stride * unroll)
        if whole != 0:
            with code.loop(0, self.row.index(whole)) as batch:
                yield [self.point(batch * unroll + number, True) for number in range(unroll)], batch * unroll
        left = ceil_div(self.most, self.stride) - whole * unroll
        if left != 0:
            first = self.row.index(whole * unroll)
            # A scan has barriers in here, so its whole team goes in or stays out.
            member = code.constant(0) if self.kernel.prefixes else self.member
            with code.when(
                None if isinstance(left, int) else stepped(member, first, self.row.index(self.stride)) < self.count
            ):
                yield self.last_points(whole * unroll, left if isinstance(left, int) else unroll), first


class Kept:
    """Per-element values that wait in shared memory for later passes. A thread reads only what it wrote."""

    def __init__(self, code: CudaCode, scalars: Sequence[Scalar], schedule: Rows | None) -> None:
        self.code, self.team = code, schedule.team if schedule else 1
        self.arrays: dict[Scalar, Array] = {}
        if schedule:
            self.arrays = {s: code.shared(s.dtype, schedule.lanes, schedule.items * schedule.team) for s in scalars}
        self.filled: set[Scalar] = set()

    def around(self, one: Pass, scanner: Scanner, points: Sequence[Point], first: Value) -> None:
        """Visit `points`, with what earlier passes kept, and keep what later ones need."""
        code = self.code
        slots = [stepped(code.x, first + number, code.size(self.team)) for number in range(len(points))]
        last = [code.size(array.length - 1) for array in self.arrays.values()]
        for point, slot in zip(points, slots):
            for scalar in (scalar for scalar in self.arrays if scalar in self.filled and scalar in one.scalars):
                point.values[scalar] = code.get(
                    self.arrays[scalar], slot.map(P.minimum, last[0]) if point.guards else slot
                )
        scanner.visit(points)
        one.visit(points)
        for point, slot in zip(points, slots):
            fresh = [scalar for scalar in self.arrays if scalar not in self.filled and scalar in one.scalars]
            values = [point.value(scalar) for scalar in fresh]
            with code.when(all_of([guard.holds for guard in point.guards])):
                for scalar, value in zip(fresh, values):
                    code.set(self.arrays[scalar], value, slot)


def passes_in_loops(
    code: CudaCode, walk: Walk, unroll: int, kept: Kept, across_lanes: bool, combine: Callable[[States], States]
) -> None:
    kernel = walk.kernel
    for one in passes_of(kernel):
        totals = [Accumulator(code, reduction, 1 if across_lanes else walk.row.lanes) for reduction in one.reductions]
        for total in totals:
            total.clear()
        scanner = walk.scanner(one, across_lanes)
        for points, first in walk.batches(unroll):
            kept.around(one, scanner, points, first)
            for total in totals:
                total.add(state_of(total.reduction, points, across_lanes))
        if edges := walk.edges():
            one.visit(edges)
            for total in totals:
                total.add(state_of(total.reduction, edges, across_lanes))
        kept.filled.update(one.scalars)
        for reduction, state in (combine({total.reduction: total.get() for total in totals}) if totals else {}).items():
            publish(walk.row, reduction, state)


def passes_in_registers(
    walk: Walk, points: Sequence[Point], across_lanes: bool, combine: Callable[[States], States]
) -> None:
    for point in points:
        point.read_ahead([load for load in walk.kernel.dominant_accesses if isinstance(load, Load)])
    for one in passes_of(walk.kernel):
        walk.scanner(one, across_lanes).visit(points)
        one.visit(points)
        for reduction, state in combine({r: state_of(r, points, across_lanes) for r in one.reductions}).items():
            publish(walk.row, reduction, state)

"""The loops of a skinny product.

A task's running sums are on the stack, one vector for each row and place. The epilogue takes them from there.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, ceil_div, hint, is_multiple, recombine, substitute
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.kernel.products import Product, as_product, pairs_of
from meshfuse.kernel.scalars import TRUE, Load, Part, Reduction, Scalar
from meshfuse.loops.accumulate import Accumulator, merge_lanes, publish, state_of
from meshfuse.loops.ir import Array, Value, index_add
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.positions import moved_to
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.prefetching import prefetch
from meshfuse.targets.cpu.schedules import Skinny
from meshfuse.targets.cpu.walks import Run, task_at

_LINE_BYTES = 64

Sums = dict[tuple[Reduction, int, int], Array]  # by dot, row and place across the tile


def skinny(code: CpuCode, kernel: Kernel, schedule: Skinny) -> None:
    product = as_product(kernel)
    assert product is not None
    _Thread(code, product, schedule).run()


@dataclass(frozen=True)
class _Task:
    matrix: Point
    first_row: Value
    row_count: Value
    first_place: Value


class _Thread:
    def __init__(self, code: CpuCode, product: Product, schedule: Skinny) -> None:
        self.code, self.product, self.schedule = code, product, schedule
        self.columns = schedule.stretch * (code.lanes if product.runs_along_columns else 1)  # of a task
        self.slots = ceil_div(schedule.task_rows, schedule.rows) * schedule.rows * schedule.stretch
        self.totals = {dot: code.array(torch.float32, code.lanes, self.slots) for dot in product.dots}
        self.streamed = [load for load in product.weight_loads if load.axes >= product.stored_weights.axes]
        self.per_line = max(_LINE_BYTES // (code.lanes * product.stored_weights.dtype.itemsize), 1)  # vectors
        self.slot = Axis("staged_row", schedule.task_rows)
        self.staged: dict[Scalar, Load] = {}
        for number, x in enumerate(product.activations if schedule.is_staged else ()):
            pitch = staged_pitch(product)
            buffer = code.shared_buffer(f"activations{number}", torch.float32, schedule.task_rows * pitch)
            self.staged[x] = Load(buffer, self.slot * pitch + flat_position(product.depth), TRUE)

    def run(self) -> None:
        code, product, schedule = self.code, self.product, self.schedule
        row_groups = Axis("row_group", ceil_div(extent_of(product.rows), schedule.task_rows))
        stretches = Axis("stretch", ceil_div(extent_of(product.columns), self.columns))
        first, last = code.thread_range(extent_of((*product.batch, row_groups, stretches)))
        with code.loop(first, last) as number:
            matrix, numbers = task_at(Point(code), (*product.batch, row_groups, stretches), number)
            first_row = numbers[row_groups] * schedule.task_rows
            row_count = (code.size(extent_of(product.rows)) - first_row).map(P.minimum, schedule.task_rows)
            if is_multiple(extent_of(product.rows), schedule.task_rows):
                row_count = code.constant(schedule.task_rows)
            task = _Task(matrix, first_row, row_count, numbers[stretches] * schedule.stretch)
            if self.staged:
                with code.when(number.equals(first) | numbers[stretches].equals(0)):
                    self._stage(task)
            self._sum(task)
            self._finish(task)

    def _runs(self, point: Point, axes: Sequence[Axis]) -> Iterator[Run]:
        """Vectors stay inside the innermost axis if they fill it, so that what is fixed along it is loaded once."""
        outer = axes[:-1] if is_multiple(axes[-1].extent, self.code.lanes) else ()
        with self.code.loop(0, self.code.size(extent_of(outer))) as number:
            yield Run(moved_to(point, outer, number, 1, False), axes[len(outer) :])

    def _stage(self, task: _Task) -> None:
        code, product = self.code, self.product
        stores = [
            Store(at.buffer, at.offset, x.to(torch.float32), frozenset(product.depth)) for x, at in self.staged.items()
        ]
        with code.loop(0, task.row_count) as slot:
            row = self._at_row(Point(code, task.matrix.positions, task.matrix.counters), task, slot)
            for kernel in product.prologue:
                for reduction in kernel.row_reductions:
                    self._reduce(row, reduction, kernel.axes)
            for run in self._runs(row, product.depth):
                for ((point, _),) in run.batches(1):
                    point.store(stores)

    def _reduce(self, row: Point, reduction: Reduction, axes: Sequence[Axis]) -> None:
        total = Accumulator(self.code, reduction, self.code.lanes, wide=True)
        total.clear()
        for run in self._runs(row, axes):
            for batch in run.batches(4):
                total.add(state_of(reduction, [point for point, _ in batch], across_lanes=False))
        publish(row, reduction, merge_lanes(reduction.combiner, total.get()))

    def _at_row(self, point: Point, task: _Task, slot: Value) -> Point:
        return moved_to(point.at({}, {self.slot: slot}), self.product.rows, task.first_row + slot, 1, False)

    def _at_place(self, point: Point, place: Value) -> Point:
        if self.product.runs_along_columns:
            return self._columns_at(point, place)
        may_overrun = not is_multiple(extent_of(self.product.columns), self.columns)
        return moved_to(point, self.product.columns, place, 1, may_overrun)

    def _sum(self, task: _Task) -> None:
        code, schedule = self.code, self.schedule
        with code.loop(0, self.slots) as slot:
            for array in self.totals.values():
                code.set(array, code.constant(0, torch.float32), slot)
        slabs = ceil_div(extent_of(self.product.depth), schedule.slab) if schedule.slab else 1
        with (
            code.loop(0, code.size(slabs)) as slab,
            code.loop(0, schedule.stretch, schedule.breadth) as place,
            code.loop(0, task.row_count if schedule.task_rows > schedule.rows else schedule.rows, schedule.rows) as row,
        ):
            keys = itertools.product(self.product.dots, range(schedule.rows), range(schedule.breadth))
            sums = {key: code.array(torch.float32, code.lanes) for key in keys}
            for array in sums.values():
                code.set(array, code.constant(0, torch.float32))
            for along, position in self._steps(task, slab):
                if position is not None:
                    self._prefetch(task, slab, position, place, row)
                self._multiply(sums, task, along, place, row)
            for (dot, down, across), array in sums.items():
                slot = (row + down) * schedule.stretch + place + across
                code.set(self.totals[dot], code.get(self.totals[dot], slot) + code.get(array), slot)

    def _steps(self, task: _Task, slab: Value) -> Iterator[tuple[Point, Value | None]]:
        """Each point along a slab. One that starts a line of the cache comes with its position along the depth."""
        code, depth, size = self.code, self.product.depth, self.schedule.slab
        if self.product.runs_along_columns:
            assert size is not None
            with code.loop(slab * size, (slab * size + size).map(P.minimum, code.size(extent_of(depth)))) as position:
                yield moved_to(task.matrix, depth, position, 1, False), position
            return
        for run in [Run(task.matrix, depth, (slab, size))] if size else self._runs(task.matrix, depth):
            for (point, _), *others in run.batches(self.per_line if self.schedule.rows == 1 else 1):
                start = substitute(flat_position(depth), point.positions)
                yield point, point.index(substitute(recombine(start), {lane_axis(code.lanes): 0}))
                yield from ((other, None) for other, _ in others)

    def _prefetch(self, task: _Task, slab: Value, position: Value, place: Value, row: Value) -> None:
        """Brings in the weights that follow these. Each tile of rows does a part of that."""
        code, product, schedule = self.code, self.product, self.schedule
        places_ahead = code.constant(schedule.breadth)
        if schedule.slab:
            is_last = (slab + 1) * schedule.slab >= code.size(extent_of(product.depth))
            position = position.map(index_add, (slab * -schedule.slab).where(is_last, schedule.slab))
            places_ahead = code.constant(schedule.stretch).where(is_last, 0)
        count = ceil_div(schedule.breadth, ceil_div(schedule.task_rows, schedule.rows))
        first = task.first_place + place + places_ahead + row / schedule.rows * count
        lanes = code.lanes if product.runs_along_columns else 1
        for across in range(0, count, self.per_line if product.runs_along_columns else 1):
            point = moved_to(task.matrix, product.depth, position, 1, False)
            prefetch(self.streamed, moved_to(point, product.columns, (first + across) * lanes, 1, False), 0)

    def _multiply(self, sums: Sums, task: _Task, along: Point, place: Value, row: Value) -> None:
        code, schedule, inside = self.code, self.schedule, along.inside(frozenset(self.product.depth))
        slots = [row + down for down in range(schedule.rows)]
        if task.row_count.constant is None or schedule.task_rows % schedule.rows:
            slots = [slot.map(P.minimum, task.row_count - 1) for slot in slots]
        rows = [self._at_row(along, task, slot) for slot in slots]
        terms = [(dot, *pair) for dot in self.product.dots for pair in pairs_of(dot)]
        for across in range(schedule.breadth):
            column = self._at_place(along, task.first_place + place + across)
            for dot, x, weight in terms:
                wide = column.value(weight).to(torch.float32)
                for down, point in enumerate(rows):
                    before = code.get(sums[dot, down, across])
                    after = point.value(self.staged.get(x, x)).to(torch.float32).map(P.fma, wide, before)
                    code.set(sums[dot, down, across], after if inside is None else after.where(inside, before))

    def _columns_at(self, point: Point, vector: Value) -> Point:
        """A vector of columns, masked if it may be past their end."""
        code, axes = self.code, self.product.columns
        counter, count = Axis("columns", ceil_div(extent_of(axes), code.lanes)), code.size(extent_of(axes))
        mask = None
        if not is_multiple(extent_of(axes), self.columns):
            vector = vector.map(P.minimum, code.size(counter.extent - 1))
            mask = code.lane_numbers(code.lanes) < count - vector * code.lanes
        return point.at(
            positions_at(counter * code.lanes + lane_axis(code.lanes), axes), {counter: vector}, code.lanes, mask
        )

    def _finish(self, task: _Task) -> None:
        code, product, vectors = self.code, self.product, self.columns // self.code.lanes
        first = task.first_place if product.runs_along_columns else task.first_place / code.lanes
        left = (code.size(ceil_div(extent_of(product.columns), code.lanes)) - first).map(P.minimum, vectors)
        with code.loop(0, task.row_count) as row, code.loop(0, left) as vector:
            point = self._columns_at(self._at_row(task.matrix, task, row), first + vector)
            for dot, totals in self.totals.items():
                start = row * self.schedule.stretch
                is_whole = product.runs_along_columns
                point.values[Part(dot, 0)] = (
                    code.get(totals, start + vector) if is_whole else self._added(totals, start)
                )
            point.store(product.kernel.stores)

    def _added(self, totals: Array, start: Value) -> Value:
        """One vector whose lanes are the sums of as many vectors."""
        code, lanes = self.code, self.code.lanes
        vectors = [code.get(totals, start + place) for place in range(lanes)]
        evens, odds = (tuple(range(first, 2 * lanes, 2)) for first in (0, 1))
        while len(vectors) > 1:
            vectors = [
                code.shuffle(pair, evens) + code.shuffle(pair, odds) for pair in zip(vectors[::2], vectors[1::2])
            ]
        return vectors[0]


def staged_pitch(product: Product) -> int:
    """Elements from one staged row to the next. An odd number of lines puts rows in different sets of the cache."""
    per_line = _LINE_BYTES // 4
    return (ceil_div(hint(extent_of(product.depth)), per_line) | 1) * per_line

"""The loops of a skinny product.

A task is one stretch of columns. Its sums go to the stack, from where the epilogue takes them a vector at a time.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import SUM
from meshfuse.graph.symbolic import Axis, ceil_div, hint, is_multiple
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.kernel.products import Product, as_product, pairs_of
from meshfuse.kernel.scalars import TRUE, Load, Part, Reduction, Scalar
from meshfuse.loops.accumulate import Accumulator, merge_lanes, publish, state_of
from meshfuse.loops.ir import Array, Place, Value, Write
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.positions import moved_to
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.schedules import Skinny
from meshfuse.targets.cpu.walks import Run, prefetch, task_at

_LINE_BYTES = 64
_NARROW_SUMS = 256  # terms that one lane adds up before it starts again, so that a deep sum does not drift
_ROWS_AHEAD = 8  # of weights that run along the columns; the processor does not follow so long a stride

Sums = dict[tuple[Reduction, int, int], Array]  # by dot, row and place across the tile


def skinny(code: CpuCode, kernel: Kernel, schedule: Skinny) -> None:
    product = as_product(kernel)
    assert product is not None
    _Thread(code, product, schedule).run()


class _Thread:
    def __init__(self, code: CpuCode, product: Product, schedule: Skinny) -> None:
        self.code, self.product, self.schedule = code, product, schedule
        self.stretch = code.lanes * (schedule.breadth if product.runs_along_columns else 1)  # columns of a task
        self.row_tiles = ceil_div(extent_of(product.rows), schedule.rows)
        self.totals = {
            dot: code.shared_buffer(f"sums{number}", torch.float32, schedule.rows * self.stretch)
            for number, dot in enumerate(product.dots)
        }
        self.slot = Axis("staged_row", schedule.staged_rows or 1)
        self.staged: dict[Scalar, Load] = {}
        if schedule.staged_rows:
            pitch = staged_pitch(product)
            for number, x in enumerate(product.activations):
                buffer = code.shared_buffer(f"activations{number}", torch.float32, schedule.staged_rows * pitch)
                self.staged[x] = Load(buffer, self.slot * pitch + flat_position(product.depth), TRUE)

    def run(self) -> None:
        code, product = self.code, self.product
        stretches = Axis("stretch", ceil_div(extent_of(product.columns), self.stretch))
        first, last = code.thread_range(extent_of((*product.batch, stretches)))
        with code.loop(first, last) as number:
            matrix, numbers = task_at(Point(code), (*product.batch, stretches), number)
            if self.staged:
                with code.when(number.equals(first) | numbers[stretches].equals(0)):
                    self._stage(matrix)
            with code.loop(0, code.size(self.row_tiles)) as row_tile:
                rows = [self._row_number(row_tile, row) for row in range(self.schedule.rows)]
                if product.runs_along_columns:
                    self._sum_along_columns(matrix, rows, numbers[stretches])
                else:
                    self._sum_along_depth(matrix, rows, numbers[stretches], row_tile)
                self._finish(matrix, row_tile, numbers[stretches])

    def _row_number(self, row_tile: Value, row: int) -> Value:
        number, count = row_tile * self.schedule.rows + row, extent_of(self.product.rows)
        return number if is_multiple(count, self.schedule.rows) else number.map(P.minimum, self.code.size(count - 1))

    def _runs(self, point: Point, axes: Sequence[Axis]) -> Iterator[Run]:
        """Vectors stay inside the innermost axis if they fill it, so that what is fixed along it is loaded once."""
        outer = axes[:-1] if is_multiple(axes[-1].extent, self.code.lanes) else ()
        with self.code.loop(0, self.code.size(extent_of(outer))) as number:
            yield Run(moved_to(point, outer, number, 1, False), axes[len(outer) :])

    def _stage(self, matrix: Point) -> None:
        code, product = self.code, self.product
        stores = [
            Store(at.buffer, at.offset, x.to(torch.float32), frozenset(product.depth)) for x, at in self.staged.items()
        ]
        with code.loop(0, code.size(extent_of(product.rows))) as slot:
            row = moved_to(
                Point(code, matrix.positions, {**matrix.counters, self.slot: slot}), product.rows, slot, 1, False
            )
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

    def _cleared_sums(self) -> Sums:
        code, schedule = self.code, self.schedule
        keys = itertools.product(self.product.dots, range(schedule.rows), range(schedule.breadth))
        sums = {key: code.array(torch.float32, code.lanes) for key in keys}
        for array in sums.values():
            code.set(array, code.constant(0, torch.float32))
        return sums

    def _multiply(self, sums: Sums, along: Point, rows: Sequence[Value], columns: Sequence[Point]) -> None:
        """`along` is at one place along the depth, and `columns` are at that place across the tile."""
        code, inside = self.code, along.inside(frozenset(self.product.depth))
        points = [moved_to(along.at({}, {self.slot: row}), self.product.rows, row, 1, False) for row in rows]
        for (place, column), dot in itertools.product(enumerate(columns), self.product.dots):
            for x, weight in pairs_of(dot):
                wide = column.value(weight).to(torch.float32)
                for row, point in enumerate(points):
                    before = code.get(sums[dot, row, place])
                    after = point.value(self.staged.get(x, x)).to(torch.float32).map(P.fma, wide, before)
                    code.set(sums[dot, row, place], after if inside is None else after.where(inside, before))

    def _sum_along_depth(self, matrix: Point, rows: Sequence[Value], stretch: Value, row_tile: Value) -> None:
        code, product, breadth = self.code, self.product, self.schedule.breadth
        may_overrun = not is_multiple(extent_of(product.columns), self.stretch)
        streamed = [load for load in product.weight_loads if load.axes >= product.stored_weights.axes]
        per_line = max(_LINE_BYTES // (code.lanes * product.stored_weights.dtype.itemsize), 1)
        # While later tiles of rows read this stretch from the cache, each brings in a part of the next.
        fetched = breadth if self.row_tiles == 1 else ceil_div(breadth, max(hint(self.row_tiles), 1))
        with code.loop(0, self.stretch, breadth) as offset:
            first, sums = stretch * self.stretch + offset, self._cleared_sums()
            ahead = first + breadth if self.row_tiles == 1 else first + self.stretch + row_tile * fetched
            for run in self._runs(matrix, product.depth):
                for batch in run.batches(per_line if len(sums) * per_line <= 32 else 1):
                    for place in range(fetched):
                        prefetch(streamed, moved_to(batch[0][0], product.columns, ahead + place, 1, False), 0)
                    for along, _ in batch:
                        columns = [moved_to(along, product.columns, first + n, 1, may_overrun) for n in range(breadth)]
                        self._multiply(sums, along, rows, columns)
            for (dot, row, place), array in sums.items():
                (total,) = merge_lanes(SUM, (code.get(array),))
                code.emit(Write(self._total_at(dot, offset + (row * self.stretch + place)), total))

    def _sum_along_columns(self, matrix: Point, rows: Sequence[Value], stretch: Value) -> None:
        code, product, depth = self.code, self.product, self.code.size(extent_of(self.product.depth))
        streamed = [load for load in product.weight_loads if load.axes >= product.stored_weights.axes]
        per_line = max(_LINE_BYTES // (code.lanes * product.stored_weights.dtype.itemsize), 1)
        vectors = [stretch * self.schedule.breadth + place for place in range(self.schedule.breadth)]
        with code.loop(0, depth, _NARROW_SUMS) as start:
            sums = self._cleared_sums()
            with code.loop(start, (start + _NARROW_SUMS).map(P.minimum, depth)) as at:
                along, ahead = (moved_to(matrix, product.depth, x, 1, False) for x in (at, at + _ROWS_AHEAD))
                for vector in vectors[::per_line]:
                    prefetch(streamed, self._columns_at(ahead, vector), 0)
                self._multiply(sums, along, rows, [self._columns_at(along, vector) for vector in vectors])
            for (dot, row, place), array in sums.items():
                place_of_total = self._total_at(dot, code.constant(row * self.stretch + place * code.lanes))
                before = code.read(place_of_total, code.lanes).where(start > 0, 0)
                code.emit(Write(place_of_total, before + code.get(array)))

    def _columns_at(self, point: Point, vector: Value) -> Point:
        """A vector of columns, masked if it may be past their end."""
        code, axes = self.code, self.product.columns
        counter, count = Axis("columns", ceil_div(extent_of(axes), code.lanes)), code.size(extent_of(axes))
        mask = None
        if not is_multiple(extent_of(axes), self.stretch):
            vector = vector.map(P.minimum, code.size(counter.extent - 1))
            mask = code.lane_numbers(code.lanes) < count - vector * code.lanes
        return point.at(
            positions_at(counter * code.lanes + lane_axis(code.lanes), axes), {counter: vector}, code.lanes, mask
        )

    def _total_at(self, dot: Reduction, offset: Value) -> Place:
        return Place(self.totals[dot], offset, None, is_aligned=False)

    def _finish(self, matrix: Point, row_tile: Value, stretch: Value) -> None:
        code, product, vectors = self.code, self.product, self.stretch // self.code.lanes
        first_row, first_vector = row_tile * self.schedule.rows, stretch * vectors
        rows = (code.size(extent_of(product.rows)) - first_row).map(P.minimum, self.schedule.rows)
        left = (code.size(ceil_div(extent_of(product.columns), code.lanes)) - first_vector).map(P.minimum, vectors)
        with code.loop(0, rows) as row, code.loop(0, left) as vector:
            point = moved_to(matrix, product.rows, first_row + row, 1, False)
            point = self._columns_at(point, first_vector + vector)
            for dot in product.dots:
                total = code.read(self._total_at(dot, row * self.stretch + vector * code.lanes), code.lanes)
                point.values[Part(dot, 0)] = total
            point.store(product.kernel.stores)


def staged_pitch(product: Product) -> int:
    """Elements from one staged row to the next. An odd number of lines puts rows in different sets of the cache."""
    per_line = _LINE_BYTES // 4
    return (ceil_div(hint(extent_of(product.depth)), per_line) | 1) * per_line

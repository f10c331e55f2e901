"""The loops of each CPU schedule. Each thread takes its share of the outermost one."""

import functools
from collections.abc import Iterator, Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div, is_nonnegative
from meshfuse.kernel.ir import Access, Kernel, extent_of
from meshfuse.kernel.scalars import TRUE, Load, Scalar, looked_up_in
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import Accumulator, merge_lanes, publish, state_of
from meshfuse.loops.ir import Array, Value
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.row_passes import Pass, passes_of
from meshfuse.loops.tiles import emit_tile
from meshfuse.targets.cpu.printer import prefetch_template
from meshfuse.targets.cpu.schedules import CACHED_ROW, CHUNK, COLUMN_TILE, Columns, Map, Rows, Tiles, worth_keeping
from meshfuse.targets.cpu.vectors import CpuCode

_BATCH = 4  # vectors that are merged pairwise before they join a running state
_TILE_BLOCK = (16, 8)  # tiles across and along a block that stays in the cache
_NARROW_SUMS = 4096  # elements that float32 adds up without drifting, lanes and batches helping
_RUN_PREFETCH = 2048  # bytes; much arithmetic between loads keeps the processor from looking that far itself
_TILE_PREFETCH = 64  # bytes; the processor does not follow so many short lines


def generate(code: CpuCode, kernel: Kernel, schedule: Map | Tiles | Rows | Columns) -> None:
    if not isinstance(schedule, Columns) and schedule.non_temporal:
        code.non_temporal = {store.buffer for store in kernel.element_stores} - {load.buffer for load in kernel.loads}
    match schedule:
        case Map():
            _map(code, kernel, schedule)
        case Tiles():
            _tiles(code, kernel, schedule)
        case Rows(carriers=None):
            _rows(code, kernel, schedule)
        case Rows():
            _rows_and_columns(code, kernel, schedule)
        case Columns():
            _columns(code, kernel, schedule)


def _tasks(code: CpuCode, axes: Sequence[Axis]) -> Iterator[tuple[Point, dict[Axis, Value]]]:
    """This thread's share of the positions along `axes`. Being a generator, it wraps its caller's body in a loop."""
    with code.loop(*code.thread_range(extent_of(axes))) as number:
        yield _task(Point(code), axes, number)


def _task(outer: Point, axes: Sequence[Axis], number: Value) -> tuple[Point, dict[Axis, Value]]:
    task = Axis("task_" + "_".join(axis.name for axis in axes), extent_of(axes))
    positions = positions_at(task, axes)
    point = outer.at(positions, {task: number})
    return point, {axis: point.index(position) for axis, position in positions.items()}


class _Run:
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


def _prefetch(accesses: Sequence[Access], point: Point, bytes_ahead: int) -> None:
    for load in accesses:
        if isinstance(load, Load) and load.mask is TRUE and not looked_up_in(load.offset):
            place, _ = point.place(load)
            if place.offset.lanes == 1:
                point.code.effect(prefetch_template(load.buffer, point.code.index_dtype, bytes_ahead), place.offset)


def _map(code: CpuCode, kernel: Kernel, schedule: Map) -> None:
    split = len(kernel.axes) - schedule.vector_axes
    outer, inner = kernel.axes[:split], kernel.axes[split:]
    chunks = Axis("chunk", ceil_div(extent_of(inner), CHUNK))
    for task, numbers in _tasks(code, (*outer, chunks)):
        if not inner:
            task.store(kernel.stores)
            continue
        head = task.misaligned_head(kernel, code.lanes) if schedule.peels else 0
        for ((point, _),) in _Run(task, inner, (numbers[chunks], CHUNK), head).batches(1):
            _prefetch(kernel.dominant_accesses, point, _RUN_PREFETCH)
            point.store(kernel.stores)


def _tiles(code: CpuCode, kernel: Kernel, schedule: Tiles) -> None:
    others = [axis for axis in kernel.axes[:-1] if axis not in schedule.across]
    counts = [ceil_div(extent_of(axes), code.lanes) for axes in (schedule.across, kernel.axes[-1:])]
    blocks = list(map(Axis, ("block_across", "block_along"), map(ceil_div, counts, _TILE_BLOCK)))
    prefetch = functools.partial(_prefetch, bytes_ahead=_TILE_PREFETCH)
    for task, numbers in _tasks(code, (*others, *blocks)):
        firsts = [numbers[block] * side for block, side in zip(blocks, _TILE_BLOCK)]
        ends = [
            (first + side).map(P.minimum, code.size(count)) for first, side, count in zip(firsts, _TILE_BLOCK, counts)
        ]
        with code.loop(firsts[0], ends[0]) as across, code.loop(firsts[1], ends[1]) as along:
            emit_tile(kernel, task, schedule.across, code.lanes, (across, along), unrolled=False, prefetch=prefetch)


def _runs_of_row(
    code: CpuCode, kernel: Kernel, row: Point, piece: tuple[Value, Size] | None, peels: bool
) -> Iterator[_Run]:
    *outer, inner = kernel.reduced
    chunks = Axis("chunk", ceil_div(inner.extent, CHUNK) if piece else 1)
    first, last = _part_of(code, extent_of((*outer, chunks)), piece)
    with code.loop(first, last) as number:
        point, numbers = _task(row, (*outer, chunks), number)
        head = point.misaligned_head(kernel, code.lanes) if peels else 0
        yield _Run(point, [inner], (numbers[chunks], CHUNK) if piece else None, head)


def _part_of(code: CpuCode, count: Size, piece: tuple[Value, Size] | None) -> tuple[Value, Value]:
    if piece is None:
        return code.constant(0), code.size(count)
    size = code.size(ceil_div(count, piece[1]))
    return piece[0] * size, ((piece[0] + 1) * size).map(P.minimum, code.size(count))


def _is_long(extent: Size, limit: int) -> bool:
    return not is_nonnegative(limit - extent)


def _slots(code: CpuCode, length: Size, most: int) -> int:
    return -(-(min(length, most) if isinstance(length, int) else most) // code.lanes)


def _batch_for(one: Pass) -> int:
    """States of several parts are costly to merge, so they merge less often."""
    return max((_BATCH if len(reduction.dtypes) == 1 else 2 * _BATCH for reduction in one.reductions), default=1)


def _one_row(
    code: CpuCode,
    kernel: Kernel,
    schedule: Rows,
    row: Point,
    piece: tuple[Value, Size] | None,
    columns: Sequence[Accumulator] = (),
) -> None:
    length, passes = extent_of(kernel.reduced), passes_of(kernel)
    costly = worth_keeping(kernel) if schedule.room else []
    slots = _slots(code, length, schedule.room) + schedule.peels
    kept: dict[Scalar, Array] = {scalar: code.array(scalar.dtype, code.lanes, slots) for scalar in costly}
    computed: set[Scalar] = set()
    for number, one in enumerate(passes):
        totals = [
            Accumulator(code, reduction, code.lanes, wide=_is_long(length, _NARROW_SUMS))
            for reduction in one.reductions
        ]
        for total in totals:
            total.clear()
        for run in _runs_of_row(code, kernel, row, piece, schedule.peels):
            for batch in run.batches(_batch_for(one)):
                for point, slot in batch:
                    needed = [scalar for scalar in kept if scalar in one.scalars]
                    point.values.update({s: code.get(kept[s], slot) for s in needed if s in computed})
                    for scalar in (scalar for scalar in needed if scalar not in computed):
                        code.set(kept[scalar], point.value(scalar), slot)
                    if number == 0:
                        _prefetch(kernel.dominant_accesses, point, _RUN_PREFETCH)
                    elif number == 1 and kernel.parallel:
                        _prefetch_next_row(kernel, point)
                    one.visit([point])
                    for total in columns if one.columns else ():
                        total.add(state_of(total.reduction, [point], across_lanes=False), slot)
                for total in totals:
                    total.add(state_of(total.reduction, [point for point, _ in batch], across_lanes=False))
        computed.update(one.scalars)
        for total in totals:
            publish(row, total.reduction, merge_lanes(total.reduction.combiner, total.get()))
    row.store(kernel.row_stores)


def _prefetch_next_row(kernel: Kernel, point: Point) -> None:
    """Later passes read the cache, so memory would sit idle."""
    last = kernel.parallel[-1]
    _prefetch(kernel.dominant_accesses, point.at({last: point.positions[last] + 1}, {}), bytes_ahead=0)


def _rows(code: CpuCode, kernel: Kernel, schedule: Rows) -> None:
    pieces = piece_axis(schedule.pieces or 1)
    for row, numbers in _tasks(code, (*kernel.parallel, pieces)):
        _one_row(code, kernel, schedule, row, (numbers[pieces], pieces.extent) if schedule.pieces else None)


def _rows_and_columns(code: CpuCode, kernel: Kernel, schedule: Rows) -> None:
    carriers, slots = piece_axis(schedule.carriers or 1), _slots(code, extent_of(kernel.reduced), CACHED_ROW)
    columns = [Accumulator(code, reduction, code.lanes, slots) for reduction in kernel.column_reductions]
    for carrier, numbers in _tasks(code, (carriers,)):
        run = _Run(carrier, kernel.reduced)
        with code.loop(0, run.count) as slot:
            for total in columns:
                total.clear(slot)
        with code.loop(*_part_of(code, extent_of(kernel.parallel), (numbers[carriers], carriers.extent))) as number:
            _one_row(code, kernel, schedule, _task(carrier, kernel.parallel, number)[0], None, columns)
        for ((point, slot),) in run.batches(1):
            for total in columns:
                publish(point, total.reduction, total.get(slot))
            point.store(kernel.column_stores)


def _columns(code: CpuCode, kernel: Kernel, schedule: Columns) -> None:
    *outer, inner = kernel.parallel
    pieces, tiles = piece_axis(schedule.pieces or 1), Axis("tile", ceil_div(inner.extent, COLUMN_TILE))
    length, slots = extent_of(kernel.reduced), _slots(code, inner.extent, COLUMN_TILE)
    batch = 2 * _BATCH if _is_long(length, 2 * _BATCH - 1) else 1
    totals = {r: Accumulator(code, r, code.lanes, slots, wide=_is_long(length, 256)) for r in kernel.reductions}
    for task, numbers in _tasks(code, (*outer, tiles, pieces)):
        run = _Run(task, [inner], (numbers[tiles], COLUMN_TILE))
        first, last = _part_of(code, length, (numbers[pieces], pieces.extent) if schedule.pieces else None)
        middle = first + (last - first).map(P.maximum, 0) / batch * batch
        done: list[Accumulator] = []
        for one in passes_of(kernel):
            running = [totals[reduction] for reduction in one.reductions]
            with code.loop(0, run.count) as slot:
                for total in running:
                    total.clear(slot)
            for start, stop, size in (
                [(first, middle, batch), (middle, last, 1)] if running and batch > 1 else [(first, last, 1)]
            ):
                with code.loop(start, stop, size) as number:
                    for ((column, slot),) in run.batches(1):
                        _publish_all(column, done, slot)
                        points = [_task(column, kernel.reduced, number + ahead)[0] for ahead in range(size)]
                        one.visit(points)
                        for total in running:
                            total.add(state_of(total.reduction, points, across_lanes=False), slot)
            done += running
        for ((column, slot),) in run.batches(1) if kernel.row_stores else ():
            _publish_all(column, done, slot)
            column.store(kernel.row_stores)


def _publish_all(point: Point, totals: Sequence[Accumulator], slot: Value) -> None:
    for total in totals:
        publish(point, total.reduction, total.get(slot))

"""The loops of the CPU schedules that reduce."""

from collections.abc import Iterator, Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div, is_nonnegative
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import Apply, Scalar, walk
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import Accumulator, merge_lanes, publish, state_of
from meshfuse.loops.ir import Array, Value
from meshfuse.loops.points import Point
from meshfuse.loops.row_passes import Pass, passes_of
from meshfuse.loops.scans import Scanner, lane_by_lane
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.planning.measures import worth_keeping
from meshfuse.targets.cpu.prefetching import RowPrefetch, prefetch_down_columns
from meshfuse.targets.cpu.scans import along_vectors
from meshfuse.targets.cpu.schedules import CHUNK, Columns, Rows
from meshfuse.targets.cpu.walks import Run, part_of, task_at, tasks

_BATCH = 4  # vectors that are merged pairwise before they join a running state
_NARROW_SUMS = 4096  # elements that float32 adds up without drifting, lanes and batches helping


def _runs_of_row(
    code: CpuCode, kernel: Kernel, row: Point, piece: tuple[Value, Size] | None, peels: bool
) -> Iterator[Run]:
    *outer, inner = kernel.reduced
    chunks = Axis("chunk", ceil_div(inner.extent, CHUNK) if piece else 1)
    first, last = part_of(code, extent_of((*outer, chunks)), piece)
    with code.loop(first, last) as number:
        point, numbers = task_at(row, (*outer, chunks), number)
        head = point.misaligned_head(kernel, code.lanes) if peels else 0
        yield Run(point, [inner], (numbers[chunks], CHUNK) if piece else None, head)


def _is_long(extent: Size, limit: int) -> bool:
    return not is_nonnegative(limit - extent)


def _slots(code: CpuCode, length: Size, most: int) -> int:
    return -(-(min(length, most) if isinstance(length, int) else most) // code.lanes)


def _batch_for(one: Pass) -> int:
    """States of several parts are costly to merge, so they merge less often."""
    return max((_BATCH if len(reduction.dtypes) == 1 else 2 * _BATCH for reduction in one.reductions), default=1)


def one_row(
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
    ahead = RowPrefetch(kernel, passes, costly)
    for number, one in enumerate(passes):
        totals = [
            Accumulator(code, reduction, code.lanes, wide=_is_long(length, _NARROW_SUMS))
            for reduction in one.reductions
        ]
        scanner = Scanner(code, one, along_vectors)
        scanner.clear()
        for total in totals:
            total.clear()
        for run in _runs_of_row(code, kernel, row, piece, schedule.peels):
            for batch in run.batches(_batch_for(one)):
                for point, slot in batch:
                    needed = [scalar for scalar in kept if scalar in one.scalars]
                    point.values.update({s: code.get(kept[s], slot) for s in needed if s in computed})
                    scanner.visit([point])
                    for scalar in (scalar for scalar in needed if scalar not in computed):
                        code.set(kept[scalar], point.value(scalar), slot)
                    ahead.emit(number, point)
                    one.visit([point])
                    for total in columns if one.columns else ():
                        total.add(state_of(total.reduction, [point], across_lanes=False), slot)
                for total in totals:
                    total.add(state_of(total.reduction, [point for point, _ in batch], across_lanes=False))
        computed.update(one.scalars)
        for total in totals:
            publish(row, total.reduction, merge_lanes(total.reduction.combiner, total.get()))
    row.store(kernel.row_stores)


def rows(code: CpuCode, kernel: Kernel, schedule: Rows) -> None:
    pieces = piece_axis(schedule.pieces or 1)
    with tasks(code, (*kernel.parallel, pieces)) as (row, numbers):
        one_row(code, kernel, schedule, row, (numbers[pieces], pieces.extent) if schedule.pieces else None)


def rows_and_columns(code: CpuCode, kernel: Kernel, schedule: Rows) -> None:
    carriers, slots = (
        piece_axis(schedule.carriers or 1),
        _slots(code, extent_of(kernel.reduced), code.processor.cached_row),
    )
    columns = [Accumulator(code, reduction, code.lanes, slots) for reduction in kernel.column_reductions]
    with tasks(code, (*kernel.sheets, carriers)) as (carrier, numbers):
        run = Run(carrier, kernel.reduced)
        with code.loop(0, run.count) as slot:
            for total in columns:
                total.clear(slot)
        with code.loop(*part_of(code, extent_of(kernel.down), (numbers[carriers], carriers.extent))) as number:
            one_row(code, kernel, schedule, task_at(carrier, kernel.down, number)[0], None, columns)
        for ((point, slot),) in run.batches(1):
            for total in columns:
                publish(point, total.reduction, total.get(slot))
            point.store(kernel.column_stores)


def columns(code: CpuCode, kernel: Kernel, schedule: Columns) -> None:
    *outer, inner = kernel.parallel
    width = schedule.width or code.processor.column_tile
    pieces, tiles = piece_axis(schedule.pieces or 1), Axis("tile", ceil_div(inner.extent, width))
    length, slots = extent_of(kernel.reduced), _slots(code, inner.extent, width)
    batch = 2 * _BATCH if _is_long(length, 2 * _BATCH - 1) else 1
    totals = {r: Accumulator(code, r, code.lanes, slots, wide=_is_long(length, 256)) for r in kernel.reductions}
    with tasks(code, (*outer, tiles, pieces)) as (task, numbers):
        run = Run(task, [inner], (numbers[tiles], width))
        first, last = part_of(code, length, (numbers[pieces], pieces.extent) if schedule.pieces else None)
        middle = first + (last - first).map(P.maximum, 0) / batch * batch
        done: list[Accumulator] = []
        for one in passes_of(kernel):
            running = [totals[reduction] for reduction in one.reductions]
            scanner = Scanner(code, one, lane_by_lane, code.lanes, slots)
            settled = {
                scalar: code.array(scalar.dtype, code.lanes, slots) for scalar in _same_down_columns(kernel, one)
            }
            for ((column, slot),) in run.batches(1) if settled else ():
                _publish_all(column, done, slot)
                for scalar, array in settled.items():
                    code.set(array, column.value(scalar), slot)
            with code.loop(0, run.count) as slot:
                scanner.clear(slot)
                for total in running:
                    total.clear(slot)
            for start, stop, size in (
                [(first, middle, batch), (middle, last, 1)] if running and batch > 1 else [(first, last, 1)]
            ):
                with code.loop(start, stop, size) as number:
                    for ((column, slot),) in run.batches(1):
                        _publish_all(column, done, slot)
                        points = [task_at(column, kernel.reduced, number + ahead)[0] for ahead in range(size)]
                        at_hand = {scalar: code.get(array, slot) for scalar, array in settled.items()}
                        for point in points:
                            point.values.update(at_hand)
                        prefetch_down_columns(kernel, one, column, number, size)
                        scanner.visit(points, slot)
                        one.visit(points)
                        for total in running:
                            total.add(state_of(total.reduction, points, across_lanes=False), slot)
            done += running
        for ((column, slot),) in run.batches(1) if kernel.row_stores else ():
            _publish_all(column, done, slot)
            column.store(kernel.row_stores)


def _same_down_columns(kernel: Kernel, one: Pass) -> list[Scalar]:
    """What a pass would otherwise compute again at every step down a column, such as a variance's square root."""

    def is_per_column(scalar: Scalar) -> bool:
        return scalar.axes.isdisjoint(kernel.reduced)

    latest = filter(is_per_column, walk(one.roots, is_per_column))
    return [scalar for scalar in latest if isinstance(scalar, Apply) and kernel.parallel[-1] in scalar.axes]


def _publish_all(point: Point, totals: Sequence[Accumulator], slot: Value) -> None:
    for total in totals:
        publish(point, total.reduction, total.get(slot))

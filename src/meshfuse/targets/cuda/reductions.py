"""The loops of the CUDA schedules that reduce."""

from collections.abc import Mapping

from meshfuse.graph.symbolic import Axis, ceil_div, hint
from meshfuse.kernel.accumulate import Accumulator, publish, state_of
from meshfuse.kernel.ir import Kernel, extent_of, flat_position
from meshfuse.kernel.loops import Value
from meshfuse.kernel.passes import worth_keeping_on_chip
from meshfuse.kernel.points import Point, lane_axis, positions_at
from meshfuse.kernel.scalars import TRUE, Load, looked_up_in
from meshfuse.kernel.split import piece_axis
from meshfuse.targets.cuda.schedules import (
    Columns,
    Geometry,
    Home,
    Rows,
)
from meshfuse.targets.cuda.staging import Stage, copy_span, dense_accesses
from meshfuse.targets.cuda.threads import CudaCode, States, across_cluster, across_team, down_block, stepped
from meshfuse.targets.cuda.walks import Kept, Walk, passes_in_loops, passes_in_registers


def _row_point(code: CudaCode, kernel: Kernel, number: Value, is_inside: bool, counters: Mapping[Axis, Value]) -> Point:
    row = Axis("row", extent_of(kernel.parallel))
    guard = None if is_inside else number < code.size(row.extent)
    return Point(code, counters=counters).at(positions_at(row, kernel.parallel), {row: number}, 1, guard)


def _store_rows(code: CudaCode, kernel: Kernel, row: Point, is_writer: Value) -> None:
    with code.when(is_writer):
        row.at({}, {}).store(kernel.row_stores)


def rows(code: CudaCode, kernel: Kernel, schedule: Rows, bound: Mapping[Axis, Value] | None = None) -> Geometry:
    rows, spread = extent_of(kernel.parallel), schedule.pieces or schedule.cluster
    group, rank = code.split_block(spread)
    number = group if schedule.rows_per_block == 1 else stepped(code.y, group, code.size(schedule.rows_per_block))
    counters = {**(bound or {}), piece_axis(schedule.pieces or 1): rank}
    row = _row_point(code, kernel, number, rows % schedule.rows_per_block == 0, counters)
    member = stepped(code.x, rank, code.size(schedule.team))
    walk = Walk(kernel, row, schedule.lanes, member, schedule.team * spread, schedule.peels)

    def combine(states: States) -> States:
        states = across_team(code, states, schedule.team)
        return states if schedule.cluster == 1 else across_cluster(code, states, schedule.cluster)

    if schedule.home is Home.REGISTERS:
        assert isinstance(schedule.items, int)
        passes_in_registers(walk, schedule.items, True, combine)
    else:
        if schedule.ahead and schedule.home is Home.SHARED:
            with code.loop(0, code.size(schedule.items)) as item:
                _prefetch(code, kernel, walk.point(item, False))
        kept = Kept(code, worth_keeping_on_chip(kernel), schedule if schedule.home is Home.SHARED else None)
        passes_in_loops(code, walk, schedule.unroll, kept, True, combine)
    _store_rows(code, kernel, row, (code.x if schedule.pieces else member).equals(0))
    if schedule.cluster != 1:
        code.effect("cluster_arrive(); cluster_wait()")  # the others may still be reading our shared memory
    blocks = ceil_div(rows, schedule.rows_per_block) * spread
    return Geometry(blocks, schedule.team, schedule.rows_per_block, schedule.cluster, schedule.blocks_per_sm)


def staged_rows(code: CudaCode, kernel: Kernel, schedule: Rows) -> Geometry:
    span = hint(schedule.rows_per_block * extent_of(kernel.reduced))
    block = Axis("block_number", ceil_div(extent_of(kernel.parallel), schedule.rows_per_block))
    stage = Stage(code, kernel, dense_accesses(kernel), flat_position(kernel.axes) - block * span, span)
    shape = kernel.axes, block * span, span, schedule.staged_lanes, (hint(schedule.team), hint(schedule.rows_per_block))
    copy_span(Point(code, counters={block: code.block}), stage.copies_in, *shape)
    code.barrier()
    geometry = rows(code, stage.kernel, schedule, {block: code.block})
    if stage.copies_out:
        code.barrier()
        copy_span(Point(code, counters={block: code.block}), stage.copies_out, *shape)
    return geometry


def rows_and_columns(code: CudaCode, kernel: Kernel, schedule: Rows) -> Geometry:
    assert schedule.carriers is not None and isinstance(schedule.items, int)
    rows, step = extent_of(kernel.parallel), schedule.carriers * schedule.rows_per_block
    piece, rows_per_block = {piece_axis(schedule.carriers): code.block}, code.size(schedule.rows_per_block)
    totals = [[Accumulator(code, r, schedule.lanes) for r in kernel.column_reductions] for _ in range(schedule.items)]
    for total in (total for item in totals for total in item):
        total.clear()
    rounds = (code.size(rows + step - 1) - code.block * rows_per_block) / code.size(step)
    with code.loop(0, rounds) as turn:
        number = stepped(stepped(code.y, code.block, rows_per_block), turn, code.size(step))
        row = _row_point(code, kernel, number, rows % schedule.rows_per_block == 0, piece)
        walk = Walk(kernel, row, schedule.lanes, code.x, schedule.team)
        if schedule.ahead:
            next_row = _row_point(code, kernel, number + code.size(step * schedule.ahead), False, piece)
            for point in Walk(kernel, next_row, schedule.lanes, code.x, schedule.team).last_points(0, schedule.items):
                _prefetch(code, kernel, point)
        points = passes_in_registers(
            walk, schedule.items, True, lambda s: across_team(code, s, schedule.team, turn & 1)
        )
        for point, item in zip(points, totals):
            for total in item:
                total.add(state_of(total.reduction, [point], across_lanes=False))
        _store_rows(code, kernel, row, code.x.equals(0))
    for number, item in enumerate(totals):
        outer = Point(code, counters=piece)
        with code.borrowing_shared():
            states = {total.reduction: total.get() for total in item}
            for reduction, state in down_block(code, states, schedule.team, schedule.rows_per_block).items():
                publish(outer, reduction, state)
        with code.when(code.y.equals(0)):
            (point,) = Walk(kernel, outer, schedule.lanes, code.x, schedule.team).last_points(number, 1)
            point.store(kernel.column_stores)
    return Geometry(schedule.carriers, schedule.team, schedule.rows_per_block, 1, schedule.blocks_per_sm)


def _prefetch(code: CudaCode, kernel: Kernel, point: Point) -> None:
    """Bring what a point will read into the L2 cache, which takes no registers."""
    for load in kernel.streams:
        if isinstance(load, Load) and load.mask is TRUE and not looked_up_in(load.offset):
            place, _ = point.place(load)
            if place.offset.lanes == 1:
                with code.when(point.inside(frozenset(kernel.axes))):
                    code.effect(f"prefetch({load.buffer.name} + {{0}})", place.offset)


def columns(code: CudaCode, kernel: Kernel, schedule: Columns) -> Geometry:
    lanes, pieces = schedule.lanes, schedule.pieces or 1
    vectors = extent_of(kernel.parallel) // lanes
    tiles = ceil_div(vectors, schedule.across)
    piece, tile = code.split_block(tiles)
    vector, number = Axis("columns", vectors), stepped(code.x, tile, code.size(schedule.across))
    positions = positions_at(vector * lanes + lane_axis(lanes), kernel.parallel)
    guard = None if vectors % schedule.across == 0 else number < code.size(vectors)
    row = Point(code).at(positions, {vector: number, piece_axis(pieces): piece}, lanes, guard)
    walk = Walk(kernel, row, 1, stepped(code.y, piece, code.size(schedule.down)), schedule.down * pieces)

    def combine(states: States) -> States:
        return down_block(code, states, schedule.across, schedule.down)

    if schedule.in_registers:
        passes_in_registers(walk, schedule.unroll, False, combine)
    else:
        passes_in_loops(code, walk, schedule.unroll, Kept(code, (), None), False, combine)
    _store_rows(code, kernel, row, code.y.equals(0))
    return Geometry(tiles * pieces, schedule.across, schedule.down, 1, schedule.blocks_per_sm)

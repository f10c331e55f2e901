"""The loops of the CUDA schedules that reduce."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshfuse.graph.symbolic import Axis, ceil_div, hint
from meshfuse.kernel.ir import Kernel, extent_of, flat_position
from meshfuse.kernel.scalars import TRUE, Load, looked_up_in
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import Accumulator, publish, state_of
from meshfuse.loops.ir import Among, Array, Prefetch, Value, index_add, index_mul
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.row_passes import worth_keeping_on_chip
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.schedules import (
    BLOCK,
    Columns,
    Geometry,
    Residence,
    Rows,
)
from meshfuse.targets.cuda.staging import Stage, copy_span, dense_accesses
from meshfuse.targets.cuda.threads import States, across_cluster, across_team, down_block
from meshfuse.targets.cuda.walks import Kept, Walk, passes_in_loops, passes_in_registers


def row_point(code: CudaCode, kernel: Kernel, number: Value, is_inside: bool, counters: Mapping[Axis, Value]) -> Point:
    row = Axis("row", extent_of(kernel.parallel))
    guard = None if is_inside else number < code.size(row.extent)
    return Point(code, counters=counters).at(positions_at(row, kernel.parallel), {row: number}, 1, guard)


def store_rows(code: CudaCode, kernel: Kernel, row: Point, is_writer: Value) -> None:
    with code.when(is_writer):
        row.at({}, {}).store(kernel.row_stores)


def rows(code: CudaCode, kernel: Kernel, schedule: Rows, bound: Mapping[Axis, Value] | None = None) -> Geometry:
    rows, spread = extent_of(kernel.parallel), schedule.pieces or schedule.cluster
    group, rank = code.split_block(spread)
    number = group if schedule.rows_per_block == 1 else stepped(code.y, group, code.size(schedule.rows_per_block))
    counters = {**(bound or {}), piece_axis(schedule.pieces or 1): rank}
    row = row_point(code, kernel, number, rows % schedule.rows_per_block == 0, counters)
    member = stepped(code.x, rank, code.size(schedule.team))
    walk = Walk(kernel, row, schedule.lanes, member, schedule.team * spread, schedule.peels)

    def combine(states: States) -> States:
        states = across_team(code, states, schedule.team)
        return states if schedule.cluster == 1 else across_cluster(code, states, schedule.cluster)

    if schedule.residence is Residence.REGISTERS:
        assert isinstance(schedule.items, int)
        passes_in_registers(walk, walk.all_points(schedule.items), True, combine)
    else:
        if schedule.residence is Residence.SHARED:
            with code.loop(0, code.size(schedule.items)) as item:
                _prefetch(code, kernel, walk.point(item, False))
        values = worth_keeping_on_chip(kernel, schedule.keeps_costly)
        kept = Kept(code, values, schedule if schedule.residence is Residence.SHARED else None)
        passes_in_loops(code, walk, schedule.unroll, kept, True, combine)
    store_rows(code, kernel, row, (code.x if schedule.pieces else member).equals(0))
    if schedule.cluster != 1:
        code.barrier(Among.CLUSTER)  # the others may still be reading our shared memory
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
    carried = _CarriedRows(code, kernel, schedule)
    first_points = carried.walk(0).all_points(carried.items)
    totals = [[Accumulator(code, r, point.lanes) for r in kernel.column_reductions] for point in first_points]
    for total in itertools.chain(*totals):
        total.clear()

    # A block that has its SM to itself has no other to hide behind, so it loads each row a turn early.
    early = _EarlyLoads(code, kernel if schedule.blocks_per_sm == 1 else None)
    early.issue(first_points)
    with code.loop(0, carried.turns) as turn:
        walk = carried.walk(turn, carried.has_whole_turns)
        points = walk.all_points(carried.items)
        early.deliver(points)
        early.issue(carried.walk(turn + 1).all_points(carried.items))
        for point in carried.walk(turn + (2 if early.loads else 1)).last_points(0, carried.items):
            _prefetch(code, kernel, point)
        passes_in_registers(walk, points, True, lambda states: across_team(code, states, schedule.team, turn & 1))
        for point, item in zip(points, totals):
            for total in item:
                total.add(state_of(total.reduction, [point], across_lanes=False))
        store_rows(code, kernel, walk.row, code.x.equals(0))

    for point, item in zip(carried.walk(0, is_inside=True).all_points(carried.items), totals):
        with code.borrowing_shared():
            states = {total.reduction: total.get() for total in item}
            for reduction, state in down_block(code, states, schedule.team, schedule.rows_per_block).items():
                publish(point, reduction, state)
        with code.when(code.y.equals(0)):
            point.store(kernel.column_stores)
    blocks = extent_of(kernel.sheets) * carried.carriers
    return Geometry(blocks, schedule.team, schedule.rows_per_block, 1, schedule.blocks_per_sm)


class _CarriedRows:
    """The rows that one block carries columns along, a few in each turn.

    A thread must meet the same columns in every row. So where rows are peeled, a block takes every `lanes`-th one:
    those start at the same alignment.
    """

    def __init__(self, code: CudaCode, kernel: Kernel, schedule: Rows) -> None:
        assert schedule.carriers is not None and isinstance(schedule.items, int)
        self.code, self.kernel, self.schedule = code, kernel, schedule
        self.carriers, self.items = schedule.carriers, schedule.items
        self.period = schedule.lanes if schedule.peels else 1
        self.rows = extent_of(kernel.down)
        self.has_whole_turns = self.rows % (schedule.rows_per_block * self.period) == 0
        if kernel.sheets:  # whose rows are never peeled
            sheet, self.carrier = code.split_block(self.carriers)
            group, self.phase = self.carrier, code.constant(0)
            number = Axis("sheet", extent_of(kernel.sheets))
            self.sheet = Point(code, positions_at(number, kernel.sheets), {number: sheet})
        else:
            self.sheet, self.carrier = Point(code), code.block
            group, self.phase = code.split_block(self.period)
        self.first_cycle = group.map(index_mul, code.size(schedule.rows_per_block))

    @property
    def turns(self) -> Value:
        step = self.carriers * self.schedule.rows_per_block
        first_row = stepped(self.phase, self.first_cycle, self.period)
        return (self.code.size(self.rows + step - 1) - first_row) / self.code.size(step)

    def walk(self, turn: Value | int, is_inside: bool = False) -> Walk:
        code, schedule = self.code, self.schedule
        cycles_a_turn = self.carriers // self.period * schedule.rows_per_block
        number = stepped(self.first_cycle.map(index_add, code.y), turn, code.size(cycles_a_turn))
        guard = None if is_inside else stepped(self.phase, number, self.period) < code.size(self.rows)

        # With the phase as an axis of its own, the peeling is seen to be the same in every turn.
        cycle, phase = Axis("cycle", ceil_div(self.rows, self.period)), Axis("phase", self.period)
        positions = positions_at(cycle * self.period + phase if schedule.peels else cycle, self.kernel.down)
        counters = {cycle: number, phase: self.phase, piece_axis(self.carriers): self.carrier}
        row = self.sheet.at(positions, counters, 1, guard)
        return Walk(self.kernel, row, schedule.lanes, code.x, schedule.team, schedule.peels)


class _EarlyLoads:
    """Loads that are issued in one turn of a loop over rows, and used in the next."""

    def __init__(self, code: CudaCode, kernel: Kernel | None) -> None:
        self.code = code
        self.loads = (
            [load for load in kernel.loads if _is_direct(load) and load.axes & {*kernel.parallel}] if kernel else []
        )
        self.arrays: dict[tuple[int, Load], Array] = {}

    def issue(self, points: Sequence[Point]) -> None:
        for (number, point), load in itertools.product(enumerate(points), self.loads):
            value = point.value(load)
            if (number, load) not in self.arrays:
                self.arrays[number, load] = self.code.array(value.dtype, value.lanes)
            self.code.set(self.arrays[number, load], value)

    def deliver(self, points: Sequence[Point]) -> None:
        for (number, load), array in self.arrays.items():
            points[number].values[load] = self.code.get(array)


def _is_direct(load: Load) -> bool:
    """Whether its address depends on nothing but the position."""
    return load.mask is TRUE and not looked_up_in(load.offset)


def _prefetch(code: CudaCode, kernel: Kernel, point: Point) -> None:
    """Bring what a point will read into the L2 cache, which takes no registers."""
    for load in kernel.dominant_accesses:
        if isinstance(load, Load) and _is_direct(load):
            place, _ = point.place(load)
            if place.offset.lanes == 1:
                with code.when(point.inside(frozenset(kernel.axes))):
                    code.emit(Prefetch(replace(place, mask=None)))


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
        passes_in_registers(walk, walk.last_points(0, schedule.unroll), False, combine)
    else:
        passes_in_loops(code, walk, schedule.unroll, Kept(code, (), None), False, combine)
    store_rows(code, kernel, row, code.y.equals(0))
    return Geometry(tiles * pieces, schedule.across, schedule.down, 1, schedule.blocks_per_sm, BLOCK)

"""The loops of the CUDA schedules that reduce nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshfuse.graph.symbolic import Axis, Size, ceil_div, larger
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.row_passes import Pass
from meshfuse.loops.tiles import crosswise_accesses, emit_tile, innermost_axes, untiled_axes
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.schedules import Geometry, Map, SharedTiles, Tiles
from meshfuse.targets.cuda.staging import Stage


def flat(code: CudaCode, kernel: Kernel, schedule: Map) -> Geometry:
    lanes, elements = schedule.lanes, extent_of(kernel.axes)
    vectors, per_block = elements // lanes, schedule.threads * schedule.unroll
    first, vector = stepped(code.x, code.block, per_block), Axis("vector", vectors)
    if vectors != 0:
        positions = positions_at(vector * lanes + lane_axis(lanes), kernel.axes)
        numbers = [stepped(first, number, schedule.threads) for number in range(schedule.unroll)]
        guards = [None if vectors % per_block == 0 else number < code.size(vectors) for number in numbers]
        with code.when(guards[0]):
            points = [Point(code).at(positions, {vector: n}, lanes, g) for n, g in zip(numbers, [None, *guards[1:]])]
            if schedule.tests_for_row_end:
                _within_a_row_or_not(kernel, points, vector, schedule.threads)
            else:
                Pass(stores=kernel.stores).visit(points)
    if elements % lanes != 0:
        element, number = Axis("element", elements), stepped(first, code.size(vectors), lanes)
        with code.when(first < code.size(elements % lanes)):
            Point(code, positions_at(element, kernel.axes), {element: number}).store(kernel.stores)
    return Geometry(larger(ceil_div(vectors, per_block), 1), schedule.threads)


def _within_a_row_or_not(kernel: Kernel, general: Sequence[Point], vector: Axis, threads: int) -> None:
    """Where all of a thread's vectors lie in one row, it finds that row, and what belongs to it, just once."""
    head, inner = general[0], kernel.axes[-1]
    code, lanes = head.code, head.lanes
    first = positions_at(vector * lanes, kernel.axes)
    starts = [first[inner] + number * threads * lanes for number in range(len(general))]
    within = [Point(code).at({**first, inner: start + lane_axis(lanes)}, head.counters, lanes) for start in starts]
    crosses = head.index(starts[-1] + lanes) > head.index(inner.extent)
    with code.when(~crosses):
        Pass(stores=kernel.stores).visit(within)
    with code.when(crosses, is_rare=True):
        for point in general:  # one at a time, since the registers that they need are taken from every thread
            Pass(stores=kernel.stores).visit([point])


def _tile_of_block(code: CudaCode, kernel: Kernel, across: Sequence[Axis], sides: Sequence[int]) -> tuple[Point, Size]:
    """A point that binds the other axes, and the tile's number along and across. Then the number of blocks."""
    others = untiled_axes(kernel, across)
    tiles = _tile_axes(kernel, across, sides)
    block = Axis("block", extent_of([*others, *tiles]))
    return Point(code, positions_at(block, [*others, *reversed(tiles)]), {block: code.block}), block.extent


def _tile_axes(kernel: Kernel, across: Sequence[Axis], sides: Sequence[int]) -> list[Axis]:
    extents = extent_of(innermost_axes(kernel)), extent_of(across)
    return [Axis(f"tile{n}", ceil_div(extent, side)) for n, (extent, side) in enumerate(zip(extents, sides))]


def tiles(code: CudaCode, kernel: Kernel, schedule: Tiles) -> Geometry:
    sides = [threads * schedule.lanes for threads in schedule.block]
    outer, blocks = _tile_of_block(code, kernel, schedule.across, sides)
    numbers = [outer.index(outer.positions[axis]) for axis in _tile_axes(kernel, schedule.across, sides)]
    x, y = map(stepped, (code.x, code.y), numbers, schedule.block)
    along, across = (ceil_div(extent_of(axes), schedule.lanes) for axes in (innermost_axes(kernel), schedule.across))
    with code.when((x < code.size(along)) & (y < code.size(across))):
        emit_tile(kernel, outer, schedule.across, schedule.lanes, (y, x), unrolled=True)
    return Geometry(blocks, *schedule.block)


def shared_tiles(code: CudaCode, kernel: Kernel, schedule: SharedTiles) -> Geometry:
    side, threads = schedule.side, schedule.threads
    outer, blocks = _tile_of_block(code, kernel, schedule.across, (side, side))
    tiles = _tile_axes(kernel, schedule.across, (side, side))
    along, across = map(_Side, (innermost_axes(kernel), schedule.across), tiles, schedule.lanes)
    pitch = side + (1 if along.lanes > 2 else 2)  # so that what a warp takes of a column falls in different banks
    line, place = (flat_position(each.axes) - each.tile * side for each in (along, across))
    stage = Stage(code, kernel, crosswise_accesses(kernel, schedule.across), line * pitch + place, side * pitch)

    def enter(point: Point, entered: _Side, step: Value, lanes: int) -> Point:
        extent, steps = extent_of(entered.axes), side // lanes
        vector = Axis(f"in_{entered.tile.name}", extent // lanes)
        number = stepped(step, outer.index(outer.positions[entered.tile]), steps)
        inside = None if extent % side == 0 else number < code.size(vector.extent)
        return point.at(positions_at(vector * lanes + lane_axis(lanes), entered.axes), {vector: number}, lanes, inside)

    def visit(stores: Sequence[Store], fast: _Side, slow: _Side) -> None:
        thread, per_line = Axis("thread", threads), side // fast.lanes
        x, y = map(Point(code, counters={thread: code.x}).index, (thread % per_line, thread // per_line))
        lines = [enter(outer, slow, y + first, 1) for first in range(0, side, threads // per_line)]
        Pass(stores=stores).visit([enter(line, fast, x, fast.lanes) for line in lines])

    visit(stage.copies_in, across, along)
    code.barrier()
    visit(stage.kernel.stores, along, across)
    if stage.copies_out:
        code.barrier()
        visit(stage.copies_out, across, along)
    return Geometry(blocks, threads)


@dataclass(frozen=True)
class _Side:
    """Of a tile: its axes, the axis that counts tiles along them, and the width of the vectors that run along them."""

    axes: Sequence[Axis]
    tile: Axis
    lanes: int

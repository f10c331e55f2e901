"""The loops of each CUDA schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div, larger, recombine, substitute
from meshfuse.kernel.accumulate import Accumulator, publish, state_of
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.loops import Array, Value, all_of, index_add, index_mul
from meshfuse.kernel.passes import Pass, passes_of, worth_keeping_on_chip
from meshfuse.kernel.points import Point, lane_axis, positions_at
from meshfuse.kernel.scalars import TRUE, Load, Scalar, looked_up_in
from meshfuse.kernel.split import piece_axis
from meshfuse.kernel.tiles import emit_tile
from meshfuse.targets.cuda.schedules import Columns, Home, Map, Rows, Schedule, Tiles, leading_access
from meshfuse.targets.cuda.threads import CudaCode, States, across_cluster, across_team, down_block


@dataclass(frozen=True)
class Geometry:
    blocks: Size
    x: Size
    y: Size = 1
    cluster: Size = 1
    blocks_per_sm: int = 1


def generate(code: CudaCode, kernel: Kernel, schedule: Schedule) -> Geometry:
    match schedule:
        case Map():
            return _map(code, kernel, schedule)
        case Tiles():
            return _tiles(code, kernel, schedule)
        case Rows(carriers=None):
            return _rows(code, kernel, schedule)
        case Rows():
            return _rows_and_columns(code, kernel, schedule)
    return _columns(code, kernel, schedule)


def _offset(start: Value, count: Value | int, step: Value | int) -> Value:
    code = start.code
    return start.map(index_add, (count if isinstance(count, Value) else code.constant(count)).map(index_mul, step))


def _split_block(code: CudaCode, inner: Size) -> tuple[Value, Value]:
    """blockIdx.x as (outer, inner)."""
    block = Axis("block", 2**31)
    point = Point(code, counters={block: code.block})
    return point.index(block // inner), point.index(block % inner)


def _map(code: CudaCode, kernel: Kernel, schedule: Map) -> Geometry:
    lanes, elements = schedule.lanes, extent_of(kernel.axes)
    vectors, per_block = elements // lanes, schedule.threads * schedule.unroll
    first, vector = _offset(code.x, code.block, per_block), Axis("vector", vectors)
    if vectors != 0:
        positions = positions_at(vector * lanes + lane_axis(lanes), kernel.axes)
        numbers = [_offset(first, number, schedule.threads) for number in range(schedule.unroll)]
        guards = [None if vectors % per_block == 0 else number < code.size(vectors) for number in numbers]
        with code.when(guards[0]):
            guarded = zip(numbers, [None, *guards[1:]])
            _visit(Pass(stores=kernel.stores), [Point(code).at(positions, {vector: n}, lanes, g) for n, g in guarded])
    if elements % lanes != 0:
        element, number = Axis("element", elements), _offset(first, code.size(vectors), lanes)
        with code.when(first < code.size(elements % lanes)):
            Point(code, positions_at(element, kernel.axes), {element: number}).store(kernel.stores)
    return Geometry(larger(ceil_div(vectors, per_block), 1), schedule.threads)


def _tiles(code: CudaCode, kernel: Kernel, schedule: Tiles) -> Geometry:
    others = [axis for axis in kernel.axes[:-1] if axis not in schedule.across]
    along, across = (ceil_div(extent_of(axes), schedule.lanes) for axes in (kernel.axes[-1:], schedule.across))
    blocks = [Axis("along", ceil_div(along, schedule.block[0])), Axis("across", ceil_div(across, schedule.block[1]))]
    block = Axis("block", extent_of([*others, *blocks]))
    positions = positions_at(block, [*others, *reversed(blocks)])
    outer = Point(code, {axis: positions[axis] for axis in others}, {block: code.block})
    x, y = (_offset(at, outer.index(positions[axis]), n) for at, axis, n in zip((code.x, code.y), blocks, schedule.block))
    with code.when((x < code.size(along)) & (y < code.size(across))):
        emit_tile(kernel, outer, schedule.across, schedule.lanes, (y, x), unrolled=True)
    return Geometry(block.extent, *schedule.block)


def _visit(one: Pass, points: Sequence[Point]) -> None:
    for point in points:
        point.read_ahead(one.roots)
    for point in points:
        for root in one.roots:  # before any store, which may be in place
            point.value(root)
        point.store(one.stores)


class _Walk:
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
            leading = leading_access(kernel)
            assert leading is not None
            start = recombine(substitute(leading.offset, {**row.positions, kernel.axes[-1]: 0}))
            self.head = 0 if looked_up_in(start) else -start % lanes
            self.least = larger(self.length - lanes + 1, 0) // lanes
            self.count = (row.index(self.length) - row.index(self.head)).map(P.maximum, 0) / lanes

    def point(self, item: Value | int, is_inside: bool) -> Point:
        vector, number = Axis("vector", self.most), _offset(self.member, item, self.row.index(self.stride))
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
            self.member < self.row.index(self.head), _offset(self.member, self.count, self.lanes)
        )
        return [
            self.row.at({self.kernel.axes[-1]: element}, {element: number}, 1, number < self.row.index(self.length))
        ]

    def batches(self, unroll: int) -> Iterator[tuple[list[Point], Value]]:
        """Groups of points, with the item that each starts at. The code for the first group goes inside a loop."""
        code, whole = self.row.code, self.least // (self.stride * unroll)
        if whole != 0:
            with code.loop(0, self.row.index(whole)) as batch:
                yield [self.point(batch * unroll + number, True) for number in range(unroll)], batch * unroll
        left = ceil_div(self.most, self.stride) - whole * unroll
        if left != 0:
            first = self.row.index(whole * unroll)
            with code.when(
                None if isinstance(left, int) else _offset(self.member, first, self.row.index(self.stride)) < self.count
            ):
                yield self.last_points(whole * unroll, left if isinstance(left, int) else unroll), first


class _Kept:
    """Per-element values that wait in shared memory for later passes. A thread reads only what it wrote."""

    def __init__(self, code: CudaCode, scalars: Sequence[Scalar], schedule: Rows | None) -> None:
        self.code, self.team = code, schedule.team if schedule else 1
        self.arrays: dict[Scalar, Array] = {}
        if schedule:
            self.arrays = {s: code.shared(s.dtype, schedule.lanes, schedule.items * schedule.team) for s in scalars}
        self.filled: set[Scalar] = set()

    def around(self, one: Pass, points: Sequence[Point], first: Value) -> None:
        """Visit `points`, with what earlier passes kept, and keep what later ones need."""
        code = self.code
        slots = [_offset(code.x, first + number, code.size(self.team)) for number in range(len(points))]
        last = [code.size(array.length - 1) for array in self.arrays.values()]
        for point, slot in zip(points, slots):
            for scalar in (scalar for scalar in self.arrays if scalar in self.filled and scalar in one.scalars):
                point.values[scalar] = code.get(
                    self.arrays[scalar], slot.map(P.minimum, last[0]) if point.guards else slot
                )
        _visit(one, points)
        for point, slot in zip(points, slots):
            fresh = [scalar for scalar in self.arrays if scalar not in self.filled and scalar in one.scalars]
            values = [point.value(scalar) for scalar in fresh]
            with code.when(all_of([guard.holds for guard in point.guards])):
                for scalar, value in zip(fresh, values):
                    code.set(self.arrays[scalar], value, slot)


def _passes_in_loops(
    code: CudaCode, walk: _Walk, unroll: int, kept: _Kept, across_lanes: bool, combine: Callable[[States], States]
) -> None:
    kernel = walk.kernel
    for one in passes_of(kernel):
        totals = [Accumulator(code, reduction, 1 if across_lanes else walk.row.lanes) for reduction in one.reductions]
        for total in totals:
            total.clear()
        for points, first in walk.batches(unroll):
            kept.around(one, points, first)
            for total in totals:
                total.add(state_of(total.reduction, points, across_lanes))
        if edges := walk.edges():
            _visit(one, edges)
            for total in totals:
                total.add(state_of(total.reduction, edges, across_lanes))
        kept.filled.update(one.scalars)
        for reduction, state in (combine({total.reduction: total.get() for total in totals}) if totals else {}).items():
            publish(walk.row, reduction, state)


def _passes_in_registers(walk: _Walk, items: int, combine: Callable[[States], States]) -> list[Point]:
    points, passes = walk.last_points(0, items) + walk.edges(), passes_of(walk.kernel)
    for point in points:
        point.read_ahead([load for load in walk.kernel.streams if isinstance(load, Load)])
    for one in passes:
        _visit(one, points)
        for reduction, state in combine({r: state_of(r, points, across_lanes=True) for r in one.reductions}).items():
            publish(walk.row, reduction, state)
    return points


def _row_point(
    code: CudaCode, kernel: Kernel, number: Value, is_inside: bool, piece: tuple[Size | None, Value]
) -> Point:
    rows = extent_of(kernel.parallel)
    row = Axis("row", rows)
    counters = {row: number} if piece[0] is None else {row: number, piece_axis(piece[0]): piece[1]}
    return Point(code).at(
        positions_at(row, kernel.parallel), counters, 1, None if is_inside else number < code.size(rows)
    )


def _store_rows(code: CudaCode, kernel: Kernel, row: Point, is_writer: Value) -> None:
    with code.when(is_writer):
        row.at({}, {}).store(kernel.row_stores)


def _rows(code: CudaCode, kernel: Kernel, schedule: Rows) -> Geometry:
    rows, spread = extent_of(kernel.parallel), schedule.pieces or schedule.cluster
    group, rank = _split_block(code, spread)
    number = group if schedule.rows_per_block == 1 else _offset(code.y, group, code.size(schedule.rows_per_block))
    row = _row_point(code, kernel, number, rows % schedule.rows_per_block == 0, (schedule.pieces, rank))
    member = _offset(code.x, rank, code.size(schedule.team))
    walk = _Walk(kernel, row, schedule.lanes, member, schedule.team * spread, schedule.peels)

    def combine(states: States) -> States:
        states = across_team(code, states, schedule.team, schedule.rows_per_block)
        return states if schedule.cluster == 1 else across_cluster(code, states, schedule.cluster)

    if schedule.home is Home.REGISTERS:
        assert isinstance(schedule.items, int)
        _passes_in_registers(walk, schedule.items, combine)
    else:
        kept = _Kept(code, worth_keeping_on_chip(kernel), schedule if schedule.home is Home.SHARED else None)
        _passes_in_loops(code, walk, schedule.unroll, kept, True, combine)
    _store_rows(code, kernel, row, (code.x if schedule.pieces else member).equals(0))
    if schedule.cluster != 1:
        code.effect("cluster_arrive(); cluster_wait()")  # the others may still be reading our shared memory
    blocks = ceil_div(rows, schedule.rows_per_block) * spread
    return Geometry(blocks, schedule.team, schedule.rows_per_block, schedule.cluster, schedule.blocks_per_sm)


def _rows_and_columns(code: CudaCode, kernel: Kernel, schedule: Rows) -> Geometry:
    assert schedule.carriers is not None and isinstance(schedule.items, int)
    rows, step = extent_of(kernel.parallel), schedule.carriers * schedule.rows_per_block
    piece, rows_per_block = (schedule.carriers, code.block), code.size(schedule.rows_per_block)
    totals = [[Accumulator(code, r, schedule.lanes) for r in kernel.column_reductions] for _ in range(schedule.items)]
    for total in (total for item in totals for total in item):
        total.clear()
    rounds = (code.size(rows + step - 1) - code.block * rows_per_block) / code.size(step)
    with code.loop(0, rounds) as turn:
        number = _offset(_offset(code.y, code.block, rows_per_block), turn, code.size(step))
        row = _row_point(code, kernel, number, rows % schedule.rows_per_block == 0, piece)
        walk = _Walk(kernel, row, schedule.lanes, code.x, schedule.team)
        _prefetch(code, kernel, schedule, _row_point(code, kernel, number + code.size(step), False, piece))
        points = _passes_in_registers(
            walk, schedule.items, lambda s: across_team(code, s, schedule.team, schedule.rows_per_block, turn & 1)
        )
        for point, item in zip(points, totals):
            for total in item:
                total.add(state_of(total.reduction, [point], across_lanes=False))
        _store_rows(code, kernel, row, code.x.equals(0))
    for number, item in enumerate(totals):
        outer = Point(code, counters={piece_axis(schedule.carriers): code.block})
        with code.borrowing_shared():
            states = {total.reduction: total.get() for total in item}
            for reduction, state in down_block(code, states, schedule.team, schedule.rows_per_block).items():
                publish(outer, reduction, state)
        with code.when(code.y.equals(0)):
            (point,) = _Walk(kernel, outer, schedule.lanes, code.x, schedule.team).last_points(number, 1)
            point.store(kernel.column_stores)
    return Geometry(schedule.carriers, schedule.team, schedule.rows_per_block, 1, schedule.blocks_per_sm)


def _prefetch(code: CudaCode, kernel: Kernel, schedule: Rows, row: Point) -> None:
    """Bring a row into the L2 cache, which takes no registers."""
    assert isinstance(schedule.items, int)
    for point in _Walk(kernel, row, schedule.lanes, code.x, schedule.team).last_points(0, schedule.items):
        for load in kernel.streams:
            if isinstance(load, Load) and load.mask is TRUE and not looked_up_in(load.offset):
                place, _ = point.place(load)
                if place.offset.lanes == 1:
                    with code.when(point.inside(frozenset(kernel.axes))):
                        code.effect(f"prefetch({load.buffer.name} + {{0}})", place.offset)


def _columns(code: CudaCode, kernel: Kernel, schedule: Columns) -> Geometry:
    lanes, pieces = schedule.lanes, schedule.pieces or 1
    vectors = extent_of(kernel.parallel) // lanes
    tiles = ceil_div(vectors, schedule.across)
    piece, tile = _split_block(code, tiles)
    vector, number = Axis("columns", vectors), _offset(code.x, tile, code.size(schedule.across))
    positions = positions_at(vector * lanes + lane_axis(lanes), kernel.parallel)
    guard = None if vectors % schedule.across == 0 else number < code.size(vectors)
    row = Point(code).at(positions, {vector: number, piece_axis(pieces): piece}, lanes, guard)
    walk = _Walk(kernel, row, 1, _offset(code.y, piece, code.size(schedule.down)), schedule.down * pieces)

    def combine(states: States) -> States:
        return down_block(code, states, schedule.across, schedule.down)

    _passes_in_loops(code, walk, schedule.unroll, _Kept(code, (), None), False, combine)
    _store_rows(code, kernel, row, code.y.equals(0))
    return Geometry(tiles * pieces, schedule.across, schedule.down, 1, schedule.blocks_per_sm)

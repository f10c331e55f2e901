"""The loops of a skinny product.

Weights take the 16-row side of the tensor cores' tile, and activations the 8-column side. A warp moves along the depth
in *steps*, of one vector of weights to a thread. A *round* is as many steps as are in flight: each, once it has been
multiplied, makes room for the same step of the next round, which may belong to the next tile.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import SUM
from meshfuse.graph.symbolic import ceil_div, is_multiple
from meshfuse.kernel.ir import Kernel, extent_of, scalars_of
from meshfuse.kernel.products import Product, as_product, pairs_of
from meshfuse.kernel.scalars import Load, Reduction, Scalar
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import merge_all, publish
from meshfuse.loops.ir import Array, Element, Value, WaitForPrevious
from meshfuse.loops.points import Guard, Point
from meshfuse.loops.positions import dividing, is_inside, moved_to
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.fragments import (
    Thread,
    Vector,
    elements_of,
    in_runs,
    is_settled,
    loads_in,
    vectors_of_run,
    zeros,
)
from meshfuse.targets.cuda.machine import LINES, QUARTERS, RUN, WARP
from meshfuse.targets.cuda.prologue import Prologue, team_for_rows
from meshfuse.targets.cuda.schedules import Geometry, Skinny


@dataclass(frozen=True)
class _Slot:
    """One column of a tile for each line of threads. Two slots make the left side of one multiplication."""

    dot: Reduction
    band: int
    lane: int


def skinny(code: CudaCode, kernel: Kernel, schedule: Skinny) -> Geometry:
    product = as_product(kernel)
    assert product is not None
    return _Block(code, product, schedule).run()


def loads_in_flight(product: Product, scalars: Sequence[Scalar]) -> list[Load]:
    """Those that are made a round ahead: they move along the depth, and wait for no load that does."""
    depth = frozenset(product.depth)
    return [
        load
        for load in loads_in(scalars)
        if load.axes & depth and not any(other.axes & depth for other in loads_in(load.children))
    ]


class _InFlight:
    """Loads that wait in registers from one round to the next."""

    def __init__(self, code: CudaCode, loads: Sequence[Load]) -> None:
        self.code, self.loads = code, loads
        self.arrays: dict[tuple[int, int, Load], Array] = {}

    def issue(self, step: int, vectors: Iterable[Sequence[Vector]]) -> None:
        for key, point, load in self._each(step, vectors):
            value = self.code.words_of(point.value(load)) or point.value(load)
            if key not in self.arrays:
                self.arrays[key] = self.code.array(value.dtype, value.lanes)
            self.code.set(self.arrays[key], value)

    def deliver(self, step: int, vectors: Iterable[Sequence[Vector]]) -> None:
        for key, point, load in self._each(step, vectors):
            value = self.code.get(self.arrays[key])
            point.values[load] = value if value.dtype == load.dtype else self.code.from_words(value, load.dtype)

    def _each(
        self, step: int, vectors: Iterable[Sequence[Vector]]
    ) -> Iterator[tuple[tuple[int, int, Load], Point, Load]]:
        for (number, vector), load in itertools.product(enumerate(itertools.chain(*vectors)), self.loads):
            yield (step, number, load), vector.point, load


class _Block:
    def __init__(self, code: CudaCode, product: Product, schedule: Skinny) -> None:
        self.code, self.product, self.schedule = code, product, schedule
        self.thread = Thread(code, team_for_rows(schedule))
        self.run_length = max(schedule.depth_lanes, RUN)  # positions along the depth, for one thread in one step
        per_round = schedule.warps * schedule.steps * QUARTERS * self.run_length
        pieces, depth = schedule.pieces or 1, extent_of(product.depth)
        self.rounds = ceil_div(depth, per_round * pieces)  # for each tile
        self.overruns_depth = self.rounds * per_round * pieces != depth
        self.tiles = ceil_div(extent_of(product.columns), schedule.columns)
        self.groups = ceil_div(schedule.rows, LINES)  # of rows, each the right side of a multiplication
        slots = list(
            itertools.starmap(
                _Slot, itertools.product(product.dots, range(schedule.bands), range(schedule.column_lanes))
            )
        )
        self.slot_pairs = list(zip(slots[::2], slots[1::2], strict=True))

        self.row_tiles = ceil_div(extent_of(product.rows), schedule.rows)
        extents = (extent_of(product.batch), self.row_tiles, pieces, schedule.walkers)
        self.blocks = extents[0] * extents[1] * extents[2] * extents[3]
        matrix, self.row_tile, self.piece, self.walker = code.digits_of_block(extents)
        self.origin = moved_to(Point(code, counters={piece_axis(pieces): self.piece}), product.batch, matrix, 1, False)

        code.read_once.update(x.buffer for x in loads_in(product.weights) if x.axes >= product.stored_weights.axes)
        self.weights = _InFlight(code, loads_in_flight(product, product.weights))
        self.activations = _InFlight(code, [] if schedule.is_staged else loads_in_flight(product, product.activations))
        self.prologue: Prologue | None = None

    def run(self) -> Geometry:
        code, schedule, first_round = self.code, self.schedule, self.code.constant(0)
        is_early = is_settled(code, self.weights.loads)
        if not is_early:
            code.emit(WaitForPrevious(releases_next=True))
        if schedule.is_staged:
            self.prologue = Prologue(code, self.product, schedule, self._row_at)
        for step in range(schedule.steps):
            self.weights.issue(step, self._weight_vectors(self.walker, first_round, step))
        if is_early:
            code.emit(WaitForPrevious(releases_next=True))
        for step in range(schedule.steps if self.activations.loads else 0):
            self.activations.issue(step, self._activation_vectors(first_round, step))

        has_one_tile = schedule.walkers == self.tiles
        outputs = self._outputs(self.walker) if has_one_tile else []
        if self.prologue:
            self.prologue.run()
        if has_one_tile:
            self._finish(self._sums_of(self.walker, None), outputs)
        else:
            with code.loop(self.walker, code.size(self.tiles), code.size(schedule.walkers)) as tile:
                outputs = self._outputs(tile)
                self._finish(self._sums_of(tile, tile + code.size(schedule.walkers)), outputs, is_repeated=True)
        team = team_for_rows(schedule)
        return Geometry(self.blocks, team, schedule.warps * WARP // team, 1, schedule.blocks_per_sm)

    def _row_at(self, row: Value) -> Point:
        may_overrun = not is_multiple(extent_of(self.product.rows), self.schedule.rows)
        return moved_to(self.origin, self.product.rows, stepped(row, self.row_tile, self.schedule.rows), 1, may_overrun)

    def _along_depth(self, point: Point, round: Value, step: int, lanes: int) -> list[Vector]:
        """Each warp has a stretch of its own in a round, so that its loads are neighbours in memory."""
        schedule, code = self.schedule, self.code
        stretch = stepped(self.thread.warp, stepped(round, self.piece, code.size(self.rounds)), schedule.warps)
        run = stepped(self.thread.quarter, stepped(code.constant(step), stretch, schedule.steps), QUARTERS)
        return vectors_of_run(point, self.product.depth, run, self.run_length, lanes, self.overruns_depth)

    def _weight_vectors(self, tile: Value, round: Value, step: int) -> list[list[Vector]]:
        """For each band."""
        schedule, vectors = self.schedule, []
        may_overrun = not is_multiple(extent_of(self.product.columns), schedule.columns)
        for band in range(schedule.bands):
            column = stepped(self.thread.line + band * LINES, tile, schedule.bands * LINES)
            point = moved_to(self.origin, self.product.columns, column, schedule.column_lanes, may_overrun)
            vectors.append(self._along_depth(point, round, step, schedule.depth_lanes))
        return vectors

    def _activation_vectors(self, round: Value, step: int) -> list[list[Vector]]:
        """For each group of rows."""
        lanes, vectors = dividing(self.run_length, self.product.depth[-1].extent), []
        for group in range(self.groups):
            row = self.thread.line + group * LINES
            if (group + 1) * LINES > self.schedule.rows:
                row = row.map(P.minimum, self.schedule.rows - 1)
            point = self.origin.at({}, {self.prologue.slot: row}) if self.prologue else self._row_at(row)
            vectors.append(self._along_depth(point, round, step, lanes))
        return vectors

    def _sums_of(self, tile: Value, next_tile: Value | None) -> list[list[Value]]:
        """This warp's sums, for each pair of slots and each group of rows."""
        code = self.code
        arrays = [[code.array(torch.float32, 4) for _ in range(self.groups)] for _ in self.slot_pairs]
        for array in itertools.chain(*arrays):
            code.set(array, zeros(code))
        with code.loop(0, code.size(self.rounds)) as round:
            is_last = (round + 1).equals(code.size(self.rounds))
            next_round, has_next = (round + 1).unless(is_last, 0), ~is_last
            if next_tile is not None:
                has_next |= next_tile < code.size(self.tiles)
            ahead = tile if next_tile is None else next_tile.where(is_last, tile)
            sums = [[code.get(array) for array in row] for row in arrays]
            for step in range(self.schedule.steps):
                self._multiply(sums, tile, round, step)
                if self.rounds != 1 or next_tile is not None:
                    with code.when(has_next):
                        self.weights.issue(step, self._weight_vectors(ahead, next_round, step))
                        if self.rounds != 1:
                            self.activations.issue(step, self._activation_vectors(next_round, step))
            for array, value in zip(itertools.chain(*arrays), itertools.chain(*sums)):
                code.set(array, value)
        return [[code.get(array) for array in row] for row in arrays]

    def _multiply(self, sums: list[list[Value]], tile: Value, round: Value, step: int) -> None:
        weights, activations = self._weight_vectors(tile, round, step), self._activation_vectors(round, step)
        self.weights.deliver(step, weights)
        self.activations.deliver(step, activations)
        for row_of_sums, (top, bottom) in zip(sums, self.slot_pairs):
            for (x, top_weight), (_, bottom_weight) in zip(pairs_of(top.dot), pairs_of(bottom.dot)):
                tops = in_runs(self._weight_elements(weights, top, top_weight))
                bottoms = in_runs(self._weight_elements(weights, bottom, bottom_weight))
                for group, vectors in enumerate(activations):
                    rights = in_runs(elements_of(vectors, self.prologue.staged[x] if self.prologue else x))
                    wanted = min(self.schedule.rows - group * LINES, LINES)
                    for tiles in zip(tops, bottoms, rights, strict=True):
                        row_of_sums[group] = self.code.multiply_tiles(row_of_sums[group], *tiles, wanted)

    def _weight_elements(self, vectors: Sequence[Sequence[Vector]], slot: _Slot, weight: Scalar) -> list[Element]:
        return elements_of(vectors[slot.band], weight)[slot.lane :: self.schedule.column_lanes]

    def _outputs(self, tile: Value) -> list[tuple[Point, Value]]:
        """The results of a tile that this thread finishes, each with its place. Their loads start here."""
        code, product, schedule = self.code, self.product, self.schedule
        count, outputs = schedule.rows * schedule.columns, []
        for first in range(0, count, schedule.warps * WARP):
            place = self.thread.number + first
            row = stepped(place / schedule.columns, self.row_tile, schedule.rows)
            column = stepped(place.map(P.rem, schedule.columns), tile, schedule.columns)
            point = moved_to(moved_to(self.origin, product.rows, row), product.columns, column)
            is_ours = (place < count) & is_inside(point, product.rows, row) & is_inside(point, product.columns, column)
            # Each has its own results of the dots. Its guard keeps a load in place from racing with its owner's store.
            point = Point(code, point.positions, point.counters, 1, [Guard(frozenset(product.kernel.axes), is_ours)])
            for load in loads_in(scalars_of(product.kernel.stores)):
                point.value(load)
            outputs.append((point, place))
        return outputs

    def _finish(self, sums: list[list[Value]], outputs: list[tuple[Point, Value]], is_repeated: bool = False) -> None:
        """Adds the warps' sums in a fixed order, and runs the epilogue."""
        code, schedule, thread = self.code, self.schedule, self.thread
        count = schedule.rows * schedule.columns
        arrays = {dot: code.shared(torch.float32, 1, schedule.warps * count) for dot in self.product.dots}
        if is_repeated:
            code.barrier()  # the sums of the last tile have been read
        for group, odd in itertools.product(range(self.groups), (0, 1)):
            row = stepped(code.constant(group * LINES + odd), thread.quarter, 2)
            start = stepped(stepped(thread.line * schedule.column_lanes, row, schedule.columns), thread.warp, count)
            with code.when(row < schedule.rows if (group + 1) * LINES > schedule.rows else None):
                for row_of_sums, pair in zip(sums, self.slot_pairs) if group * LINES + odd < schedule.rows else ():
                    for half, slot in enumerate(pair):
                        column = slot.band * LINES * schedule.column_lanes + slot.lane
                        code.set(arrays[slot.dot], code.lanes_of(row_of_sums[group], 2 * half + odd, 1), start + column)
        code.barrier()
        for point, place in outputs:
            with code.when(point.guards[0].holds):
                for dot, array in arrays.items():
                    terms = [(code.get(array, place + warp * count),) for warp in range(schedule.warps)]
                    publish(point, dot, merge_all(SUM, terms))
                point.store(self.product.kernel.stores)

"""Computes a product's activations once for a block, into shared memory."""

import itertools
from collections.abc import Callable, Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, ceil_div
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.kernel.products import Product
from meshfuse.kernel.scalars import TRUE, Load
from meshfuse.loops.accumulate import Accumulator, publish, state_of
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point
from meshfuse.loops.positions import dividing
from meshfuse.loops.row_passes import Pass
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.fragments import is_settled, loads_in
from meshfuse.targets.cuda.machine import RUN, VECTOR_BYTES, WARP
from meshfuse.targets.cuda.schedules import Skinny
from meshfuse.targets.cuda.threads import across_team
from meshfuse.targets.cuda.walks import Walk

_VECTORS_IN_FLIGHT = 8  # per thread
_MOST_HELD = 2  # vectors per thread whose loads are made ahead of the reductions
_BANK_BYTES = 128


def team_for_rows(schedule: Skinny) -> int:
    """How many threads take one row of activations. It is the width of the block."""
    return WARP * max(schedule.warps >> (schedule.rows - 1).bit_length(), 1)


def pitch_of(product: Product) -> Size:
    """Elements from one staged row to the next, which put neighbouring rows in different banks."""
    per_line = _BANK_BYTES // product.dtype.itemsize
    return ceil_div(extent_of(product.depth), per_line) * per_line + per_line // 2


class Prologue:
    def __init__(self, code: CudaCode, product: Product, schedule: Skinny, row_at: Callable[[Value], Point]) -> None:
        """`row_at` gives the point at one row of the block's tile. Settled loads start here."""
        self.code, self.product, self.row_at = code, product, row_at
        self.rows, self.team = schedule.rows, team_for_rows(schedule)
        self.teams = schedule.warps * WARP // self.team
        self.slot = Axis("staged_row", schedule.rows)
        offset = self.slot * pitch_of(product) + flat_position(product.depth)
        #: What stands for each activation afterwards, at a point that has a `slot`.
        self.staged = {
            x: Load(code.shared_buffer(f"activations{number}", x.dtype, self.rows * pitch_of(product)), offset, TRUE)
            for number, x in enumerate(product.activations)
        }
        stores = tuple(Store(at.buffer, offset, x, frozenset(product.depth)) for x, at in self.staged.items())
        self.staging = Kernel(product.depth, product.depth, stores)
        self._held: tuple[Walk, list[Point]] | None = None
        walk = self._walk(self.staging, self._row(code.y))
        items = ceil_div(walk.most, self.team)
        if self.rows <= self.teams and isinstance(items, int) and items <= _MOST_HELD:
            self._held = walk, walk.all_points(items)
            self._load_held(lambda load: is_settled(code, [load]))

    def run(self) -> None:
        code = self.code
        if self._held:
            walk, points = self._held
            self._load_held(lambda load: True)
            self._reduce(walk.row)
            self._store(points, code.y)
        else:
            with code.loop(0, ceil_div(self.rows, self.teams)) as turn:
                slot = stepped(code.y, turn, self.teams)
                row = self._row(slot)
                self._reduce(row)
                for points, _ in self._walk(self.staging, row).batches(_VECTORS_IN_FLIGHT // 2):
                    self._store(points, slot)
        code.barrier()

    def _row(self, slot: Value) -> Point:
        """A team with no row of its own repeats the last, since it must take part in the barriers."""
        if self.rows % self.teams:
            slot = slot.map(P.minimum, self.rows - 1)
        row = self.row_at(slot)
        return Point(self.code, row.positions, {**row.counters, self.slot: slot})

    def _walk(self, kernel: Kernel, row: Point) -> Walk:
        widest = VECTOR_BYTES // self.product.dtype.itemsize
        if kernel is self.staging and len(kernel.stores) > 1:  # each thread has several activations at a position
            widest = RUN
        return Walk(kernel, row, dividing(widest, kernel.axes[-1].extent), self.code.x, self.team)

    def _load_held(self, is_wanted: Callable[[Load], bool]) -> None:
        assert self._held
        for point, load in itertools.product(self._held[1], filter(is_wanted, loads_in(self.product.activations))):
            point.value(load)

    def _reduce(self, row: Point) -> None:
        for kernel in self.product.prologue:
            walk = self._walk(kernel, row)
            for stage in sorted({reduction.stage for reduction in kernel.row_reductions}):
                reductions = [reduction for reduction in kernel.row_reductions if reduction.stage == stage]
                totals = [Accumulator(self.code, reduction, 1) for reduction in reductions]
                for total in totals:
                    total.clear()
                for points, _ in walk.batches(_VECTORS_IN_FLIGHT):
                    Pass(reductions).visit(points)
                    for total in totals:
                        total.add(state_of(total.reduction, points, across_lanes=True))
                states = across_team(self.code, {total.reduction: total.get() for total in totals}, self.team)
                for reduction, state in states.items():
                    publish(row, reduction, state)

    def _store(self, points: Sequence[Point], slot: Value) -> None:
        for point in points:
            for load in loads_in(self.product.activations):
                point.value(load)
        for point in points:
            point.store(self.staging.stores, only_if=slot < self.rows if self.rows % self.teams else None)

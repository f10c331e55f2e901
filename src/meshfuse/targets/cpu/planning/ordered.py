"""Schedules for scans, selections, segments and accumulations."""

from collections.abc import Iterator

from meshfuse.graph.symbolic import ceil_div, leaves_of, power_of_two
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import looked_up_in
from meshfuse.kernel.selection import Selection
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.cpu.planning.measures import (
    fills_vectors_along_rows,
    non_temporal_and_peeled,
    pieces_for,
    room_for,
)
from meshfuse.targets.cpu.schedules import Columns, InTurn, Map, Network, Rows
from meshfuse.targets.plan import Plan

SHORTEST_CUT_SCAN = 1 << 16  # elements of a row that repay reading it twice
SCANNED_PIECE = 1 << 14  # elements
NARROWEST_TILE = 4 * WIDEST_VECTOR  # columns; a narrower tile would share lines of the cache with its neighbours


def scans(cpu: Cpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    if fills_vectors_along_rows(kernel):
        non_temporal, is_peeled = non_temporal_and_peeled(cpu, kernel, plan)
        # Peeling would visit the head of a row last.
        yield plan.then(kernel, Rows(room_for(cpu, kernel, plan), non_temporal and not is_peeled))
    else:
        yield plan.then(kernel, Columns(width=_tile_width(cpu, kernel, plan)))


def _tile_width(cpu: Cpu, kernel: Kernel, plan: Plan) -> int:
    share = ceil_div(plan.extent(kernel.parallel), cpu.threads)
    return min(max(power_of_two(share), NARROWEST_TILE), cpu.processor.column_tile)


def scanned_piece(cpu: Cpu, kernel: Kernel, plan: Plan) -> int | None:
    tasks = plan.extent(kernel.parallel)
    if not fills_vectors_along_rows(kernel):
        tasks = plan.extent(kernel.parallel[:-1]) * ceil_div(plan.extent(kernel.parallel[-1:]), NARROWEST_TILE)
    is_cut = 2 * tasks <= cpu.threads and plan.extent(kernel.reduced) >= SHORTEST_CUT_SCAN
    return SCANNED_PIECE if is_cut else None


def selection(cpu: Cpu, selection: Selection, plan: Plan) -> Iterator[Plan]:
    capacity, kept = (
        max(power_of_two(plan.size(n)), cpu.processor.lanes) for n in (selection.length, selection.needed)
    )
    yield plan.then(selection.kernel, Network(capacity, kept, room_for(cpu, selection.source, plan)))


def segments(kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    yield plan.then(kernel, Map(0 if kernel.has_ranges_by_lane else 1, non_temporal=False))


def accumulation(cpu: Cpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    (store,) = kernel.stores
    indices = looked_up_in(store.offset)
    inner = kernel.axes[-1] if kernel.axes else None
    has_vectors = inner in leaves_of(store.offset) and not any(inner in index.value.axes for index in indices)
    tasks = plan.extent([axis for axis in kernel.axes[:-1] if axis not in kernel.colliding])
    # Skipping a single number would cost as much as adding it.
    if has_vectors and indices and (ranges := pieces_for(cpu, kernel, plan, tasks)) > 1:
        yield plan.then(kernel, InTurn(has_vectors, ranges), tuned=["ranges"])
    yield plan.then(kernel, InTurn(has_vectors, 1))

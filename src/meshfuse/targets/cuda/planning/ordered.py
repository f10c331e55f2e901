"""Schedules for scans, selections, segments and accumulations."""

import math
from collections.abc import Iterator

from meshfuse.graph.combiners import merges_atomically
from meshfuse.graph.symbolic import power_of_two
from meshfuse.kernel.ir import Kernel, extent_of, stride_along
from meshfuse.kernel.selection import Selection
from meshfuse.loops.positions import dividing
from meshfuse.loops.row_passes import merge_passes
from meshfuse.targets.cuda.machine import VECTOR_BYTES, WARP, Gpu
from meshfuse.targets.cuda.planning.measures import has_fixed_rows, unroll_for, widest_lanes
from meshfuse.targets.cuda.planning.rows import in_registers, in_shared_memory, others_in_registers
from meshfuse.targets.cuda.schedules import BLOCK, LARGEST_TEAM, Columns, InTurn, Map, Network, Residence, Rows
from meshfuse.targets.plan import Plan

SCANNED_PIECE = 8 * 1024  # elements of a row, which one block holds in registers
SHORTEST_CUT_ROW = 4 * SCANNED_PIECE  # a block scans a shorter one in the time of the two further launches
SHORTEST_COLUMN_PIECE = 32  # positions
BUSY_THREADS = 512  # in each SM, which with a few loads each cover the latency of memory
HELD_KEYS = 16  # per thread; twice as many where most of them are dropped at once
FEWEST_HELD_KEYS = 4  # per thread, where there are too few rows to keep the GPU busy


def scans(gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    """A team's size is always fixed, since the code names each of its warps."""
    lanes = dividing(widest_lanes(kernel), kernel.axes[-1].extent)
    if not kernel.reduces_innermost:
        across = min(max(power_of_two(plan.extent(kernel.parallel) // lanes), WARP), BLOCK // 2)
        yield plan.then(merge_passes(kernel), Columns(lanes, 2 * unroll_for(kernel, lanes), across, down=1))
        return
    if has_fixed_rows(kernel) and (schedule := in_registers(gpu, kernel, plan)):
        yield plan.then(kernel, schedule)
    merged, unroll = merge_passes(kernel), unroll_for(kernel, lanes)
    team = WARP if plan.extent(merged.reduced) <= 4 * WARP * lanes * unroll and merged.parallel else BLOCK
    if team == BLOCK and (schedule := in_shared_memory(gpu, merged, plan)):
        yield plan.then(merged, schedule, tuned=["items"])
    yield plan.then(merged, Rows(lanes, Residence.GLOBAL, team, 0, max(BLOCK // 2 // team, 1), unroll=unroll))
    if has_fixed_rows(kernel):
        yield from (plan.then(kernel, other) for other in others_in_registers(kernel, plan, guess=None))


def scanned_piece(gpu: Gpu, kernel: Kernel, plan: Plan) -> int | None:
    rows, length = plan.extent(kernel.parallel), plan.extent(kernel.reduced)
    if kernel.reduces_innermost:
        return SCANNED_PIECE if rows < gpu.multiprocessors and length >= SHORTEST_CUT_ROW else None
    threads = max(rows // dividing(widest_lanes(kernel), kernel.axes[-1].extent), 1)
    pieces = gpu.multiprocessors * BUSY_THREADS // threads
    # One thread scans the totals of a column's pieces, so they are no more than a piece is long.
    piece = max(power_of_two(length // max(2 * pieces, 1)), power_of_two(math.isqrt(length)), SHORTEST_COLUMN_PIECE)
    return piece if pieces > 2 and length >= 4 * piece else None


def selection(gpu: Gpu, selection: Selection, plan: Plan) -> Iterator[Plan]:
    kernel, source = selection.kernel, selection.source
    capacity, kept = (power_of_two(plan.size(size)) for size in (selection.length, selection.needed))
    held = min(capacity, HELD_KEYS * (2 if 2 * kept <= HELD_KEYS and len(selection.buffers) == 1 else 1))
    rows = math.inf if plan.is_dynamic else plan.extent(kernel.parallel)
    while (
        held > FEWEST_HELD_KEYS
        and capacity // held < LARGEST_TEAM
        and rows * capacity < held * gpu.multiprocessors * BLOCK
    ):
        held //= 2
    team, sizes = capacity // held, [x.dtype.itemsize for x in source.loads if source.axes[-1] in x.axes]
    lanes = dividing(min(VECTOR_BYTES // min(sizes, default=4), held), source.axes[-1].extent)
    result_lanes = min(widest_lanes(selection.result(0)), max(kept // team, 1))
    result_lanes = dividing(result_lanes, extent_of(kernel.reduced[-1:]))
    yield plan.then(kernel, Network(lanes, held, team, kept, max(BLOCK // 2 // team, 1), result_lanes))


def segments(kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    lanes = 1 if kernel.has_ranges_by_lane else dividing(widest_lanes(kernel), kernel.axes[-1].extent)
    yield plan.then(kernel, Map(lanes, 1, BLOCK // 2))


def accumulation(kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    (store,) = kernel.stores
    assert store.accumulation
    if kernel.colliding and merges_atomically(store.accumulation.combiner, store.buffer.dtype):
        yield plan.then(kernel, InTurn(1, is_atomic=True))
    is_dense = kernel.axes and stride_along(store, kernel.axes[-1]) == 1
    yield plan.then(kernel, InTurn(dividing(widest_lanes(kernel), kernel.axes[-1].extent) if is_dense else 1))

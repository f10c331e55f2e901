"""Schedules for kernels that reduce both ways, as the backward pass of a norm does."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from meshfuse.graph.symbolic import ceil_div, power_of_two
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import carry_columns
from meshfuse.loops.networks import halvings
from meshfuse.loops.positions import dividing
from meshfuse.targets.cuda.machine import WARP, Gpu
from meshfuse.targets.cuda.planning.measures import (
    COLUMN_STATE_BYTES,
    LINE_ELEMENTS,
    filling_waves,
    has_fixed_rows,
    instructions,
    state_bytes,
    team_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import BLOCK, LARGEST_TEAM, Residence, Rows
from meshfuse.targets.cuda.staging import dense_accesses
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.splitting import scattered_axes

CARRIED_BYTES = 192  # per thread, in registers
TIGHT_BYTES = 128  # the same, in a team so large that a thread has only 128 registers
LIGHT_BYTES = 96  # the same, where an SM is to hold twice the threads
ROOMY_THREADS = 768  # of an SM, that leave each enough registers for those bytes and its work
MOST_INSTRUCTIONS = 40  # for an element, with which the values of two vectors still fit the registers
FEWEST_ELEMENTS = 8  # per thread, to repay its part in merging a row's states
LONE_ELEMENTS = 4  # per thread, in a row with no vectors, where each takes an address of its own
MOST_ELEMENTS = 32  # per thread, in registers
SHORTEST_PEELED_ROW = 6  # whole vectors, for each lane that a vector would have without peeling
FEWEST_ROWS = 16  # of a sheet, that repay one more set of partial sums
SECTOR_ELEMENTS = LINE_ELEMENTS // 4
WIDE_ENOUGH = 4  # lanes, with which peeling gains nothing


@dataclass(frozen=True)
class _Shape:
    lanes: int
    peels: bool
    items: int  # vectors per thread
    block: int  # threads, unless a team has more
    sm_threads: int


def candidates(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    lanes, peels = _carried_lanes(kernel)
    if lanes > WIDE_ENOUGH and not peels and lanes * state_bytes(kernel.column_reductions) > COLUMN_STATE_BYTES:
        lanes = WIDE_ENOUGH
    vectors, vector_bytes = plan.extent(kernel.reduced) // lanes, lanes * state_bytes(kernel.column_reductions)
    items = max(power_of_two(ceil_div(vectors, LARGEST_TEAM)), FEWEST_ELEMENTS // lanes)
    if takes_lone_elements := _suits_lone_elements(kernel, lanes, vectors):
        items = LONE_ELEMENTS
    if peels and 2 * vector_bytes < CARRIED_BYTES and (vectors > 2 * lanes or not has_fixed_rows(kernel)):
        items = max(items, 2)  # every thread also does the work of one peeled element
    if not _fits(kernel, plan, lanes, items) or scattered_axes(kernel, plan) or not kernel.reduces_innermost:
        return
    if _has_ragged_rows_far_apart(kernel, plan, lanes):
        yield planner.columns_apart(kernel, plan)
    if takes_lone_elements:
        yield _carried(planner, gpu, kernel, plan, _Shape(lanes, peels, items, BLOCK, 2 * LARGEST_TEAM))
    # With two vectors to a thread, a row that would take two warps needs no barrier.
    fits_a_warp = has_fixed_rows(kernel) and WARP < vectors <= 2 * WARP and _fits(kernel, plan, lanes, 2)
    fits_a_warp &= instructions(kernel) <= 2 * MOST_INSTRUCTIONS
    if items == 1 and (fits_a_warp or _merges_much(kernel, vectors, vector_bytes)):
        items = 2
    is_light = not peels and (items == 1 or (items * lanes <= FEWEST_ELEMENTS and items * vector_bytes <= LIGHT_BYTES))
    team = team_for(max(vectors, 1), items)
    is_light &= vector_bytes < LIGHT_BYTES or team << (LARGEST_TEAM // team).bit_length() <= ROOMY_THREADS
    is_light &= team > WARP or instructions(kernel) < MOST_INSTRUCTIONS // 2
    if team > ROOMY_THREADS // 2 and items * vector_bytes > TIGHT_BYTES:
        return
    # A block that shares its SM keeps no loads for the next turn, which costly work has no registers for.
    block = BLOCK if fits_a_warp and instructions(kernel) > MOST_INSTRUCTIONS else LARGEST_TEAM
    yield _carried(planner, gpu, kernel, plan, _Shape(lanes, peels, items, block, (1 + is_light) * LARGEST_TEAM))

    widths, counts = [lanes] if peels else halvings(lanes), (items, 2 * items, max(items // 2, 1))
    for width, block, count in itertools.product(widths, (LARGEST_TEAM, BLOCK), counts):
        if _fits(kernel, plan, width, count):
            for sm_threads in (LARGEST_TEAM, 2 * LARGEST_TEAM):
                yield _carried(planner, gpu, kernel, plan, _Shape(width, peels, count, block, sm_threads))


def _has_ragged_rows_far_apart(kernel: Kernel, plan: Plan, lanes: int) -> bool:
    """Whether a block, which takes the rows of one sheet, would read scraps of memory that do not fill its sectors."""
    length = plan.extent(kernel.reduced)
    fills_sectors = length >= LINE_ELEMENTS or (length > SECTOR_ELEMENTS and length % SECTOR_ELEMENTS == 0)
    return kernel.parallel[-1] in kernel.sheets and has_fixed_rows(kernel) and (lanes == 1 or not fills_sectors)


def _suits_lone_elements(kernel: Kernel, lanes: int, vectors: int) -> bool:
    """Whether rows that have no vectors are cheap to compute, and short enough for a warp."""
    is_short = has_fixed_rows(kernel) and vectors <= LONE_ELEMENTS * WARP
    return lanes == 1 and is_short and instructions(kernel) <= MOST_INSTRUCTIONS


def _merges_much(kernel: Kernel, vectors: int, vector_bytes: int) -> bool:
    """Whether half the threads, with two vectors each, gain more in merging a row's states than they lose."""
    has_room = vector_bytes < LIGHT_BYTES and instructions(kernel) <= MOST_INSTRUCTIONS
    idles_no_more = has_fixed_rows(kernel) and vectors > WARP and 2 * team_for(vectors, 2) == team_for(vectors, 1)
    return len(kernel.row_reductions) > 1 and has_room and idles_no_more


def _fits(kernel: Kernel, plan: Plan, lanes: int, items: int) -> bool:
    vector_bytes = lanes * state_bytes(kernel.column_reductions)
    fits_registers = items * lanes <= MOST_ELEMENTS and items * vector_bytes <= CARRIED_BYTES
    fits_block = plan.extent(kernel.reduced) // lanes <= items * LARGEST_TEAM
    return fits_registers and fits_block and vector_bytes <= COLUMN_STATE_BYTES


def _carried(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, shape: _Shape) -> Plan:
    lanes, peels, items = shape.lanes, shape.peels, shape.items
    rows, vectors = plan.extent(kernel.down), plan.extent(kernel.reduced) // lanes
    team = max(team_for(max(vectors, 1), items), 2 * lanes if peels else 1)
    rows_per_block = 1 << (max(shape.block // team, 1).bit_length() - 1)
    resident = shape.sm_threads // (team * rows_per_block)
    blocks_per_sm = resident if has_fixed_rows(kernel) else min(resident, 2)
    period = lanes if peels else 1  # the same number of blocks takes the rows of each alignment
    groups = min(gpu.multiprocessors * resident // period, ceil_div(rows, rows_per_block * period))
    if kernel.sheets:
        filling = filling_waves(max(plan.extent(kernel.sheets), 1), gpu.multiprocessors * resident)
        groups = min(filling, rows // max(rows_per_block, FEWEST_ROWS))
    plan, tuned_groups = plan.tuned("carriers", max(groups, 1))
    carriers = tuned_groups * period
    items = ceil_div(max(vectors, 1), team) if has_fixed_rows(kernel) else items
    layout = team, items, rows_per_block, peels
    schedule = Rows(lanes, Residence.REGISTERS, *layout, carriers=carriers, blocks_per_sm=blocks_per_sm)
    split = carry_columns(kernel, carriers, plan.prefix)
    tuned = () if has_fixed_rows(kernel) else ("team", "rows_per_block")
    return planner.after_pieces(split, plan.then(split.partial, schedule, tuned))


def _carried_lanes(kernel: Kernel) -> tuple[int, bool]:
    """The width of a row's vectors, and whether it is peeled. That takes rows that lie end to end."""
    widest, length = widest_lanes(kernel), kernel.axes[-1].extent
    lanes = dividing(widest, length)
    is_long = not isinstance(length, int) or length >= SHORTEST_PEELED_ROW * widest * lanes
    is_dense = len(kernel.reduced) == 1 and not kernel.sheets and kernel.leading_access in dense_accesses(kernel)
    return (widest, True) if lanes < min(widest, WIDE_ENOUGH) and is_long and is_dense else (lanes, False)

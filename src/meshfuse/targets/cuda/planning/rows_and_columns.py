"""Schedules for kernels that reduce both ways, as the backward pass of a norm does."""

from functools import partial

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import carry_columns
from meshfuse.targets.cuda.planning.measures import (
    COLUMN_STATE_BYTES,
    ceil_div,
    dividing,
    has_fixed_rows,
    power_of_two,
    state_bytes,
    team_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import LARGEST_TEAM, Gpu, Residence, Rows
from meshfuse.targets.cuda.staging import dense_accesses
from meshfuse.targets.splitting import Planner, plan_after_pieces, plan_separately, scattered_axes
from meshfuse.targets.target import Plan

CARRIED_BYTES = 192  # per thread, in registers
LIGHT_BYTES = 96  # the same, where an SM is to hold twice the threads
WIDE_ENOUGH = 4  # lanes, with which peeling gains nothing


def plan_rows_and_columns(gpu: Gpu, kernel: Kernel, plan: Plan, planner: Planner) -> None:
    lanes, peels = _carried_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = lanes * state_bytes(kernel.column_reductions)
    items = max(power_of_two(ceil_div(vectors, LARGEST_TEAM)), 8 // lanes)
    if peels and 2 * vector_bytes < CARRIED_BYTES and (vectors > 2 * lanes or not has_fixed_rows(kernel)):
        items = max(items, 2)  # every thread also does the work of one peeled element
    fits = items * lanes <= 32 and vector_bytes <= COLUMN_STATE_BYTES and items * vector_bytes <= CARRIED_BYTES
    if not fits or scattered_axes(kernel, plan) or not kernel.reduces_innermost:
        plan_separately(kernel, plan, planner)
        return
    team = max(team_for(max(vectors, 1), items), 2 * lanes if peels else 1)
    rows_per_block = 1 << ((LARGEST_TEAM // team).bit_length() - 1)
    is_light = not peels and (items == 1 or (items * lanes <= 8 and items * vector_bytes <= LIGHT_BYTES))
    resident = 2 * LARGEST_TEAM // (team * rows_per_block) if is_light else 1
    blocks_per_sm = resident if has_fixed_rows(kernel) else min(resident, 2)
    period = lanes if peels else 1  # the same number of blocks takes the rows of each alignment
    groups = min(gpu.multiprocessors * resident // period, ceil_div(rows, rows_per_block * period))
    carriers = plan.tuned("carriers", max(groups, 1)) * period
    tuned = partial(plan.tuned, is_constant=has_fixed_rows(kernel))
    items = ceil_div(max(vectors, 1), team) if has_fixed_rows(kernel) else items
    shape = tuned("team", team), items, tuned("rows", rows_per_block), peels
    split = carry_columns(kernel, carriers, plan.prefix)
    plan.add(split.partial, Rows(lanes, Residence.REGISTERS, *shape, carriers=carriers, blocks_per_sm=blocks_per_sm))
    plan_after_pieces(split, plan, planner)


def _carried_lanes(kernel: Kernel) -> tuple[int, bool]:
    """The width of a row's vectors, and whether it is peeled. That takes rows that lie end to end."""
    widest, length = widest_lanes(kernel), kernel.axes[-1].extent
    lanes = dividing(widest, length)
    is_long = not isinstance(length, int) or length >= 6 * widest * lanes
    is_dense = len(kernel.reduced) == 1 and kernel.leading_access in dense_accesses(kernel)
    return (widest, True) if lanes < min(widest, WIDE_ENOUGH) and is_long and is_dense else (lanes, False)

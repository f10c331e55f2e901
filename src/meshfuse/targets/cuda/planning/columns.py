"""Schedules for reductions along outer axes, where vectors run across neighbouring results."""

from meshfuse.graph.symbolic import Size
from meshfuse.kernel.ir import Kernel, extent_of, stride_along
from meshfuse.kernel.split import split_rows
from meshfuse.loops.row_passes import passes_of
from meshfuse.targets.cuda.planning.measures import (
    BLOCKS_PER_SM,
    COLUMN_STATE_BYTES,
    SHORTEST_PIECE,
    ceil_div,
    dividing,
    loaded_bytes,
    power_of_two,
    state_bytes,
    unroll_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import (
    BLOCK,
    LARGEST_TEAM,
    WARP,
    Columns,
    Gpu,
)
from meshfuse.targets.splitting import (
    Planner,
    plan_after_pieces,
    widened_columns,
)
from meshfuse.targets.target import Plan

HELD_BYTES = 128  # of a column, per thread, in registers


def columns_in_registers(gpu: Gpu, kernel: Kernel) -> Columns | None:
    """For short columns that are read more than once. Narrow vectors leave room for many of them in a thread."""
    length = extent_of(kernel.reduced)
    if not isinstance(length, int) or kernel.reduces_innermost or len(passes_of(kernel)) == 1:
        return None
    load_bytes = loaded_bytes(kernel) or 1
    widest = dividing(widest_lanes(kernel), _contiguous_columns(kernel))
    lanes = max(widest // 4, min(widest, 2))
    down = power_of_two(ceil_div(length, max(min(HELD_BYTES // (lanes * load_bytes), 32), 1)))
    if down > 32:
        return None
    across = max(min(WARP, LARGEST_TEAM // down), BLOCK // 2 // down)
    if down > 1 and across * down * lanes * state_bytes(kernel.reductions) > gpu.shared_bytes:
        return None
    return Columns(lanes, ceil_div(length, down), across, down, in_registers=True)


def plan_columns(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool, planner: Planner) -> None:
    kernel, kept = widened_columns(kernel, plan, widest_lanes(kernel)) if may_split else (kernel, ())
    first = split_rows(kernel, 1, kept, plan.prefix).partial if kept else kernel
    lanes = dividing(widest_lanes(first), _contiguous_columns(first))
    while lanes > 1 and state_bytes(first.reductions) * lanes > COLUMN_STATE_BYTES:
        lanes //= 2
    vectors, length = plan.extent(first.parallel) // lanes, plan.extent(first.reduced)
    across = min(power_of_two(vectors), max(WARP, BLOCK // power_of_two(ceil_div(length, SHORTEST_PIECE))))

    def is_too_wide(across: int) -> bool:
        wastes_threads = -vectors % across * 8 > vectors
        return wastes_threads or (not may_split and vectors < across * gpu.multiprocessors)

    while across > (8 if lanes > 2 else 16) and is_too_wide(across):
        across //= 2
    down = min(BLOCK // across, power_of_two(length))
    # Where blocks need many registers there are fewer, each with more loads in flight.
    is_heavy = state_bytes(first.reductions) * lanes > 32
    blocks_per_sm = BLOCKS_PER_SM // 2 if is_heavy else BLOCKS_PER_SM
    tiles, slots = ceil_div(vectors, across), gpu.multiprocessors * blocks_per_sm
    pieces = _filling_waves(tiles, slots) if kept or (may_split and 2 * tiles <= slots) else 1
    pieces = max(min(pieces, length // (down * SHORTEST_PIECE)), 1)
    unroll = unroll_for(first, lanes) * (2 if is_heavy and (pieces > 1 or kept) and lanes > 2 else 1)
    shape = lanes, unroll, plan.tuned("across", across), plan.tuned("down", down)
    if pieces == 1 and not kept:
        plan.add(kernel, Columns(*shape))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    plan.add(split.partial, Columns(*shape, size, blocks_per_sm))
    plan_after_pieces(split, plan, planner)


def _contiguous_columns(kernel: Kernel) -> Size:
    run = kernel.axes[-1:]
    for axis in reversed(kernel.axes[:-1]):
        if axis in kernel.reduced or any(
            stride_along(access, axis) != extent_of(run) for access in kernel.dominant_accesses
        ):
            break
        run = (axis, *run)
    return extent_of(run)


def _filling_waves(tiles: int, slots: int) -> int:
    """The fewest pieces to a tile that leave few of the GPU's slots empty in the last wave of blocks."""
    choices = [max(waves * slots // tiles, 1) for waves in (1, 2, 3)]
    return max(choices, key=lambda pieces: min(pieces * tiles / (ceil_div(pieces * tiles, slots) * slots), 0.85))

"""Chooses a CUDA schedule for a kernel and the sizes of one call, by heuristics alone."""

from functools import partial

from meshfuse.graph.symbolic import Size, is_multiple
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.passes import merge_passes, passes_of, worth_keeping_on_chip
from meshfuse.kernel.scalars import Load, Reduction
from meshfuse.kernel.split import carry_columns, split_rows
from meshfuse.kernel.tiles import crosswise_axes
from meshfuse.targets.cuda.schedules import (
    LARGEST_CLUSTER,
    LARGEST_TEAM,
    VECTOR_BYTES,
    WARP,
    Columns,
    Gpu,
    Home,
    Map,
    Rows,
    Tiles,
    leading_access,
)
from meshfuse.targets.splitting import plan_after_pieces, plan_separately, scattered_axes
from meshfuse.targets.target import Plan

BLOCK = 256
VECTORS_IN_FLIGHT = 4  # per thread, which with a half-full SM covers the latency of memory
ROW_BYTES_PER_BLOCK = 64 * 1024  # so that an SM holds several blocks, and one loads while another computes
BLOCKS_PER_SM = 4
SHORTEST_PIECE = 8  # vectors per thread, below which a second launch costs more than it gains
COLUMN_STATE_BYTES = 128  # per thread and vector; they pass through shared memory
CARRIED_BYTES = 192  # per thread, in registers


def widest_lanes(kernel: Kernel) -> int:
    """The narrowest tensor gets 16-byte accesses, as long as the widest needs no more than two."""
    sizes = [access.buffer.dtype.itemsize for access in kernel.streams]
    return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes), 16 if max(sizes) == 1 else 8)


def plan_kernel(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool = True) -> None:
    if not kernel.reduced:
        plan.add(kernel, _map(gpu, kernel, plan))
    elif kernel.column_reductions:
        _plan_rows_and_columns(gpu, kernel, plan)
    elif kernel.reduces_innermost and not (may_split and scattered_axes(kernel, plan)):
        _plan_rows(gpu, kernel, plan, may_split)
    else:
        _plan_columns(gpu, merge_passes(kernel), plan, may_split)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _dividing(lanes: int, extent: Size) -> int:
    while not is_multiple(extent, lanes):
        lanes //= 2
    return lanes


def _loads_per_vector(kernel: Kernel, lanes: int) -> int:
    """In 16-byte accesses."""
    element_bytes = sum(access.buffer.dtype.itemsize for access in kernel.streams if isinstance(access, Load))
    return max(_ceil_div(element_bytes * lanes, VECTOR_BYTES), 1)


def _in_flight(lanes: int) -> int:
    return VECTORS_IN_FLIGHT if lanes > 2 else 2 * VECTORS_IN_FLIGHT


def _unroll(kernel: Kernel, lanes: int) -> int:
    return _in_flight(lanes) // (1 if _loads_per_vector(kernel, lanes) <= 2 else 2)


def _state_bytes(reductions: list[Reduction]) -> int:
    return sum(dtype.itemsize for reduction in reductions for dtype in reduction.dtypes)


def _has_fixed_rows(kernel: Kernel) -> bool:
    return all(isinstance(axis.extent, int) for axis in kernel.reduced)


def _map(gpu: Gpu, kernel: Kernel, plan: Plan) -> Map | Tiles:
    if not kernel.axes:
        return Map(1, 1, WARP)
    lanes = widest_lanes(kernel)
    if across := crosswise_axes(kernel):
        return Tiles(min(lanes, 8), across, (8, 16))
    is_large = plan.is_dynamic or plan.extent(kernel.axes) >= lanes * BLOCK * gpu.multiprocessors * 16
    return Map(lanes, 2 if is_large and _loads_per_vector(kernel, lanes) == 1 else 1, BLOCK)


def _row_lanes(kernel: Kernel) -> tuple[int, bool]:
    """The width of a row's vectors, and whether it takes peeling to align them."""
    lanes, inner, leading = widest_lanes(kernel), kernel.axes[-1], leading_access(kernel)
    is_aligned = leading is None or (is_multiple(inner.extent, lanes) and is_multiple(leading.offset - inner, lanes))
    is_long = not isinstance(inner.extent, int) or inner.extent >= 16 * lanes
    if not is_aligned and is_long and len(kernel.reduced) == 1 and not kernel.column_reductions:
        return lanes, True
    return _dividing(lanes, inner.extent), False


def _team_for(vectors: int, items: int) -> int:
    threads = _ceil_div(vectors, items)
    return _power_of_two(threads) if threads <= WARP else _ceil_div(threads, WARP) * WARP


def _in_registers(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), max(plan.extent(kernel.reduced) // lanes, 1)
    most, is_fixed = _in_flight(lanes), _has_fixed_rows(kernel)
    items = max(most // _loads_per_vector(kernel, lanes), 1) if is_fixed else _unroll(kernel, lanes)
    if is_fixed:
        while items > 1 and not plan.is_dynamic and rows * vectors < items * gpu.multiprocessors * LARGEST_TEAM:
            items //= 2
        if lanes > 1:  # neighbouring threads should cover whole 128-byte lines
            items = min(items, max(vectors * lanes // 64, 1))
        while _team_for(vectors, items) > LARGEST_TEAM and items < most:
            items *= 2
    team = max(_team_for(vectors, items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
    if team > LARGEST_TEAM:
        return None
    tuned = partial(plan.tuned, is_constant=is_fixed)
    rows_per_block = tuned("rows", max(BLOCK // 2 // team, 1)) if kernel.parallel else 1
    items = _ceil_div(vectors, team) if is_fixed else items
    return Rows(lanes, Home.REGISTERS, tuned("team", team), items, rows_per_block, peels)


def _in_shared_memory(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping_on_chip(kernel)) * lanes
    cluster = _power_of_two(_ceil_div(vectors * vector_bytes, ROW_BYTES_PER_BLOCK))
    largest = LARGEST_CLUSTER if gpu.has_clusters else 1
    if len(passes_of(kernel)) == 1 or cluster > largest:
        return None
    while cluster < largest and rows * cluster < gpu.multiprocessors and vectors > cluster * 2 * LARGEST_TEAM:
        cluster *= 2
    items = plan.tuned("items", _ceil_div(vectors, cluster * LARGEST_TEAM))
    size = plan.tuned("cluster", cluster) if gpu.has_clusters else 1
    return Rows(lanes, Home.SHARED, LARGEST_TEAM, items, 1, peels, size, unroll=_unroll(kernel, lanes), blocks_per_sm=2)


def _plan_rows(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    if schedule := _in_registers(gpu, kernel, plan):
        plan.add(kernel, schedule)
        return
    kernel = merge_passes(kernel)
    if schedule := _in_shared_memory(gpu, kernel, plan):
        plan.add(kernel, schedule)
        return
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    streamed = partial(Rows, lanes, Home.GLOBAL, items=0, peels=peels, unroll=_unroll(kernel, lanes))
    pieces = min(_ceil_div(gpu.multiprocessors * BLOCKS_PER_SM * 2, rows), vectors // (BLOCK * SHORTEST_PIECE))
    if not may_split or pieces < 2 or rows >= gpu.multiprocessors * 2:
        is_crowded = plan.is_dynamic or rows >= gpu.multiprocessors * BLOCKS_PER_SM
        plan.add(kernel, streamed(team=BLOCK if is_crowded else LARGEST_TEAM))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, (), plan.prefix)
    plan.add(split.partial, streamed(team=BLOCK, pieces=size))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))


def _plan_rows_and_columns(gpu: Gpu, kernel: Kernel, plan: Plan) -> None:
    lanes, _ = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    items = _power_of_two(_ceil_div(vectors, LARGEST_TEAM))
    vector_bytes = lanes * _state_bytes(kernel.column_reductions)
    fits = items <= VECTORS_IN_FLIGHT and vector_bytes <= COLUMN_STATE_BYTES and items * vector_bytes <= CARRIED_BYTES
    if not fits or scattered_axes(kernel, plan) or not kernel.reduces_innermost:
        plan_separately(kernel, plan, partial(plan_kernel, gpu))
        return
    team, blocks_per_sm = _team_for(max(vectors, 1), items), 2 if items == 1 else 1
    rows_per_block = 1 << ((LARGEST_TEAM // team).bit_length() - 1)
    carriers = plan.tuned("carriers", max(min(gpu.multiprocessors * blocks_per_sm, _ceil_div(rows, rows_per_block)), 1))
    tuned = partial(plan.tuned, is_constant=_has_fixed_rows(kernel))
    shape = tuned("team", team), items, tuned("rows", rows_per_block)
    split = carry_columns(kernel, carriers, plan.prefix)
    plan.add(split.partial, Rows(lanes, Home.REGISTERS, *shape, carriers=carriers, blocks_per_sm=blocks_per_sm))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))


def _plan_columns(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    kept = scattered_axes(kernel, plan)
    first = split_rows(kernel, 1, kept, plan.prefix).partial if kept else kernel
    lanes = _dividing(widest_lanes(first), first.axes[-1].extent)
    while lanes > 1 and _state_bytes(first.reductions) * lanes > COLUMN_STATE_BYTES:
        lanes //= 2
    vectors, length = plan.extent(first.parallel) // lanes, plan.extent(first.reduced)
    across = min(_power_of_two(vectors), max(WARP, BLOCK // _power_of_two(_ceil_div(length, SHORTEST_PIECE))))

    def is_too_wide(across: int) -> bool:
        wastes_threads = -vectors % across * 8 > vectors
        return wastes_threads or (not may_split and vectors < across * gpu.multiprocessors)

    while across > (8 if lanes > 2 else 16) and is_too_wide(across):
        across //= 2
    down = min(BLOCK // across, _power_of_two(length))
    pieces = gpu.multiprocessors * BLOCKS_PER_SM // _ceil_div(vectors, across) if may_split else 1
    pieces = max(min(pieces, length // (down * SHORTEST_PIECE)), 1)
    shape = lanes, _unroll(first, lanes), plan.tuned("across", across), plan.tuned("down", down)
    if pieces == 1 and not kept:
        plan.add(kernel, Columns(*shape))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    plan.add(split.partial, Columns(*shape, size))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))

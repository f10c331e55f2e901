"""Chooses a CUDA schedule for a kernel and the sizes of one call, by heuristics alone."""

from functools import partial

from meshfuse.graph.symbolic import Size, is_multiple
from meshfuse.kernel.axes import unroll_tiny_axes
from meshfuse.kernel.ir import Kernel, extent_of, flat_position, stride_along
from meshfuse.kernel.passes import merge_passes, passes_of, worth_keeping_on_chip
from meshfuse.kernel.scalars import Load, Reduction, axes_of
from meshfuse.kernel.split import carry_columns, split_rows
from meshfuse.kernel.tiles import crosswise_accesses, crosswise_axes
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
    SharedTiles,
    Tiles,
    leading_access,
)
from meshfuse.targets.cuda.staging import dense_accesses
from meshfuse.targets.splitting import (
    plan_after_pieces,
    plan_separately,
    plan_transposed,
    scattered_axes,
    widened_columns,
)
from meshfuse.targets.target import Plan

BLOCK = 256
VECTORS_IN_FLIGHT = 4  # per thread, which with a half-full SM covers the latency of memory
ROW_BYTES_PER_BLOCK = 64 * 1024  # so that an SM holds several blocks, and one loads while another computes
BLOCKS_PER_SM = 4
BYTES_PER_BLOCK = 8 * 1024  # with fewer, starting blocks takes longer than moving their data
LONGEST_STAGED_ROW = 256
SHORTEST_PIECE = 8  # vectors per thread, below which a second launch costs more than it gains
COLUMN_STATE_BYTES = 128  # per thread and vector; they pass through shared memory
CARRIED_BYTES = 192  # per thread, in registers


def widest_lanes(kernel: Kernel) -> int:
    """The narrowest tensor gets 16-byte accesses, as long as the widest needs no more than two."""
    sizes = [access.buffer.dtype.itemsize for access in kernel.streams]
    return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes), 16 if max(sizes) == 1 else 8)


def plan_kernel(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool = True) -> None:
    if not (_has_whole_vectors(kernel) and extent_of(kernel.axes[-1:]) in (4, 8)):
        kernel = unroll_tiny_axes(kernel)
    if plan_transposed(kernel, plan, partial(plan_kernel, gpu)):
        return
    if not kernel.reduced:
        plan.add(kernel, _map(gpu, kernel, plan))
    elif kernel.column_reductions:
        _plan_rows_and_columns(gpu, kernel, plan)
    elif kernel.reduces_innermost and not (may_split and scattered_axes(kernel, plan)):
        _plan_rows(gpu, kernel, plan, may_split)
    elif schedule := _columns_in_registers(kernel):
        plan.add(kernel, schedule)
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


def _element_bytes(kernel: Kernel) -> int:
    return sum(access.buffer.dtype.itemsize for access in kernel.streams)


def _in_flight(lanes: int) -> int:
    return VECTORS_IN_FLIGHT if lanes > 2 else 2 * VECTORS_IN_FLIGHT


def _unroll(kernel: Kernel, lanes: int) -> int:
    return _in_flight(lanes) // (1 if _loads_per_vector(kernel, lanes) <= 2 else 2)


def _state_bytes(reductions: list[Reduction]) -> int:
    return sum(dtype.itemsize for reduction in reductions for dtype in reduction.dtypes)


def _has_whole_vectors(kernel: Kernel) -> bool:
    return is_multiple(extent_of(kernel.axes[-1:]), widest_lanes(kernel))


def _has_fixed_rows(kernel: Kernel) -> bool:
    return all(isinstance(axis.extent, int) for axis in kernel.reduced)


def _stored_lanes(kernel: Kernel, lanes: int) -> int:
    """The widest vector that is stored whole. Stored lane by lane, it would leave each warp's writes far apart."""
    inner = kernel.axes[-1]
    for store in kernel.stores:
        is_dense = not axes_of(store.offset - flat_position(kernel.axes))
        if stride_along(store, inner) == 1:
            start = store.offset - (flat_position(kernel.axes) if is_dense else inner)
            lanes = _dividing(lanes if is_dense else _dividing(lanes, inner.extent), start)
    return lanes


def _map(gpu: Gpu, kernel: Kernel, plan: Plan) -> Map | Tiles | SharedTiles:
    if not kernel.axes:
        return Map(1, 1, WARP)
    lanes = widest_lanes(kernel)
    if across := crosswise_axes(kernel):
        aligned = _dividing(_dividing(lanes, kernel.axes[-1].extent), extent_of(across))
        staged_bytes = sum(access.buffer.dtype.itemsize for access in crosswise_accesses(kernel, across))
        if aligned < 4 and staged_bytes <= 16:
            return SharedTiles(across, 64, 4)
        side = min(aligned if aligned >= 4 else lanes, 8)
        return Tiles(side, across, (8, 32) if side == 8 else (16, 16))
    stored = _stored_lanes(kernel, lanes)
    is_large = plan.is_dynamic or plan.extent(kernel.axes) >= lanes * BLOCK * gpu.multiprocessors * 16
    unroll = _power_of_two(_ceil_div(BYTES_PER_BLOCK, _element_bytes(kernel) * stored * BLOCK))
    return Map(stored, min(unroll, max(lanes // stored, 2)) if is_large else 1, BLOCK)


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
        if WARP >= _team_for(vectors, items) >= 8 and -vectors % _team_for(vectors, items) * 4 > vectors:
            items = min(_ceil_div(vectors, _team_for(vectors, items) // 4), most)  # or too many would be idle
        while _team_for(vectors, items) > LARGEST_TEAM and items < most:
            items *= 2
    team = max(_team_for(vectors, items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
    if team > LARGEST_TEAM:
        return None
    tuned = partial(plan.tuned, is_constant=is_fixed)
    enough_rows = _power_of_two(_ceil_div(BYTES_PER_BLOCK, _element_bytes(kernel) * lanes * vectors))
    is_crowded = plan.is_dynamic or rows >= enough_rows * gpu.multiprocessors * BLOCKS_PER_SM
    most_rows = min(max(BLOCK // 2 // team, enough_rows if is_crowded else 1), LARGEST_TEAM // team)
    rows_per_block = tuned("rows", most_rows) if kernel.parallel else 1
    items = _ceil_div(vectors, team) if is_fixed else items
    return Rows(lanes, Home.REGISTERS, tuned("team", team), items, rows_per_block, peels)


def _staged(kernel: Kernel, most_items: int = 32, threads: int = 128) -> Rows | None:
    """For short rows that start misaligned."""
    length, accesses = extent_of(kernel.reduced), dense_accesses(kernel)
    if not isinstance(length, int) or length > LONGEST_STAGED_ROW or _has_whole_vectors(kernel) or not kernel.parallel:
        return None
    if kernel.axes != (*kernel.parallel, *kernel.reduced):
        return None
    widest = widest_lanes(kernel)
    lanes = _dividing(widest, kernel.axes[-1].extent)
    most_items = max(most_items // lanes // _ceil_div(_loads_per_vector(kernel, widest), 2), 1)
    team = _team_for(max(length // lanes, 1), most_items)
    rows = max(threads // team, widest)
    staged_bytes = rows * length * sum(access.buffer.dtype.itemsize for access in accesses)
    if not 0 < staged_bytes <= ROW_BYTES_PER_BLOCK or team * rows > LARGEST_TEAM:
        return None
    return Rows(lanes, Home.REGISTERS, team, _ceil_div(length // lanes, team), rows, staged_lanes=widest)


def _in_shared_memory(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping_on_chip(kernel)) * lanes
    cluster = _power_of_two(_ceil_div(vectors * vector_bytes, ROW_BYTES_PER_BLOCK))
    largest = LARGEST_CLUSTER if gpu.has_clusters else 1
    is_tight = cluster > largest  # so an SM holds half as many blocks, of twice the threads
    if len(passes_of(kernel)) == 1 or vectors * vector_bytes > largest * ROW_BYTES_PER_BLOCK * 11 // 8:
        return None
    cluster, team = min(cluster, largest), LARGEST_TEAM if is_tight else BLOCK
    while cluster < largest and rows * cluster < gpu.multiprocessors and vectors > cluster * 4 * BLOCK:
        cluster *= 2
    return Rows(
        lanes,
        Home.SHARED,
        team,
        plan.tuned("items", _ceil_div(vectors, cluster * team)),
        peels=peels,
        cluster=plan.tuned("cluster", cluster) if gpu.has_clusters else 1,
        unroll=max(_in_flight(lanes) // _power_of_two(_loads_per_vector(kernel, lanes)), 1),
        blocks_per_sm=BLOCKS_PER_SM * BLOCK // team,
        ahead=1,
    )


def _plan_rows(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    if schedule := _staged(kernel) or _in_registers(gpu, kernel, plan):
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
    items = max(_power_of_two(_ceil_div(vectors, LARGEST_TEAM)), 8 // lanes)
    vector_bytes = lanes * _state_bytes(kernel.column_reductions)
    fits = items * lanes <= 32 and vector_bytes <= COLUMN_STATE_BYTES and items * vector_bytes <= CARRIED_BYTES
    if not fits or scattered_axes(kernel, plan) or not kernel.reduces_innermost:
        plan_separately(kernel, plan, partial(plan_kernel, gpu))
        return
    team, blocks_per_sm = _team_for(max(vectors, 1), items), 2 if items * lanes <= 8 else 1
    rows_per_block = 1 << ((LARGEST_TEAM // team).bit_length() - 1)
    carriers = plan.tuned("carriers", max(min(gpu.multiprocessors * blocks_per_sm, _ceil_div(rows, rows_per_block)), 1))
    tuned = partial(plan.tuned, is_constant=_has_fixed_rows(kernel))
    shape = tuned("team", team), items, tuned("rows", rows_per_block)
    split = carry_columns(kernel, carriers, plan.prefix)
    plan.add(
        split.partial, Rows(lanes, Home.REGISTERS, *shape, carriers=carriers, blocks_per_sm=blocks_per_sm, ahead=1)
    )
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))


def _contiguous_columns(kernel: Kernel) -> Size:
    run = kernel.axes[-1:]
    for axis in reversed(kernel.axes[:-1]):
        if axis in kernel.reduced or any(stride_along(access, axis) != extent_of(run) for access in kernel.streams):
            break
        run = (axis, *run)
    return extent_of(run)


def _columns_in_registers(kernel: Kernel, held: int = 128) -> Columns | None:
    """For short columns that are read more than once. Narrow vectors leave room for many of them in a thread."""
    length = extent_of(kernel.reduced)
    if not isinstance(length, int) or kernel.reduces_innermost or len(passes_of(kernel)) == 1:
        return None
    load_bytes = sum(access.buffer.dtype.itemsize for access in kernel.streams if isinstance(access, Load)) or 1
    widest = _dividing(widest_lanes(kernel), _contiguous_columns(kernel))
    lanes = max(widest // 4, min(widest, 2))
    down = _power_of_two(_ceil_div(length, max(min(held // (lanes * load_bytes), 32), 1)))
    if down > 32:
        return None
    across = max(min(WARP, LARGEST_TEAM // down), BLOCK // 2 // down)
    return Columns(lanes, _ceil_div(length, down), across, down, in_registers=True)


def _plan_columns(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    kernel, kept = widened_columns(kernel, plan, widest_lanes(kernel)) if may_split else (kernel, ())
    first = split_rows(kernel, 1, kept, plan.prefix).partial if kept else kernel
    lanes = _dividing(widest_lanes(first), _contiguous_columns(first))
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
    # One wave of blocks. Where they need many registers there are fewer, each with more loads in flight.
    is_heavy = _state_bytes(first.reductions) * lanes > 32
    blocks_per_sm = BLOCKS_PER_SM // 2 if is_heavy else BLOCKS_PER_SM
    pieces = gpu.multiprocessors * blocks_per_sm // _ceil_div(vectors, across) if may_split else 1
    pieces = max(min(pieces, length // (down * SHORTEST_PIECE)), 1)
    unroll = _unroll(first, lanes) * (2 if is_heavy and pieces > 1 and lanes > 2 else 1)
    shape = lanes, unroll, plan.tuned("across", across), plan.tuned("down", down)
    if pieces == 1 and not kept:
        plan.add(kernel, Columns(*shape))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    plan.add(split.partial, Columns(*shape, size, blocks_per_sm))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))

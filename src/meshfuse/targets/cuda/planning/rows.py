"""Schedules for reductions along the innermost axis. A row waits as close to its threads as it fits."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import ceil_div, is_multiple, power_of_two
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.split import split_rows
from meshfuse.loops.positions import dividing
from meshfuse.loops.row_passes import merge_passes, passes_of, worth_keeping_on_chip
from meshfuse.targets.cuda.machine import WARP, Gpu
from meshfuse.targets.cuda.planning.measures import (
    BLOCKS_PER_SM,
    BYTES_PER_BLOCK,
    SHORTEST_PIECE,
    element_bytes,
    has_fixed_rows,
    has_whole_vectors,
    in_flight,
    loads_per_vector,
    merging_bytes,
    team_for,
    unroll_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import BLOCK, LARGEST_TEAM, Residence, Rows
from meshfuse.targets.cuda.staging import dense_accesses
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

ROW_BYTES_PER_BLOCK = 64 * 1024  # so that an SM holds several blocks, and one loads while another computes
MOST_ROW_BYTES_PER_BLOCK = 88 * 1024  # with the states that it merges, a block then still fits every GPU
LONGEST_STAGED_ROW = 256  # elements; in a longer row, peeling the ends costs less than staging all of it
STAGED_ELEMENTS = 32  # per thread, in registers
SHORT_ROW = 16  # vectors; so few leave a team's threads idle if each takes several
LINE_ELEMENTS = 64  # 16-bit elements in a line of the cache
SMALLEST_SHRUNK_TEAM = 8  # threads, which are quartered if over a quarter of a row's last vectors would be missing
SHORTEST_PEELED_ROW = 16  # vectors that repay the work on a row's two ends
CLUSTERED_ITEMS = 4  # vectors per thread, with fewer of which a larger cluster only adds waiting


def candidates(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    if schedule := _staged(kernel):
        yield plan.then(kernel, schedule)
    if schedule := in_registers(gpu, kernel, plan):
        tuned = ("rows_per_block", "team") if kernel.parallel else ("team",)
        yield plan.then(kernel, schedule, () if has_fixed_rows(kernel) else tuned)
    kernel = merge_passes(kernel)
    if schedule := in_shared_memory(gpu, kernel, plan):
        yield plan.then(kernel, schedule, ("team", "items", "cluster") if gpu.has_clusters else ("team", "items"))
    yield from _read_again(planner, gpu, kernel, plan, may_split)


def _read_again(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    schedule = Rows(lanes, Residence.GLOBAL, BLOCK, items=0, peels=peels, unroll=unroll_for(kernel, lanes))
    pieces = min(ceil_div(gpu.multiprocessors * BLOCKS_PER_SM * 2, rows), vectors // (BLOCK * SHORTEST_PIECE))
    if may_split and pieces > 1 and rows < gpu.multiprocessors * 2:
        in_pieces, size = plan.tuned("pieces", pieces)
        split = split_rows(kernel, size, (), plan.prefix)
        yield planner.after_pieces(split, in_pieces.then(split.partial, replace(schedule, pieces=size)))
    is_crowded = plan.is_dynamic or rows >= gpu.multiprocessors * BLOCKS_PER_SM
    yield plan.then(kernel, schedule if is_crowded else replace(schedule, team=LARGEST_TEAM))


def _staged(kernel: Kernel) -> Rows | None:
    """For short rows that start misaligned."""
    length, accesses = extent_of(kernel.reduced), dense_accesses(kernel)
    if not isinstance(length, int) or length > LONGEST_STAGED_ROW or has_whole_vectors(kernel) or not kernel.parallel:
        return None
    if kernel.axes != (*kernel.parallel, *kernel.reduced):
        return None
    widest = widest_lanes(kernel)
    lanes = dividing(widest, kernel.axes[-1].extent)
    most_items = max(STAGED_ELEMENTS // lanes // ceil_div(loads_per_vector(kernel, widest), 2), 1)
    team = team_for(max(length // lanes, 1), most_items)
    rows = max(BLOCK // 2 // team, widest)
    staged_bytes = rows * length * sum(access.buffer.dtype.itemsize for access in accesses)
    if not 0 < staged_bytes <= ROW_BYTES_PER_BLOCK or team * rows > LARGEST_TEAM:
        return None
    return Rows(lanes, Residence.REGISTERS, team, ceil_div(length // lanes, team), rows, staged_lanes=widest)


def in_registers(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), max(plan.extent(kernel.reduced) // lanes, 1)
    most, is_fixed = in_flight(lanes), has_fixed_rows(kernel)
    items = max(most // loads_per_vector(kernel, lanes), 1) if is_fixed else unroll_for(kernel, lanes)
    if not is_fixed and vectors <= SHORT_ROW and loads_per_vector(kernel, lanes) > 1:
        items = 1
    if is_fixed:
        while items > 1 and not plan.is_dynamic and rows * vectors < items * gpu.multiprocessors * LARGEST_TEAM:
            items //= 2
        if lanes > 1:  # neighbouring threads should cover whole lines of the cache
            items = min(items, max(vectors * lanes // LINE_ELEMENTS, 1))
        if (
            WARP >= team_for(vectors, items) >= SMALLEST_SHRUNK_TEAM
            and -vectors % team_for(vectors, items) * 4 > vectors
        ):
            items = min(ceil_div(vectors, team_for(vectors, items) // 4), most)  # or too many would be idle
        while team_for(vectors, items) > LARGEST_TEAM and items < most:
            items *= 2
    team = max(team_for(vectors, items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
    if team > LARGEST_TEAM:
        return None
    enough_rows = power_of_two(ceil_div(BYTES_PER_BLOCK, element_bytes(kernel) * lanes * vectors))
    is_crowded = plan.is_dynamic or rows >= enough_rows * gpu.multiprocessors * BLOCKS_PER_SM
    most_rows = min(max(BLOCK // 2 // team, enough_rows if is_crowded else 1), LARGEST_TEAM // team)
    rows_per_block = most_rows if kernel.parallel else 1
    items = ceil_div(vectors, team) if is_fixed else items
    return Rows(lanes, Residence.REGISTERS, team, items, rows_per_block, peels)


def in_shared_memory(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping_on_chip(kernel)) * lanes
    cluster = power_of_two(ceil_div(vectors * vector_bytes, ROW_BYTES_PER_BLOCK))
    largest = 1 if kernel.prefixes else gpu.largest_cluster
    if len(passes_of(kernel)) == 1 or not vectors or vectors * vector_bytes > largest * MOST_ROW_BYTES_PER_BLOCK:
        return None
    cluster = min(cluster, largest)
    while cluster < largest and rows * cluster < gpu.multiprocessors and vectors > cluster * CLUSTERED_ITEMS * BLOCK:
        cluster *= 2
    # Where shared memory leaves an SM few blocks, they are larger. Large clusters of large blocks start slowly.
    block_bytes = vectors * vector_bytes // cluster
    is_tight = block_bytes > (ROW_BYTES_PER_BLOCK if cluster > 2 else ROW_BYTES_PER_BLOCK * 7 // 8)
    team = LARGEST_TEAM if is_tight else BLOCK
    items = ceil_div(vectors, cluster * team)
    if items * team * vector_bytes + merging_bytes(kernel.reductions) > gpu.shared_bytes:
        return None
    return Rows(
        lanes,
        Residence.SHARED,
        team,
        items,
        peels=peels,
        cluster=cluster,
        unroll=max(in_flight(lanes) // power_of_two(loads_per_vector(kernel, lanes)), 1),
        blocks_per_sm=BLOCKS_PER_SM * BLOCK // (LARGEST_TEAM if plan.is_dynamic else team),
    )


def _row_lanes(kernel: Kernel) -> tuple[int, bool]:
    """The width of a row's vectors, and whether it takes peeling to align them."""
    lanes, inner, leading = widest_lanes(kernel), kernel.axes[-1], kernel.leading_access
    is_aligned = leading is None or (is_multiple(inner.extent, lanes) and is_multiple(leading.offset - inner, lanes))
    is_long = not isinstance(inner.extent, int) or inner.extent >= SHORTEST_PEELED_ROW * lanes
    if not is_aligned and is_long and len(kernel.reduced) == 1 and not kernel.prefixes:  # the ends would come last
        return lanes, True
    return dividing(lanes, inner.extent), False

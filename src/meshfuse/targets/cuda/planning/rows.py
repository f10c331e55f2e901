"""Schedules for reductions along the innermost axis. A row waits as close to its threads as it fits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import ceil_div, is_multiple, power_of_two
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import split_rows
from meshfuse.loops.networks import halvings
from meshfuse.loops.positions import dividing
from meshfuse.loops.row_passes import merge_passes, passes_of, too_costly_to_repeat, worth_keeping_on_chip
from meshfuse.targets.cuda.machine import WARP, Gpu
from meshfuse.targets.cuda.planning.measures import (
    BLOCKS_PER_SM,
    BYTES_PER_BLOCK,
    LINE_ELEMENTS,
    ROW_BYTES_PER_BLOCK,
    SHORTEST_PIECE,
    element_bytes,
    has_fixed_rows,
    in_flight,
    instructions,
    instructions_hidden,
    loads_per_vector,
    merging_bytes,
    team_for,
    unroll_for,
    widest_lanes,
)
from meshfuse.targets.cuda.planning.staged_rows import staged_rows
from meshfuse.targets.cuda.schedules import BLOCK, BLOCK_SIZES, LARGEST_TEAM, Residence, Rows
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner, alternating, scaled

MOST_ROW_BYTES_PER_BLOCK = 88 * 1024  # with the states that it merges, a block then still fits every GPU
SHORT_ROW = 16  # vectors; so few leave a team's threads idle if each takes several
SMALLEST_SHRUNK_TEAM = 8  # threads, which are quartered if over a quarter of a row's last vectors would be missing
SHORTEST_PEELED_ROW = 16  # vectors that repay the work on a row's two ends
CLUSTERED_ITEMS = 4  # vectors per thread, with fewer of which a larger cluster only adds waiting
LONGEST_CACHED_ROW = 256 * 1024  # bytes; with longer ones, the rows in flight no longer fit L2
READING_CLUSTER = 4  # blocks to each of those longer rows
MERGING_STEP = 7  # instructions, for each doubling of a team, with a share of what is done once a row
MOST_BUSY_LOADS = 9  # of 16 bytes, that a thread holds beside the values of a costly function
MOST_BUSY_ITEMS = 7
VERY_COSTLY = 90  # instructions for an element, with which one vector's values fill a thread's registers
SMALLEST_BUSY_TEAM = 4  # threads, whose vectors fill two sectors of memory
HELD_ITEMS = (2, 4, 1, 8)  # vectors per thread that are worth trying, the likeliest first
MOST_HELD_LOADS = 16  # of 16 bytes, which take half of a thread's registers
FULL_SM = 1536  # threads that an SM of every GPU holds


def candidates(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    def held_in_registers(schedule: Rows) -> Plan:
        tuned = ("rows_per_block", "team") if kernel.parallel else ("team",)
        return plan.then(kernel, schedule, () if has_fixed_rows(kernel) else tuned)

    def held_in_shared_memory(schedule: Rows) -> Plan:
        return plan.then(merged, schedule, ("team", "items", "cluster") if gpu.has_clusters else ("team", "items"))

    if may_split and _has_many_odd_runs(kernel, plan):
        split = split_rows(merge_passes(kernel), 1, kernel.reduced[:-1], plan.prefix)
        yield planner.after_pieces(split, next(candidates(planner, gpu, split.partial, plan, may_split=False)))
    if staged := staged_rows(kernel, can_peel=_row_lanes(kernel)[1]):
        yield plan.then(kernel, staged)
    if held := in_registers(gpu, kernel, plan):
        yield held_in_registers(held)
    merged = merge_passes(kernel)
    shared = in_shared_memory(gpu, merged, plan)
    if clustered := _read_again_by_a_cluster(gpu, merged, plan):
        yield plan.then(merged, clustered)
    if shared and _is_quicker_read_again(gpu, merged, plan):
        yield from _read_again(planner, gpu, merged, plan, may_split)
    if shared:
        yield held_in_shared_memory(shared)
    yield from _read_again(planner, gpu, merged, plan, may_split)

    variations = [map(held_in_registers, others_in_registers(kernel, plan, held))]
    if shared and not held:
        variations.append(map(held_in_shared_memory, _others_in_shared_memory(gpu, merged, plan, shared)))
        variations.append(map(held_in_registers, _in_a_clusters_registers(gpu, kernel, plan)))
    others = _others_read_again(planner, gpu, merged, plan, may_split)
    yield from alternating(*variations) if shared else alternating(*variations, others)


def _has_many_odd_runs(kernel: Kernel, plan: Plan) -> bool:
    """Whether a long row lies in runs that are not whole vectors. Taken as rows of their own, they can be peeled."""
    run, widest = kernel.axes[-1].extent, widest_lanes(kernel)
    is_odd = isinstance(run, int) and run >= SHORTEST_PEELED_ROW * widest and 4 * dividing(widest, run) <= widest
    is_long = plan.extent(kernel.reduced) > LARGEST_TEAM * in_flight(1)
    return len(kernel.reduced) > 1 and is_odd and is_long and not kernel.prefixes


def _is_busy(kernel: Kernel) -> bool:
    """Whether arithmetic takes most of the time that memory does, or more."""
    return 4 * instructions(kernel) >= 3 * instructions_hidden(kernel)


def _hides_a_second_reading(kernel: Kernel) -> bool:
    """Whether reading a row again, mostly from L2, would hide behind arithmetic."""
    return not kernel.element_stores and not kernel.prefixes and _is_busy(kernel)


def _stays_in_l2(kernel: Kernel, plan: Plan) -> bool:
    """Whether a row does, with a block to each."""
    return plan.extent(kernel.reduced) * element_bytes(kernel) <= LONGEST_CACHED_ROW


def _is_quicker_read_again(gpu: Gpu, kernel: Kernel, plan: Plan) -> bool:
    """Without shared memory an SM holds more blocks."""
    has_many_rows = plan.extent(kernel.parallel) >= gpu.multiprocessors * BLOCKS_PER_SM
    return _stays_in_l2(kernel, plan) and has_many_rows and _hides_a_second_reading(kernel)


def _unroll_to_read_again(kernel: Kernel, lanes: int) -> int:
    """With more than 128 registers to a thread, an SM would hold just one block."""
    return unroll_for(kernel, lanes) // (2 if instructions(kernel) >= VERY_COSTLY else 1)


def _read_again_by_a_cluster(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    """For rows that are too long for L2. A cluster to each leaves fewer of them in flight."""
    is_read_again = len(passes_of(kernel)) > 1 and _hides_a_second_reading(kernel)
    if not gpu.has_clusters or not is_read_again or _stays_in_l2(kernel, plan):
        return None
    if plan.extent(kernel.parallel) * READING_CLUSTER < gpu.multiprocessors * BLOCKS_PER_SM:
        return None
    lanes, peels = _row_lanes(kernel)
    unroll = _unroll_to_read_again(kernel, lanes)
    return Rows(lanes, Residence.GLOBAL, BLOCK, 0, peels=peels, cluster=READING_CLUSTER, unroll=unroll)


def _read_again(
    planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool, waves: float = 2, unrolling: float = 1
) -> Iterator[Plan]:
    """Pieces fill the GPU with blocks `waves` times over."""
    lanes, peels = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    unroll = scaled(_unroll_to_read_again(kernel, lanes), unrolling)
    schedule = Rows(lanes, Residence.GLOBAL, BLOCK, items=0, peels=peels, unroll=unroll)
    blocks = scaled(gpu.multiprocessors * BLOCKS_PER_SM, waves)
    pieces = min(ceil_div(blocks, rows), vectors // (BLOCK * SHORTEST_PIECE))
    if may_split and pieces > 1 and rows < gpu.multiprocessors * waves:
        in_pieces, size = plan.tuned("pieces", pieces)
        split = split_rows(kernel, size, (), plan.prefix)
        yield planner.after_pieces(split, in_pieces.then(split.partial, replace(schedule, pieces=size)))
    is_crowded = plan.is_dynamic or rows >= gpu.multiprocessors * BLOCKS_PER_SM
    yield plan.then(kernel, schedule if is_crowded else replace(schedule, team=LARGEST_TEAM))


def _others_read_again(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    if plan.extent(kernel.reduced) < WARP * widest_lanes(kernel):
        return
    for waves, unrolling in ((1, 1), (4, 1), (2, 2), (2, 0.5), (8, 1)):
        yield next(_read_again(planner, gpu, kernel, plan, may_split, waves, unrolling))
    widest, peels = _row_lanes(kernel)
    for lanes, team in itertools.product([widest] if peels else halvings(widest), BLOCK_SIZES):
        yield plan.then(kernel, Rows(lanes, Residence.GLOBAL, team, 0, peels=peels, unroll=unroll_for(kernel, lanes)))


def others_in_registers(kernel: Kernel, plan: Plan, guess: Rows | None) -> Iterator[Rows]:
    """Other teams first, and then other blocks and narrower vectors."""
    widest, peels = _row_lanes(kernel)
    for lanes, block in itertools.product([widest] if peels else halvings(widest), BLOCK_SIZES):
        vectors = max(plan.extent(kernel.reduced) // lanes, 1)
        for most_items in HELD_ITEMS:
            team = max(team_for(vectors, most_items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
            items = ceil_div(vectors, team) if has_fixed_rows(kernel) else most_items
            if team <= LARGEST_TEAM and items * loads_per_vector(kernel, lanes) <= MOST_HELD_LOADS:
                rows_per_block = max(block // team, 1) if kernel.parallel else 1
                yield Rows(lanes, Residence.REGISTERS, team, items, rows_per_block, peels)
        if guess and (lanes, block) == (widest, BLOCK_SIZES[0]):
            threads = plan.size(guess.team * guess.rows_per_block) if has_fixed_rows(kernel) else LARGEST_TEAM
            yield replace(guess, blocks_per_sm=FULL_SM // max(threads, BLOCK_SIZES[0]))


def _in_a_clusters_registers(gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Rows]:
    """Unlike shared memory, registers keep every value of a row, so that no pass computes one again."""
    lanes, peels = _row_lanes(kernel)
    vectors = plan.extent(kernel.reduced) // lanes
    for most_items, team in itertools.product((4, 8), (BLOCK, LARGEST_TEAM)):
        cluster = power_of_two(ceil_div(vectors, most_items * team))
        items = ceil_div(vectors, cluster * team)
        fits = 1 < cluster <= gpu.largest_cluster and items * loads_per_vector(kernel, lanes) <= MOST_HELD_LOADS
        if fits and has_fixed_rows(kernel):
            yield Rows(lanes, Residence.REGISTERS, team, items, peels=peels, cluster=cluster)


def _others_in_shared_memory(gpu: Gpu, kernel: Kernel, plan: Plan, guess: Rows) -> Iterator[Rows]:
    for factor, team in itertools.product((1, 2, 0.5, 4), (BLOCK, LARGEST_TEAM)):
        cluster = min(scaled(plan.size(guess.cluster), factor), gpu.largest_cluster)
        if schedule := _shared_by(gpu, kernel, plan, cluster, team, guess.keeps_costly):
            yield schedule
    yield replace(guess, unroll=scaled(guess.unroll, 0.5))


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
            and loads_per_vector(kernel, lanes) <= most
        ):
            items = min(ceil_div(vectors, team_for(vectors, items) // 4), most)  # or too many would be idle
        while team_for(vectors, items) > LARGEST_TEAM and items < most:
            items *= 2
        if lanes > 2 and not kernel.prefixes and team_for(vectors, items) <= LARGEST_TEAM:
            items = _with_fewer_threads(gpu, kernel, plan, lanes, items)
    team = max(team_for(vectors, items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
    if team > LARGEST_TEAM:
        return None
    enough_rows = power_of_two(ceil_div(BYTES_PER_BLOCK, element_bytes(kernel) * lanes * vectors))
    is_crowded = plan.is_dynamic or rows >= enough_rows * gpu.multiprocessors * BLOCKS_PER_SM
    most_rows = min(max(BLOCK // 2 // team, enough_rows if is_crowded else 1), LARGEST_TEAM // team)
    rows_per_block = most_rows if kernel.parallel else 1
    items = ceil_div(vectors, team) if is_fixed else items
    return Rows(lanes, Residence.REGISTERS, team, items, rows_per_block, peels)


def _with_fewer_threads(gpu: Gpu, kernel: Kernel, plan: Plan, lanes: int, items: int) -> int:
    """More vectors for each thread, if arithmetic is the limit: every thread of a team repeats the merging."""
    rows, vectors = plan.extent(kernel.parallel), max(plan.extent(kernel.reduced) // lanes, 1)

    def work(items: int) -> float:
        """Instructions for each element."""
        team = team_for(vectors, items)
        merging = MERGING_STEP * team.bit_length() * (1.5 if team > WARP else 1) * len(kernel.reductions)
        return team * (ceil_div(vectors, team) * lanes * (instructions(kernel) + 1) + merging) / (vectors * lanes)

    most = min(MOST_BUSY_LOADS // loads_per_vector(kernel, lanes), MOST_BUSY_ITEMS)
    most = min(most, rows * vectors // (gpu.multiprocessors * LARGEST_TEAM))
    is_limited = 4 * work(items) >= 3 * instructions_hidden(kernel)
    # A larger team with that many registers would have its SM to itself.
    choices = [more for more in range(items, most + 1) if SMALLEST_BUSY_TEAM <= team_for(vectors, more) <= BLOCK]
    best = min(choices, key=work, default=items)
    return best if is_limited and work(best) < 0.9 * work(items) else items


def in_shared_memory(gpu: Gpu, kernel: Kernel, plan: Plan) -> Rows | None:
    has_costly = instructions(kernel) >= VERY_COSTLY and not kernel.prefixes and too_costly_to_repeat(kernel)
    return (_keeping(gpu, kernel, plan, True) if has_costly else None) or _keeping(gpu, kernel, plan, False)


def _keeping(gpu: Gpu, kernel: Kernel, plan: Plan, keeps_costly: bool) -> Rows | None:
    lanes, _ = _row_lanes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = _kept_bytes(kernel, keeps_costly) * lanes
    cluster = power_of_two(ceil_div(vectors * vector_bytes, ROW_BYTES_PER_BLOCK))
    largest = 1 if kernel.prefixes else gpu.largest_cluster
    if len(passes_of(kernel)) == 1 or not vectors or vectors * vector_bytes > largest * MOST_ROW_BYTES_PER_BLOCK:
        return None
    cluster = min(cluster, largest) if vectors * vector_bytes > MOST_ROW_BYTES_PER_BLOCK else 1
    while cluster < largest and rows * cluster < gpu.multiprocessors and vectors > cluster * CLUSTERED_ITEMS * BLOCK:
        cluster *= 2
    # Where shared memory leaves an SM few blocks, they are larger. Large clusters of large blocks start slowly.
    block_bytes = vectors * vector_bytes // cluster
    is_tight = block_bytes > (ROW_BYTES_PER_BLOCK if cluster > 2 or _is_busy(kernel) else ROW_BYTES_PER_BLOCK * 7 // 8)
    return _shared_by(gpu, kernel, plan, cluster, LARGEST_TEAM if is_tight else BLOCK, keeps_costly)


def _kept_bytes(kernel: Kernel, keeps_costly: bool) -> int:
    """For each element of a row."""
    return sum(scalar.dtype.itemsize for scalar in worth_keeping_on_chip(kernel, keeps_costly))


def _shared_by(gpu: Gpu, kernel: Kernel, plan: Plan, cluster: int, team: int, keeps_costly: bool) -> Rows | None:
    lanes, peels = _row_lanes(kernel)
    items = ceil_div(plan.extent(kernel.reduced) // lanes, cluster * team)
    if items * team * lanes * _kept_bytes(kernel, keeps_costly) + merging_bytes(kernel.reductions) > gpu.shared_bytes:
        return None
    unroll = max(in_flight(lanes) // power_of_two(loads_per_vector(kernel, lanes)), 1)
    return Rows(
        lanes,
        Residence.SHARED,
        team,
        items,
        peels=peels,
        cluster=cluster,
        unroll=1 if instructions(kernel) >= VERY_COSTLY else unroll,
        keeps_costly=keeps_costly,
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

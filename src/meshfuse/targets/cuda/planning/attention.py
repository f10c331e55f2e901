"""Schedules for attention with a few queries."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import ceil_div, power_of_two
from meshfuse.kernel.attention import Attending
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.split import split_outermost
from meshfuse.loops.networks import halvings
from meshfuse.targets.cuda.machine import LINES, Gpu
from meshfuse.targets.cuda.schedules import FewQueries
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

SHORT_HEAD_BYTES = 128  # with a longer one, a thread needs more than the 128 registers that a full SM leaves it
LONG_HEAD_BYTES = 256  # with a longer one, it has no room for 16 queries
WARPS = 8  # in a block, each of which leaves a state to merge
FEWEST_CHUNKS = 4  # per warp, with which more blocks gain more than a second launch costs
FULLEST_CLUSTERS = 0.75  # of the GPU. Clusters of four or more cannot use every SM, and a second wave is slow.


def candidates(planner: Planner, gpu: Gpu, attention: Attending, plan: Plan) -> Iterator[Plan]:
    head_bytes = max(map(plan.extent, (attention.depth, attention.features))) * attention.value.dtype.itemsize
    rows = _tile_rows(attention, plan, most=2 * LINES if head_bytes <= LONG_HEAD_BYTES else LINES)
    is_light = head_bytes <= (SHORT_HEAD_BYTES if rows <= LINES else SHORT_HEAD_BYTES // 2)
    tokens = 4 * LINES if 2 * head_bytes <= SHORT_HEAD_BYTES and rows <= LINES else 2 * LINES
    tiles = plan.extent(attention.batch) * ceil_div(plan.extent(attention.rows), rows)
    chunks = ceil_div(plan.extent(attention.tokens), tokens)
    warps = min(power_of_two(chunks), WARPS) if isinstance(extent_of(attention.tokens), int) else WARPS
    blocks_per_sm = (2 if is_light else 1) * WARPS // warps

    slots = gpu.multiprocessors * blocks_per_sm
    sharers = max(min(slots // tiles, ceil_div(chunks, warps)), 1)
    cluster = min(1 << (sharers.bit_length() - 1), gpu.largest_cluster)
    while cluster > 2 and tiles * cluster > FULLEST_CLUSTERS * slots:
        cluster //= 2
    schedule = FewQueries(rows, tokens, warps, blocks_per_sm, cluster)
    pieces = min(sharers, chunks // (warps * FEWEST_CHUNKS))
    if pieces >= 2 * cluster:
        yield _in_pieces(planner, attention, plan, schedule, pieces)
    yield plan.then(attention.kernel, schedule)
    if cluster > 1:
        yield plan.then(attention.kernel, replace(schedule, cluster=1))

    for other in (sharers, 2 * sharers, sharers // 2):
        if 1 < other <= ceil_div(chunks, warps):
            yield _in_pieces(planner, attention, plan, schedule, other)
    clusters = [size for size in halvings(gpu.largest_cluster) if size <= min(4 * cluster, chunks)]
    yield from (plan.then(attention.kernel, replace(schedule, cluster=size)) for size in clusters)
    yield plan.then(attention.kernel, replace(schedule, tokens=2 * LINES if tokens > 2 * LINES else 4 * LINES))
    if warps == WARPS:
        smaller = replace(schedule, warps=warps // 2, blocks_per_sm=2 * blocks_per_sm)
        yield from (plan.then(attention.kernel, replace(smaller, cluster=size)) for size in clusters[:2])
        if sharers > 1:
            yield _in_pieces(planner, attention, plan, smaller, 2 * sharers)


def _in_pieces(planner: Planner, attention: Attending, plan: Plan, schedule: FewQueries, pieces: int) -> Plan:
    plan, size = plan.tuned("pieces", pieces)
    split = split_outermost(attention.kernel, size, plan.prefix)
    return planner.after_pieces(split, plan.then(split.partial, replace(schedule, cluster=1, pieces=size)))


def _tile_rows(attention: Attending, plan: Plan, most: int) -> int:
    rows = plan.extent(attention.rows)
    if isinstance(extent_of(attention.rows), int):
        return ceil_div(rows, ceil_div(rows, most))
    return LINES if rows <= LINES else most

"""Schedules for kernels that reduce nothing."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import Axis, ceil_div, hint, is_multiple, power_of_two
from meshfuse.kernel.interleave import MOST_TURNS
from meshfuse.kernel.ir import Kernel, extent_of, flat_position, stride_along
from meshfuse.kernel.scalars import axes_of, looked_up_in
from meshfuse.loops.networks import halvings
from meshfuse.loops.positions import dividing
from meshfuse.loops.tiles import crosswise_accesses, crosswise_axes, innermost_axes
from meshfuse.targets.cuda.machine import VECTOR_BYTES, WARP, Gpu
from meshfuse.targets.cuda.planning.measures import (
    BYTES_PER_BLOCK,
    element_bytes,
    instructions,
    instructions_hidden,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import BLOCK, BLOCK_SIZES, Map, SharedTiles, Tiles
from meshfuse.targets.plan import Plan

SMALLEST_TILE = 4  # lanes; narrower vectors waste most of each sector of memory
LARGEST_TILE = 8  # lanes; a larger square does not fit a thread's registers
SHARED_TILE = 64  # elements to a side, so that a line of it is a whole line of the cache
MOST_STAGED_BYTES = 16  # for each element, with which that square still fits shared memory
SELDOM_CROSSED_ROW = 2 * WARP  # vectors; most warps then have no vector that crosses into the next row
LONG_ROW = 8 * BLOCK  # vectors; most blocks then have none
GATHERED_LANES = 4  # with more, a warp's gather would touch many lines of the cache
MANY_BLOCKS = 16  # for each SM, so that halving their number leaves none idle
UNROLLS = (1, 2, 4)
TILE_BLOCKS = ((16, 16), (8, 32), (32, 8), (8, 16), (16, 8))  # threads along the innermost axis, and across it


def _stored_lanes(kernel: Kernel, lanes: int) -> int:
    """The widest vector that is stored whole. Stored lane by lane, it would leave each warp's writes far apart."""
    inner = kernel.axes[-1]
    for store in kernel.stores:
        is_dense = not axes_of(store.offset - flat_position(kernel.axes))
        if stride_along(store, inner) == 1:
            start = store.offset - (flat_position(kernel.axes) if is_dense else inner)
            lanes = dividing(lanes if is_dense else dividing(lanes, inner.extent), start)
    return lanes


def _tapped_lanes(kernel: Kernel, lanes: int) -> int:
    """The widest vector that suits a window's taps. Only those within a row, and not looked up, are pooled."""
    inner, loads = kernel.axes[-1], [load for load in kernel.loads if kernel.axes[-1] in load.axes]
    for buffer, count in Counter(load.buffer for load in loads if load in kernel.dominant_accesses).items():
        if count > 1:
            indices = [index for load in loads if load.buffer == buffer for index in looked_up_in(load.offset)]
            is_gathered = any(inner in index.value.axes for index in indices)
            lanes = dividing(min(lanes, GATHERED_LANES) if is_gathered else lanes, inner.extent)
    return lanes


def _interleaved_lanes(kernel: Kernel, lanes: int) -> int:
    """Where every tensor is walked in pairs or the like, fewer lanes already make whole accesses."""
    steps = [
        (stride_along(access, kernel.axes[-1]), access.buffer.dtype.itemsize) for access in kernel.dominant_accesses
    ]
    if not all(isinstance(stride, int) and 1 < stride <= MOST_TURNS for stride, _ in steps):
        return lanes
    return min(lanes, max(VECTOR_BYTES // power_of_two(min(hint(stride or 1) * size for stride, size in steps)), 2))


def candidates(gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    return (plan.then(kernel, schedule) for schedule in _schedules(gpu, kernel, plan))


def _schedules(gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Map | Tiles | SharedTiles]:
    if not kernel.axes:
        yield Map(1, 1, WARP)
        return
    tiles, flat = list(_tiles(kernel)), list(_flat(gpu, kernel, plan))
    yield from (*tiles, *flat)
    for tiled in tiles:
        yield from _other_tiles(tiled)
    yield from _other_flat(flat[0])


def _other_tiles(guess: Tiles | SharedTiles) -> Iterator[Tiles | SharedTiles]:
    if isinstance(guess, SharedTiles):
        for side, threads in itertools.product((SHARED_TILE, SHARED_TILE // 2), BLOCK_SIZES):
            if threads * max(guess.lanes) <= side * side:
                yield replace(guess, side=side, threads=threads)
        return
    for lanes in (guess.lanes, min(guess.lanes, SMALLEST_TILE)):
        yield from (replace(guess, lanes=lanes, block=block) for block in TILE_BLOCKS)


def _other_flat(guess: Map) -> Iterator[Map]:
    for lanes, threads, unroll in itertools.product(halvings(guess.lanes), BLOCK_SIZES, UNROLLS):
        yield replace(guess, lanes=lanes, unroll=unroll, threads=threads)


def _tiles(kernel: Kernel) -> Iterator[Tiles | SharedTiles]:
    """For tensors whose layouts disagree."""
    lanes, across = widest_lanes(kernel), crosswise_axes(kernel)
    if not across:
        return
    along, crosswise = (dividing(lanes, extent_of(axes)) for axes in (innermost_axes(kernel), across))
    aligned, shared = min(along, crosswise), _shared_tiles(across, along, crosswise)
    staged = crosswise_accesses(kernel, across)
    fits = sum(access.buffer.dtype.itemsize for access in staged) <= MOST_STAGED_BYTES
    # The squares of several tensors, or small operands for each line, would take a thread too many registers.
    prefers_shared = aligned < SMALLEST_TILE or len(staged) > 1 or len(across) > 1
    if fits and prefers_shared:
        yield shared
    side = min(aligned if aligned >= SMALLEST_TILE else lanes, LARGEST_TILE)
    # Along the innermost axis, the block's threads cover one line of the cache.
    yield Tiles(side, across, (8, 32) if side == LARGEST_TILE else (16, 16))
    if fits and not prefers_shared:
        yield shared


def _shared_tiles(across: tuple[Axis, ...], along: int, crosswise: int) -> SharedTiles:
    """`along` and `crosswise` are the widths of the vectors on each side."""
    side = SHARED_TILE if along > 1 else SHARED_TILE // 2  # each element that a thread computes takes its own registers
    return SharedTiles(across, side, (along, crosswise), BLOCK if along == crosswise == LARGEST_TILE else BLOCK // 2)


def _flat(gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Map]:
    lanes, inner = widest_lanes(kernel), kernel.axes[-1].extent
    stored = _tapped_lanes(kernel, _stored_lanes(kernel, _interleaved_lanes(kernel, lanes)))
    if len(kernel.axes) > 1 and hint(inner) < SELDOM_CROSSED_ROW * stored and is_multiple(inner, SMALLEST_TILE):
        stored = dividing(stored, inner)  # a vector that may cross into the next row finds each lane's place apart
    if len(kernel.axes) > 1 and not is_multiple(inner, stored) and hint(inner) >= SELDOM_CROSSED_ROW * stored:
        # Two vectors share the work of finding their row. They end in the next more often, unless rows are long.
        unroll = 2 if hint(inner) >= LONG_ROW * stored else 1
        yield Map(stored, unroll, BLOCK // unroll, tests_for_row_end=True)
    is_large = plan.is_dynamic or plan.extent(kernel.axes) >= lanes * BLOCK * gpu.multiprocessors * MANY_BLOCKS
    unroll = power_of_two(ceil_div(BYTES_PER_BLOCK, element_bytes(kernel) * stored * BLOCK))
    if is_large and unroll == 1 and instructions(kernel) >= instructions_hidden(kernel):
        yield Map(stored, 2, BLOCK // 2)  # two vectors share the work of starting a thread
    yield Map(stored, min(unroll, max(lanes // stored, 2)) if is_large else 1, BLOCK)

"""Schedules for reductions along outer axes, where vectors run across neighbouring results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from meshfuse.graph.symbolic import Size, ceil_div, power_of_two
from meshfuse.kernel.ir import Kernel, extent_of, stride_along
from meshfuse.kernel.scalars import Load
from meshfuse.kernel.scopes import Kind
from meshfuse.kernel.split import split_rows, store_first
from meshfuse.loops.networks import halvings
from meshfuse.loops.positions import dividing
from meshfuse.loops.row_passes import merge_passes, passes_of
from meshfuse.targets.cuda.machine import VECTOR_BYTES, WARP, Gpu
from meshfuse.targets.cuda.planning.measures import (
    BLOCKS_PER_SM,
    COLUMN_STATE_BYTES,
    SHORTEST_PIECE,
    filling_waves,
    instructions,
    loaded_bytes,
    state_bytes,
    unroll_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import BLOCK, LARGEST_TEAM, Columns
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner, against_the_grain, alternating, scaled
from meshfuse.targets.splitting import LONG_RUN, widened_columns

HELD_BYTES = 128  # of a column, per thread, in registers
MOST_HELD = 32  # positions per thread, each of which is written out in the code
DEEPEST_BLOCK = 32  # threads down a column; more would leave too few across for whole sectors of memory
HEAVY_STATE_BYTES = 32  # per vector; beyond it a block needs so many registers that an SM holds fewer
COSTLY = 60  # instructions for an element, from which a wide vector's values no longer fit the registers
COSTLY_LANES = 4
SMALL_OPERAND_BYTES = 16  # for each column, that fit a thread's 64 registers; heavy states come with twice as many
CHEAP = 20  # instructions for an element, with which twice the loads in flight still fit the registers
MOST_IDLE = 8  # of this many threads across, one may have no column


@dataclass(frozen=True)
class _Factors:
    """What the numbers of the best guess are multiplied by. Each is a power of two."""

    lanes: float = 1
    across: float = 1
    threads: float = 1
    unroll: float = 1
    pieces: float = 1


_AS_GUESSED = _Factors()
_VARIATIONS = (
    _Factors(pieces=2),
    _Factors(pieces=0.5),
    _Factors(across=0.5),
    _Factors(unroll=2),
    _Factors(lanes=0.5),
    _Factors(across=2),
    _Factors(threads=2),
    _Factors(unroll=0.5),
    _Factors(across=0.25),
    _Factors(threads=0.5),
    _Factors(lanes=0.25),
    _Factors(lanes=0.125),
)


def candidates(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    if may_split and _has_long_odd_rows(kernel) and (parts := store_first(kernel)):
        yield planner.in_turn(parts, (), plan)
    if schedule := _in_registers(gpu, kernel):
        yield plan.then(kernel, schedule)
    merged = merge_passes(kernel)
    yield _in_loops(planner, gpu, merged, plan, may_split)
    if may_split and not kernel.reduces_innermost:
        yield _in_loops(planner, gpu, merged, plan, may_split=False)

    held = (_in_registers(gpu, kernel, lanes) for lanes in halvings(widest_lanes(kernel)))
    # Where a block's size is chosen at launch, the kernel is compiled for the usual one.
    may_resize = not plan.is_dynamic and state_bytes(merged.reductions) <= COLUMN_STATE_BYTES
    variations = (factors for factors in _VARIATIONS if may_resize or factors.threads == 1)
    yield from alternating(
        (plan.then(kernel, schedule) for schedule in held if schedule),
        (_in_loops(planner, gpu, merged, plan, may_split, factors) for factors in variations),
    )


def reads_down_its_columns(kernel: Kernel, plan: Plan) -> bool:
    """Whether it reads one tensor once, against its grain, where a deep block's threads still use whole sectors."""
    accesses = against_the_grain(kernel, plan)
    if len(accesses) != 1 or kernel.kind is not Kind.ROWS or kernel.reduces_innermost or len(passes_of(kernel)) > 1:
        return False
    access, down = accesses[0], kernel.reduced[-1]
    return isinstance(access, Load) and stride_along(access, down) == 1 and plan.size(down.extent) >= DEEPEST_BLOCK


def _has_long_odd_rows(kernel: Kernel) -> bool:
    """A map takes those in whole vectors, and columns cannot."""
    run = _contiguous_columns(kernel)
    return isinstance(run, int) and run >= LONG_RUN and run % 2 == 1


def _in_registers(gpu: Gpu, kernel: Kernel, most_lanes: int | None = None) -> Columns | None:
    """For short columns that are read more than once. Narrow vectors leave room for many of them in a thread."""
    length = extent_of(kernel.reduced)
    if not isinstance(length, int) or kernel.reduces_innermost or len(passes_of(kernel)) == 1:
        return None
    load_bytes = loaded_bytes(kernel) or 1
    widest = dividing(widest_lanes(kernel), _contiguous_columns(kernel))
    lanes = min(most_lanes, widest) if most_lanes else max(widest // 4, min(widest, 2))
    down = power_of_two(ceil_div(length, max(min(HELD_BYTES // (lanes * load_bytes), MOST_HELD), 1)))
    if down > DEEPEST_BLOCK:
        return None
    across = max(min(WARP, LARGEST_TEAM // down), BLOCK // 2 // down)
    if down > 1 and across * down * lanes * state_bytes(kernel.reductions) > gpu.shared_bytes:
        return None
    return Columns(lanes, ceil_div(length, down), across, down, in_registers=True)


def _in_loops(
    planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool, factors: _Factors = _AS_GUESSED
) -> Plan:
    kernel, kept = widened_columns(kernel, plan, widest_lanes(kernel)) if may_split else (kernel, ())
    first = split_rows(kernel, 1, kept, plan.prefix).partial if kept else kernel
    lanes = dividing(widest_lanes(first), _contiguous_columns(first))
    while lanes > 1 and state_bytes(first.reductions) * lanes > COLUMN_STATE_BYTES:
        lanes //= 2
    lanes = scaled(min(lanes, COSTLY_LANES) if _is_costly(first, lanes) else lanes, factors.lanes)
    schedule, pieces = _shape(gpu, first, plan, lanes, factors, may_split, must_split=bool(kept))
    may_narrow = may_split and factors == _Factors(lanes=factors.lanes) and not reads_down_its_columns(first, plan)
    while may_narrow and pieces == 1 and not kept and lanes > 2 and _is_heavy(first, lanes):
        lanes //= 2
        schedule, pieces = _shape(gpu, first, plan, lanes, factors, may_split, must_split=False)
    tuned = ("across", "down")
    if pieces == 1 and not kept:
        return plan.then(kernel, replace(schedule, blocks_per_sm=1), tuned)
    plan, size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    return planner.after_pieces(split, plan.then(split.partial, replace(schedule, pieces=size), tuned))


def _is_costly(kernel: Kernel, lanes: int) -> bool:
    """Whether it computes so much for each element, or holds so many small operands, that wide vectors would spill."""
    used = {scalar for one in passes_of(kernel) for scalar in one.scalars}.difference(kernel.dominant_accesses)
    small = [load for load in kernel.loads if load in used and kernel.axes[-1] in load.axes]
    # Those that change down a column are read again for every position in flight.
    held = sum(load.dtype.itemsize * (1 if load.axes.isdisjoint(kernel.reduced) else 3) for load in small)
    return instructions(kernel) >= COSTLY or held > SMALL_OPERAND_BYTES * (2 if _is_heavy(kernel, lanes) else 1)


def _is_heavy(kernel: Kernel, lanes: int) -> bool:
    return state_bytes(kernel.reductions) * lanes > HEAVY_STATE_BYTES


def _shape(
    gpu: Gpu, kernel: Kernel, plan: Plan, lanes: int, factors: _Factors, may_split: bool, must_split: bool
) -> tuple[Columns, int]:
    """A block's shape for vectors of this width, and how many pieces to cut the columns into."""
    threads = scaled(BLOCK, factors.threads)
    vectors, length = plan.extent(kernel.parallel) // lanes, plan.extent(kernel.reduced)
    across = min(power_of_two(vectors), max(WARP, BLOCK // power_of_two(ceil_div(length, SHORTEST_PIECE))))

    def is_too_wide(across: int) -> bool:
        wastes_threads = -vectors % across * MOST_IDLE > vectors
        return wastes_threads or (not may_split and vectors < across * gpu.multiprocessors)

    narrowest = 8 if lanes > 2 else 16  # threads whose vectors still fill a sector or two
    is_best_deep = reads_down_its_columns(kernel, plan)
    while across > narrowest and (is_best_deep or is_too_wide(across)):
        across //= 2
    across = min(scaled(across, factors.across), threads)
    down = min(threads // across, power_of_two(length))
    # Where blocks need many registers there are fewer, each with more loads in flight.
    is_heavy = _is_heavy(kernel, lanes)
    blocks_per_sm = (BLOCKS_PER_SM // 2 if is_heavy else BLOCKS_PER_SM) * BLOCK // threads
    tiles, slots = ceil_div(vectors, across), gpu.multiprocessors * blocks_per_sm
    pieces = filling_waves(tiles, slots) if must_split or (may_split and 2 * tiles <= slots) else 1
    pieces = scaled(pieces, factors.pieces) if may_split else pieces
    pieces = max(min(pieces, length // (down * SHORTEST_PIECE)), 1)
    unroll = unroll_for(kernel, lanes)
    if is_heavy and (pieces > 1 or must_split) and lanes > 2 and instructions(kernel) <= CHEAP:
        unroll *= 4 if 2 * lanes * loaded_bytes(kernel) <= VECTOR_BYTES else 2
    return Columns(lanes, scaled(unroll, factors.unroll), across, down, blocks_per_sm=blocks_per_sm), pieces


def _contiguous_columns(kernel: Kernel) -> Size:
    """Unlike `innermost_axes`, it stops at a tensor that is read against its grain, which wide vectors slow."""
    run = kernel.axes[-1:]
    for axis in reversed(kernel.axes[:-1]):
        if axis in kernel.reduced or any(
            stride_along(access, axis) != extent_of(run) for access in kernel.dominant_accesses
        ):
            break
        run = (axis, *run)
    return extent_of(run)

"""Schedules for skinny products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from meshfuse.graph.symbolic import ceil_div, power_of_two
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.products import Product, as_product, pairs_of, store_activations
from meshfuse.kernel.scalars import Load
from meshfuse.kernel.split import split_outermost
from meshfuse.targets.cuda.fragments import lanes_along
from meshfuse.targets.cuda.machine import LINES, QUARTERS, RUN, Gpu
from meshfuse.targets.cuda.planning.measures import merging_bytes
from meshfuse.targets.cuda.prologue import pitch_of
from meshfuse.targets.cuda.schedules import Skinny
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner, scaled

MOST_WARPS = 8  # along the depth; each leaves its own sums for the epilogue to add
FEWEST_STEPS = 2  # per warp, to repay that
TALLEST_TILE = 32  # rows, whose sums and activations still fit the registers
TALLEST_FLOAT32_TILE = 8  # rows, each of which costs shuffles
WEIGHT_REGISTERS = 64  # per thread, in flight. Two blocks then keep an SM's share of the memory busy.
ACTIVATION_REGISTERS = 64  # per thread, in flight, where they are not staged
MOST_SUMS = 64  # per thread
MOST_MULTIPLICATIONS = 128  # in a round, each of which is written out in the code
LIGHT_REGISTERS = 84  # in flight and in sums, with which a thread needs at most 128 in all
NEARLY_ALL = 7 / 8  # of the SMs, which can still use all of the memory's speed
LONGEST_PIECE = 128 * 1024  # bytes of weights that one block reads in about the time of a second launch
MOST_BLOCKS = 16  # that an SM of every GPU holds


@dataclass(frozen=True)
class _Factors:
    """What the numbers of the best guess are multiplied by. Each is a power of two."""

    warps: float = 1
    bands: float = 1
    steps: float = 1
    blocks_per_sm: float = 1


_AS_GUESSED = _Factors()
_VARIATIONS = (
    _Factors(bands=2),
    _Factors(bands=0.5),
    _Factors(warps=0.5),
    _Factors(steps=0.5),
    _Factors(steps=0.5, blocks_per_sm=2),
    _Factors(blocks_per_sm=0.5),
    _Factors(warps=0.5, bands=2),
    _Factors(warps=2),
)


def candidates(planner: Planner, gpu: Gpu, product: Product, plan: Plan) -> Iterator[Plan]:
    schedule = _schedule(gpu, product, plan, is_staged=True)
    pieces = _pieces(gpu, product, plan, schedule)
    can_stage = _shared_bytes(product, plan, schedule) <= gpu.shared_bytes
    if pieces > 1 and product.loads_activations:
        yield _in_pieces(planner, gpu, product, plan, pieces)
    if can_stage and (pieces == 1 or product.loads_activations):
        yield _then(plan, product.kernel, schedule)
    if product.loads_activations:
        yield _then(plan, product.kernel, _schedule(gpu, product, plan, is_staged=False))
    else:
        yield planner.in_turn(*store_activations(product, plan.prefix), plan)

    if product.loads_activations:
        for other in (2 * pieces, pieces // 2):
            if 1 < other <= plan.extent(product.depth) // (QUARTERS * RUN * FEWEST_STEPS):
                yield _in_pieces(planner, gpu, product, plan, other)
    if can_stage or product.loads_activations:
        for factors in _VARIATIONS:
            varied = _schedule(gpu, product, plan, can_stage, factors=factors)
            if _shared_bytes(product, plan, varied) <= gpu.shared_bytes:
                yield _then(plan, product.kernel, varied)


def _then(plan: Plan, kernel: Kernel, schedule: Skinny) -> Plan:
    product = as_product(kernel)
    is_fixed = product and all(isinstance(axis.extent, int) for axis in product.batch + product.columns)
    return plan.then(kernel, schedule, () if is_fixed else ("walkers",))


def _in_pieces(planner: Planner, gpu: Gpu, product: Product, plan: Plan, pieces: int) -> Plan:
    schedule = _schedule(gpu, product, plan, is_staged=False, pieces=pieces)
    plan, size = plan.tuned("pieces", pieces)
    split = split_outermost(product.kernel, size, plan.prefix)
    return planner.after_pieces(split, _then(plan, split.partial, replace(schedule, pieces=size)))


def _schedule(
    gpu: Gpu, product: Product, plan: Plan, is_staged: bool, pieces: int = 1, factors: _Factors = _AS_GUESSED
) -> Skinny:
    rows, columns = _tile_rows(product, plan), plan.extent(product.columns)
    matrices = plan.extent(product.batch) * ceil_div(plan.extent(product.rows), rows) * pieces
    depth_lanes, column_lanes = _lanes(gpu, product, rows, matrices * columns)
    run, groups = max(depth_lanes, RUN), ceil_div(rows, LINES)
    all_steps = ceil_div(plan.extent(product.depth), QUARTERS * run * pieces)
    warps = min(power_of_two(ceil_div(all_steps, FEWEST_STEPS)), MOST_WARPS)
    warps = min(scaled(warps, factors.warps), MOST_WARPS)

    # What one band takes in one step.
    weight_registers = max(sum(_registers(product, load, run, column_lanes) for load in product.weight_loads), 1)
    slots = len(product.dots) * column_lanes
    multiplications = sum(len(pairs_of(dot)) for dot in product.dots) * column_lanes * groups * run / RUN / 2
    activation_registers = 0 if is_staged else len(product.activations) * groups * run * product.dtype.itemsize // 4

    def most_steps(bands: int) -> int:
        limits = (WEIGHT_REGISTERS // (weight_registers * bands), int(MOST_MULTIPLICATIONS / (multiplications * bands)))
        return max(min(*limits, ACTIVATION_REGISTERS // max(activation_registers, 1)), 1)

    def tiles(bands: int) -> int:
        return ceil_div(columns, bands * LINES * column_lanes)

    # Two slots go into one multiplication, so they must have the same activations.
    has_pairs = len(product.dots) % 2 == 0 and len({dot.operands[::2] for dot in product.dots}) == 1
    fewest_bands = 1 if has_pairs or column_lanes > 1 else 2
    bands, warp_steps = fewest_bands, ceil_div(all_steps, warps)
    while 4 * bands * slots * groups <= MOST_SUMS:
        # A wider tile has more weights in flight, and loads the activations again less often.
        if activation_registers * 2 > weight_registers * bands:
            fewest_blocks = gpu.multiprocessors
        elif most_steps(2 * bands) >= warp_steps:
            fewest_blocks = 2 * gpu.multiprocessors
        else:
            break
        if matrices * tiles(2 * bands) < fewest_blocks * NEARLY_ALL:
            break
        bands *= 2
    if factors.bands < 1 or 4 * bands * slots * groups <= MOST_SUMS:
        bands = max(scaled(bands, factors.bands), fewest_bands)
    steps = ceil_div(warp_steps, ceil_div(warp_steps, most_steps(bands)))
    if not all(isinstance(axis.extent, int) for axis in product.depth):
        steps = min(power_of_two(warp_steps), most_steps(bands))
    steps = scaled(steps, factors.steps)

    held = steps * (weight_registers * bands + activation_registers) + 2 * bands * slots * groups
    schedule = Skinny(depth_lanes, column_lanes, rows, bands, warps, steps, 1, is_staged, 1)
    fit_shared = gpu.shared_bytes // _shared_bytes(product, plan, schedule)
    fit_registers = scaled((2 if held <= LIGHT_REGISTERS else 1) * MOST_WARPS // warps, factors.blocks_per_sm)
    blocks_per_sm = max(min(fit_registers, fit_shared, MOST_BLOCKS), 1)
    turns = ceil_div(tiles(bands), max(gpu.multiprocessors * blocks_per_sm // matrices, 1))
    return replace(schedule, walkers=ceil_div(tiles(bands), turns), blocks_per_sm=blocks_per_sm)


def _tile_rows(product: Product, plan: Plan) -> int:
    """A symbolic count is rounded up, so that few variants serve them all."""
    rows, most = plan.extent(product.rows), TALLEST_FLOAT32_TILE if product.dtype.itemsize == 4 else TALLEST_TILE
    if isinstance(extent_of(product.rows), int):
        return ceil_div(rows, ceil_div(rows, most))
    return min(max(power_of_two(rows), LINES), most)


def _lanes(gpu: Gpu, product: Product, rows: int, all_columns: int) -> tuple[int, int]:
    """Of a vector of weights, along the depth and along the columns."""
    weights = product.stored_weights
    if not product.runs_along_columns:
        return lanes_along(weights, product.depth), 1
    lanes = lanes_along(weights, product.columns)
    narrowest = max(4 // weights.dtype.itemsize, 1)  # with which a line of threads still reads a whole sector

    def is_too_wide(lanes: int) -> bool:
        has_few_tiles = all_columns < gpu.multiprocessors * NEARLY_ALL * LINES * lanes and lanes > narrowest
        return has_few_tiles or 2 * lanes * len(product.dots) * ceil_div(rows, LINES) > MOST_SUMS

    while lanes > 1 and is_too_wide(lanes):
        lanes //= 2
    return 1, lanes


def _registers(product: Product, load: Load, run: int, column_lanes: int) -> int:
    """That one step of a load takes. A narrow element that is loaded alone takes a whole one."""
    if not load.axes & frozenset(product.depth):
        return 0
    along_depth = run if product.depth[-1] in load.axes else 1
    if product.runs_along_columns:
        return along_depth * ceil_div(column_lanes * load.dtype.itemsize, 4)
    lanes = lanes_along(load, product.depth)
    return max(along_depth // lanes, 1) * ceil_div(min(lanes, along_depth) * load.dtype.itemsize, 4)


def _shared_bytes(product: Product, plan: Plan, schedule: Skinny) -> int:
    sums = 4 * schedule.warps * schedule.rows * schedule.columns * len(product.dots)
    row_bytes = plan.size(pitch_of(product)) * product.dtype.itemsize * len(product.activations)
    reductions = [reduction for kernel in product.prologue for reduction in kernel.row_reductions]
    return sums + (schedule.rows * row_bytes + merging_bytes(reductions) if schedule.is_staged else 0)


def _pieces(gpu: Gpu, product: Product, plan: Plan, schedule: Skinny) -> int:
    """Into how many to cut the depth, where the tiles alone would leave most of the GPU idle."""
    tiles = ceil_div(plan.extent(product.columns), schedule.columns)
    blocks = tiles * plan.extent(product.batch) * ceil_div(plan.extent(product.rows), schedule.rows)
    tile_bytes = plan.extent(product.depth) * schedule.columns * product.stored_weights.dtype.itemsize
    tile_bytes *= len(product.dots)
    if 2 * blocks > gpu.multiprocessors or tile_bytes <= 2 * LONGEST_PIECE:
        return 1
    return min(2 * gpu.multiprocessors // blocks, tile_bytes * 2 // LONGEST_PIECE)

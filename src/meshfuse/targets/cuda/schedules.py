"""Chooses how a kernel's work is laid over CUDA threads. A schedule is plain data; `kernels.py` gives it meaning."""

from dataclasses import dataclass
from enum import Enum
from functools import partial

from meshfuse.graph.symbolic import Axis, Size, is_multiple
from meshfuse.kernel.ir import Access, Kernel, stride_along
from meshfuse.kernel.passes import merge_passes, passes_of, worth_keeping_on_chip
from meshfuse.kernel.scalars import Load
from meshfuse.kernel.split import carry_columns, separate_columns, split_rows
from meshfuse.kernel.tiles import crosswise_axes
from meshfuse.targets.splitting import plan_after_pieces, scattered_axes
from meshfuse.targets.target import Plan

WARP = 32
BLOCK = 256
LARGEST_TEAM = 512
VECTOR_BYTES = 16
VECTORS_IN_FLIGHT = 4  # per thread, which with a half-full SM covers the latency of memory
ROW_BYTES_PER_BLOCK = 64 * 1024  # so that an SM holds several blocks, and one loads while another computes
LARGEST_CLUSTER = 8
BLOCKS_PER_SM = 4
SHORTEST_PIECE = 8  # vectors per thread, below which a second launch costs more than it gains
COLUMN_STATE_BYTES = 48 * 1024


@dataclass(frozen=True)
class Gpu:
    architecture: int
    multiprocessors: int

    @property
    def has_clusters(self) -> bool:
        return 90 <= self.architecture < 120


@dataclass(frozen=True)
class Map:
    """All the axes as one run of vectors."""

    lanes: int
    unroll: int


@dataclass(frozen=True)
class Tiles:
    """Each thread transposes a square of `lanes` by `lanes`."""

    lanes: int
    across: tuple[Axis, ...]


class Home(Enum):
    """Where a row waits between passes."""

    REGISTERS = "registers"
    SHARED = "shared memory"
    GLOBAL = "global memory"


@dataclass(frozen=True)
class Rows:
    """A team of threads owns a row: part of a warp, a block, or several blocks."""

    lanes: int
    home: Home
    team: Size  # threads of one block
    items: Size  # vectors per thread, where a row stays on chip
    rows_per_block: Size = 1
    peels: bool = False  # rows start misaligned, so their ends are done element by element
    cluster: Size = 1
    pieces: Size | None = None  # blocks that share a row, and leave their states to a second launch
    carriers: Size | None = None  # blocks that share all the rows, and carry the column reductions along


@dataclass(frozen=True)
class Columns:
    """A block owns `across` vectors of neighbouring rows, and walks them `down` positions at a time."""

    lanes: int
    across: Size
    down: Size
    levels: Size  # of the tree that joins the `down` threads, plus one
    pieces: Size | None = None


def widest_lanes(kernel: Kernel) -> int:
    sizes = [access.buffer.dtype.itemsize for access in kernel.streams]
    return min(VECTOR_BYTES // min(sizes), 16 if max(sizes) == 1 else 8 if max(sizes) <= 4 or min(sizes) > 1 else 4)


def leading_access(kernel: Kernel) -> Access | None:
    """The access whose alignment a row is peeled for."""
    return next((access for access in kernel.streams if stride_along(access, kernel.axes[-1]) == 1), None)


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
    return (
        _ceil_div(sum(a.buffer.dtype.itemsize for a in kernel.streams if isinstance(a, Load)) * lanes, VECTOR_BYTES)
        or 1
    )


def _map(gpu: Gpu, kernel: Kernel, plan: Plan) -> Map | Tiles:
    lanes = widest_lanes(kernel) if kernel.axes else 1
    if across := crosswise_axes(kernel):
        return Tiles(min(lanes, 8), across)
    is_large = plan.is_dynamic or plan.extent(kernel.axes) >= lanes * BLOCK * gpu.multiprocessors * 16
    return Map(lanes, 2 if is_large and _loads_per_vector(kernel, lanes) == 1 and kernel.axes else 1)


def _row_lanes(kernel: Kernel, plan: Plan) -> tuple[int, bool]:
    """The width of a row's vectors, and whether it takes peeling to align them."""
    lanes, inner, leading = widest_lanes(kernel), kernel.axes[-1], leading_access(kernel)
    if leading is None or (is_multiple(inner.extent, lanes) and is_multiple(leading.offset - inner, lanes)):
        return _dividing(lanes, inner.extent), False
    is_long = not isinstance(inner.extent, int) or inner.extent >= 16 * lanes
    if len(kernel.reduced) == 1 and is_long and not kernel.column_reductions:
        return lanes, True
    return _dividing(lanes, inner.extent), False


def _team_for(vectors: int, items: int) -> int:
    threads = _ceil_div(vectors, items)
    return _power_of_two(threads) if threads <= WARP else _ceil_div(threads, WARP) * WARP


def _in_registers(gpu: Gpu, kernel: Kernel, plan: Plan, lanes: int, peels: bool) -> tuple[int, int] | None:
    """The team and the vectors for each of its threads, if a row fits in their registers."""
    rows, vectors = plan.extent(kernel.parallel), max(plan.extent(kernel.reduced) // lanes, 1)
    most = VECTORS_IN_FLIGHT if lanes > 2 else 2 * VECTORS_IN_FLIGHT
    items = max(most // min(_loads_per_vector(kernel, lanes), 2 if plan.is_dynamic else most), 1)
    if not plan.is_dynamic:
        while items > 1 and rows * vectors < items * gpu.multiprocessors * LARGEST_TEAM:
            items //= 2
        # Neighbouring threads should cover whole 128-byte lines.
        items = min(items, max(vectors * lanes // 64, 1)) if lanes > 1 else items
    while _team_for(vectors, items) > LARGEST_TEAM and items < most:
        items *= 2
    team = max(_team_for(vectors, items), 2 * lanes if peels else 1, 1 if kernel.parallel else WARP)
    if team > LARGEST_TEAM:
        return None
    return team, items if not all(isinstance(axis.extent, int) for axis in kernel.reduced) else _ceil_div(vectors, team)


def _plan_rows(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    lanes, peels = _row_lanes(kernel, plan)
    tuned = partial(plan.tuned, is_constant=all(isinstance(axis.extent, int) for axis in kernel.reduced))
    if fit := _in_registers(gpu, kernel, plan, lanes, peels):
        team, items = fit
        rows_per_block = tuned("rows", max(BLOCK // 2 // team, 1)) if kernel.parallel else 1
        plan.add(kernel, Rows(lanes, Home.REGISTERS, tuned("team", team), items, rows_per_block, peels))
        return
    kernel = merge_passes(kernel)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    vector_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping_on_chip(kernel)) * lanes
    cluster = _power_of_two(_ceil_div(vectors * vector_bytes, ROW_BYTES_PER_BLOCK))
    stays_on_chip = len(passes_of(kernel)) > 1 and cluster <= (LARGEST_CLUSTER if gpu.has_clusters else 1)
    if stays_on_chip:
        while (
            gpu.has_clusters
            and cluster < LARGEST_CLUSTER
            and rows * cluster < gpu.multiprocessors
            and vectors > cluster * 1024
        ):
            cluster *= 2
        items = _ceil_div(vectors, cluster * LARGEST_TEAM)
        size = plan.tuned("cluster", cluster) if gpu.has_clusters else 1
        plan.add(kernel, Rows(lanes, Home.SHARED, LARGEST_TEAM, plan.tuned("items", items), 1, peels, size))
        return
    pieces = min(_ceil_div(gpu.multiprocessors * BLOCKS_PER_SM * 2, rows), vectors // (BLOCK * SHORTEST_PIECE))
    if not may_split or pieces < 2 or rows >= gpu.multiprocessors * 2:
        team = BLOCK if rows >= gpu.multiprocessors * BLOCKS_PER_SM or plan.is_dynamic else LARGEST_TEAM
        plan.add(kernel, Rows(lanes, Home.GLOBAL, team, 0, 1, peels))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, (), plan.prefix)
    plan.add(split.partial, Rows(lanes, Home.GLOBAL, BLOCK, 0, 1, peels, pieces=size))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))


def _plan_rows_and_columns(gpu: Gpu, kernel: Kernel, plan: Plan) -> None:
    lanes, _ = _row_lanes(kernel, plan)
    rows, vectors = plan.extent(kernel.parallel), plan.extent(kernel.reduced) // lanes
    most_items = max(48 // (lanes * sum(len(reduction.dtypes) for reduction in kernel.column_reductions)), 1)
    items = _power_of_two(_ceil_div(vectors, LARGEST_TEAM)) if vectors > 64 else 1
    if items > min(most_items, VECTORS_IN_FLIGHT) or scattered_axes(kernel, plan) or not kernel.reduces_innermost:
        parts, scratch = separate_columns(kernel, plan.prefix)
        plan.scratch += scratch
        for part in parts:
            plan_kernel(gpu, part, plan)
        return
    team = _team_for(vectors, items)
    rows_per_block = 1 << (max(LARGEST_TEAM // team, 1).bit_length() - 1)
    carriers = plan.tuned(
        "carriers", max(min(gpu.multiprocessors * (2 if items == 1 else 1), _ceil_div(rows, rows_per_block)), 1)
    )
    tuned = partial(plan.tuned, is_constant=all(isinstance(axis.extent, int) for axis in kernel.reduced))
    split = carry_columns(kernel, carriers, plan.prefix)
    schedule = Rows(lanes, Home.REGISTERS, tuned("team", team), items, tuned("rows", rows_per_block), carriers=carriers)
    plan.add(split.partial, schedule)
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))


def _plan_columns(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool) -> None:
    kept = scattered_axes(kernel, plan)
    probe = split_rows(kernel, 1, kept, plan.prefix).partial if kept else kernel
    state_bytes = sum(dtype.itemsize for reduction in probe.reductions for dtype in reduction.dtypes)
    lanes = _dividing(widest_lanes(probe), probe.axes[-1].extent)
    while lanes > 1 and state_bytes * lanes * BLOCK > COLUMN_STATE_BYTES:
        lanes //= 2
    vectors, length = plan.extent(probe.parallel) // lanes, plan.extent(probe.reduced)
    wanted_blocks = gpu.multiprocessors * BLOCKS_PER_SM
    across = min(_power_of_two(vectors), max(WARP, BLOCK // _power_of_two(_ceil_div(length, SHORTEST_PIECE))))
    # Narrower blocks make more of them, and waste fewer threads at the edge, down to whole 32-byte sectors.
    narrowest = 8 if lanes > 2 or may_split else 16
    while across > narrowest and (
        -vectors % across * 8 > vectors or (not may_split and vectors < across * gpu.multiprocessors)
    ):
        across //= 2
    down = min(BLOCK // across, _power_of_two(length))
    tiles = _ceil_div(vectors, across)
    pieces = max(min(wanted_blocks // tiles, length // (down * SHORTEST_PIECE)), 1) if may_split else 1
    geometry = lanes, plan.tuned("across", across), plan.tuned("down", down), plan.tuned("levels", down.bit_length())
    if pieces == 1 and not kept:
        plan.add(kernel, Columns(*geometry))
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    plan.add(split.partial, Columns(*geometry, size))
    plan_after_pieces(split, plan, partial(plan_kernel, gpu))

"""What all the heuristics ask about a kernel, and the numbers that they share."""

from meshfuse.graph.combiners import Simple
from meshfuse.graph.primitives import INSTRUCTIONS_PER_BYTE
from meshfuse.graph.symbolic import ceil_div, is_multiple, power_of_two
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import Apply, Load, Reduction
from meshfuse.targets.cuda.machine import VECTOR_BYTES, WARP
from meshfuse.targets.cuda.schedules import LARGEST_TEAM

BLOCKS_PER_SM = 4
BYTES_PER_BLOCK = 8 * 1024  # with fewer, starting blocks takes longer than moving their data
ROW_BYTES_PER_BLOCK = 64 * 1024  # so that an SM holds several blocks, and one loads while another computes
VECTORS_IN_FLIGHT = 4  # per thread, which with a half-full SM covers the latency of memory
SHORTEST_PIECE = 8  # vectors per thread, below which a second launch costs more than it gains
LINE_ELEMENTS = 64  # 16-bit elements in a line of the cache
FULL_WAVE = 0.85  # the fraction of the GPU's slots beyond which filling more gains nothing
_INSTRUCTIONS_OF_A_STATE = 6  # for an element to join a peak and a sum, or a mean and a variance
COLUMN_STATE_BYTES = 128  # per thread and vector; they pass through shared memory


def widest_lanes(kernel: Kernel) -> int:
    """The narrowest tensor gets 16-byte accesses, as long as the widest needs no more than two."""
    sizes = [access.buffer.dtype.itemsize for access in kernel.dominant_accesses]
    return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes), 16 if max(sizes) == 1 else 8)


def loaded_bytes(kernel: Kernel) -> int:
    """What the dominant loads read for one element."""
    return sum(access.buffer.dtype.itemsize for access in kernel.dominant_accesses if isinstance(access, Load))


def loads_per_vector(kernel: Kernel, lanes: int) -> int:
    """In 16-byte accesses."""
    return max(ceil_div(loaded_bytes(kernel) * lanes, VECTOR_BYTES), 1)


def element_bytes(kernel: Kernel) -> int:
    return sum(access.buffer.dtype.itemsize for access in kernel.dominant_accesses)


def instructions(kernel: Kernel) -> int:
    """For each element."""
    steps = [each for each in kernel.scalars if isinstance(each, Apply) and len(each.axes) == len(kernel.axes)]
    in_one_pass = [each for each in kernel.reductions if not isinstance(each.combiner, Simple)]
    return sum(step.primitive.cost for step in steps) + _INSTRUCTIONS_OF_A_STATE * len(in_one_pass)


def instructions_hidden(kernel: Kernel) -> int:
    """How many a GPU runs for an element in the time that memory takes to move it."""
    return INSTRUCTIONS_PER_BYTE * element_bytes(kernel)


def in_flight(lanes: int) -> int:
    return VECTORS_IN_FLIGHT if lanes > 2 else 2 * VECTORS_IN_FLIGHT


def unroll_for(kernel: Kernel, lanes: int) -> int:
    return in_flight(lanes) // (1 if loads_per_vector(kernel, lanes) <= 2 else 2)


def state_bytes(reductions: list[Reduction]) -> int:
    return sum(dtype.itemsize for reduction in reductions for dtype in reduction.dtypes)


def merging_bytes(reductions: list[Reduction]) -> int:
    """The most shared memory that rows take to merge their states: two for each warp, and one for the cluster."""
    for_clusters = VECTOR_BYTES * sum(len(reduction.dtypes) for reduction in reductions)
    return 2 * (LARGEST_TEAM // WARP) * state_bytes(reductions) + for_clusters


def has_whole_vectors(kernel: Kernel) -> bool:
    return is_multiple(extent_of(kernel.axes[-1:]), widest_lanes(kernel))


def has_fixed_rows(kernel: Kernel) -> bool:
    return all(isinstance(axis.extent, int) for axis in kernel.reduced)


def filling_waves(tiles: int, slots: int) -> int:
    """The fewest pieces to a tile that leave few of the GPU's slots empty in the last wave of blocks."""
    choices = [max(waves * slots // tiles, 1) for waves in (1, 2, 3)]
    return max(choices, key=lambda pieces: min(pieces * tiles / (ceil_div(pieces * tiles, slots) * slots), FULL_WAVE))


def team_for(vectors: int, items: int) -> int:
    threads = ceil_div(vectors, items)
    return power_of_two(threads) if threads <= WARP else ceil_div(threads, WARP) * WARP

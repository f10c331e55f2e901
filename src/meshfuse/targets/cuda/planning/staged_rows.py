"""The schedule for short rows that start misaligned: a block copies its rows through shared memory in whole vectors."""

from collections.abc import Sequence

from meshfuse.graph.symbolic import ceil_div
from meshfuse.kernel.ir import Access, Kernel, extent_of
from meshfuse.loops.positions import dividing
from meshfuse.targets.cuda.planning.measures import (
    ROW_BYTES_PER_BLOCK,
    has_whole_vectors,
    loads_per_vector,
    team_for,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import BLOCK, LARGEST_TEAM, Residence, Rows
from meshfuse.targets.cuda.staging import dense_accesses

LONGEST_STAGED_ROW = 256  # elements; in a longer row, peeling the ends costs less than staging all of it
ALWAYS_STAGED_ROW = 96  # elements; up to here, staging wins even if teams wait for one bank
STAGED_ELEMENTS = 32  # per thread, in registers
BANKS_BYTES = 128  # of shared memory, after which the same bank comes again


def staged_rows(kernel: Kernel, can_peel: bool) -> Rows | None:
    """None if the rows cannot be staged, or are quicker without it."""
    length, accesses = extent_of(kernel.reduced), dense_accesses(kernel)
    if not isinstance(length, int) or length > LONGEST_STAGED_ROW or has_whole_vectors(kernel) or not kernel.parallel:
        return None
    # Teams whose rows are a multiple of four long meet in the same banks.
    is_better_peeled = can_peel and (length % 4 == 0 or _loads_other_rows(kernel))
    if kernel.axes != (*kernel.parallel, *kernel.reduced) or is_better_peeled:
        return None
    widest = widest_lanes(kernel)
    lanes = dividing(widest, kernel.axes[-1].extent)
    most_items = max(STAGED_ELEMENTS // lanes // ceil_div(loads_per_vector(kernel, widest), 2), 1)
    team = team_for(max(length // lanes, 1), most_items)
    rows = max(BLOCK // 2 // team, widest)
    staged_bytes = rows * length * sum(access.buffer.dtype.itemsize for access in accesses)
    if not 0 < staged_bytes <= ROW_BYTES_PER_BLOCK or team * rows > LARGEST_TEAM:
        return None
    if lanes == 1 and length > ALWAYS_STAGED_ROW and _teams_share_banks(accesses, length, team):
        return None
    return Rows(lanes, Residence.REGISTERS, team, ceil_div(length // lanes, team), rows, staged_lanes=widest)


def _teams_share_banks(accesses: Sequence[Access], length: int, team: int) -> bool:
    """Whether neighbouring rows start so near the same bank of shared memory that a warp's teams would take turns."""
    all_banks = BANKS_BYTES // min(access.buffer.dtype.itemsize for access in accesses)
    return 2 * min(length % all_banks, -length % all_banks) <= team


def _loads_other_rows(kernel: Kernel) -> bool:
    """Whether it reads rows that cannot be staged, such as those of a bias that a whole batch shares."""
    others = set(kernel.loads).difference(dense_accesses(kernel))
    return any(kernel.axes[-1] in load.axes and kernel.parallel[-1] in load.axes for load in others)

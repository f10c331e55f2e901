"""What all the heuristics ask about a kernel, and the numbers that they share."""

from meshfuse.graph.symbolic import Size, is_multiple
from meshfuse.kernel.ir import Kernel, Store, extent_of
from meshfuse.kernel.scalars import Apply, Load, Scalar
from meshfuse.kernel.selection import Selection
from meshfuse.loops.row_passes import cost_of, handed_on
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.plan import Plan

KEPT_BYTES = 1 << 20  # half of the smallest stack that glibc gives a thread by default
PEELED_ROW = 2048  # elements of a row that repay a masked vector at each end
WORK_PER_THREAD = 100_000  # element-instructions that repay waking a thread
SHORTEST_VECTOR = 6  # elements; a vector along fewer would be mostly empty
WORTH_KEEPING = 10  # instructions that cost more than storing a value and loading it again
SORTING_COST = 60  # instructions for each key
TASKS_PER_THREAD = 4  # with as many, an uneven last task hardly matters


def threads_for(kernel: Kernel, *plans: Plan) -> int:
    """How many threads the kernel has work for."""
    cost = 2 * len(kernel.accesses) + sum(s.primitive.cost for s in kernel.scalars if isinstance(s, Apply) and s.axes)
    elements = sum(plan.extent(kernel.axes) for plan in plans)
    if kernel.rankings:
        elements, cost = plans[0].extent(Selection(kernel).source.axes), cost + SORTING_COST
    elif kernel.segments:
        elements += plans[0].extent((*kernel.inner_axes, *kernel.axes[1:]))
    return max(elements * cost // WORK_PER_THREAD, 1)


def is_tiny(extent: Size) -> bool:
    return isinstance(extent, int) and extent < SHORTEST_VECTOR


def fills_vectors_along_rows(kernel: Kernel) -> bool:
    """Rows of a few elements would leave most lanes empty, so each lane takes a row of its own instead."""
    return kernel.reduces_innermost and not (is_tiny(extent_of(kernel.reduced)) and kernel.parallel)


def overflows_the_cache(cpu: Cpu, kernel: Kernel, plan: Plan) -> bool:
    """Whether it moves so much that its first results would leave the last cache before anything reads them."""
    stored_bytes = plan.extent(kernel.axes) * sum(store.buffer.dtype.itemsize for store in kernel.element_stores)
    loaded = {load.buffer for load in kernel.dominant_accesses if isinstance(load, Load)}
    loaded_bytes = plan.extent(kernel.axes) * sum(buffer.dtype.itemsize for buffer in loaded)
    return bool(stored_bytes) and stored_bytes + max(stored_bytes, loaded_bytes) >= cpu.processor.last_cache_bytes


def non_temporal_and_peeled(cpu: Cpu, kernel: Kernel, plan: Plan) -> tuple[bool, bool]:
    """Only aligned stores can go past the cache. Misaligned rows get them by peeling, if they are long."""
    if not overflows_the_cache(cpu, kernel, plan):
        return False, False
    store, inner = kernel.leading_access, kernel.axes[-1]
    if not isinstance(store, Store) or is_multiple(store.offset - inner, WIDEST_VECTOR):
        return True, False
    is_long = plan.size(inner.extent) >= PEELED_ROW
    return is_long, is_long


def pieces_for(cpu: Cpu, kernel: Kernel, plan: Plan, tasks: int) -> int:
    """Into how many pieces to cut each of `tasks`, so that every thread has about as much to do."""
    threads = min(cpu.threads, threads_for(kernel, plan))
    return 1 if tasks % threads == 0 or tasks >= TASKS_PER_THREAD * threads else threads


def worth_keeping(kernel: Kernel) -> list[Scalar]:
    return [scalar for scalar in handed_on(kernel) if cost_of(scalar) >= WORTH_KEEPING]


def room_for(cpu: Cpu, kernel: Kernel, plan: Plan) -> int:
    """How many elements to keep on the stack for each costly value of a row, or 0 to compute them again.

    It is one of two sizes, so that a row's length can vary without compiling.
    """
    element_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping(kernel))
    if len(kernel.reduced) > 1 or not element_bytes:
        return 0
    most = KEPT_BYTES // element_bytes
    return next(
        (room for room in (min(cpu.processor.cached_row, most), most) if plan.extent(kernel.reduced) <= room), 0
    )

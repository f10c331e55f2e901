"""Schedules for kernels that reduce both ways, as the backward pass of a norm does."""

from collections.abc import Iterator

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import carry_columns
from meshfuse.targets.cpu.machine import Cpu
from meshfuse.targets.cpu.planning.measures import fills_vectors_along_rows, overflows_the_cache, room_for, threads_for
from meshfuse.targets.cpu.schedules import Rows
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

CARRIED_ROWS = 128  # a carrier sums its rows one after another in float32, and with so few it does not drift


def candidates(planner: Planner, cpu: Cpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    is_cached = plan.extent(kernel.reduced) <= cpu.processor.cached_row
    if len(kernel.reduced) > 1 or not is_cached or not fills_vectors_along_rows(kernel):
        return
    threads = min(cpu.threads, threads_for(kernel, plan))
    per_thread = -(-plan.extent(kernel.parallel) // (CARRIED_ROWS * threads))
    plan, carriers = plan.tuned("carriers", threads * per_thread or 1)
    split = carry_columns(kernel, carriers, plan.prefix)
    schedule = Rows(room_for(cpu, kernel, plan), overflows_the_cache(cpu, kernel, plan), carriers=carriers)
    yield planner.after_pieces(split, plan.then(split.partial, schedule))

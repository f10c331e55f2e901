"""Schedules for kernels that reduce both ways, as the backward pass of a norm does."""

from collections.abc import Iterator
from dataclasses import replace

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
    per_thread = -(-plan.extent(kernel.down) // (CARRIED_ROWS * threads))
    carriers, room = threads * per_thread or 1, room_for(cpu, kernel, plan)
    non_temporal = overflows_the_cache(cpu, kernel, plan)
    yield _carried(planner, kernel, plan, carriers, Rows(room, non_temporal))
    yield _carried(planner, kernel, plan, carriers, Rows(room, non_temporal=False))
    yield _carried(planner, kernel, plan, carriers, Rows(0, non_temporal))


def _carried(planner: Planner, kernel: Kernel, plan: Plan, carriers: int, schedule: Rows) -> Plan:
    plan, size = plan.tuned("carriers", carriers)
    split = carry_columns(kernel, size, plan.prefix)
    return planner.after_pieces(split, plan.then(split.partial, replace(schedule, carriers=size)))

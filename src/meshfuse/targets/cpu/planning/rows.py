"""Schedules for reductions along the innermost axis."""

from collections.abc import Iterator

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import split_rows
from meshfuse.loops.row_passes import merge_passes
from meshfuse.targets.cpu.machine import Cpu
from meshfuse.targets.cpu.planning.measures import non_temporal_and_peeled, overflows_the_cache, pieces_for, room_for
from meshfuse.targets.cpu.schedules import Rows
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner


def candidates(planner: Planner, cpu: Cpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    is_cached, room = plan.extent(kernel.reduced) <= cpu.processor.cached_row, room_for(cpu, kernel, plan)
    pieces = pieces_for(cpu, kernel, plan, plan.extent(kernel.parallel)) if may_split and not is_cached else 1
    if pieces > 1:
        in_pieces, size = plan.tuned("pieces", pieces)
        split = split_rows(merge_passes(kernel), size, (), plan.prefix)
        schedule = Rows(0, overflows_the_cache(cpu, split.partial, plan), pieces=size)
        yield planner.after_pieces(split, in_pieces.then(split.partial, schedule))
    stores = non_temporal_and_peeled(cpu, kernel, plan)
    if is_cached or room:
        yield plan.then(kernel, Rows(room, *stores))
    yield plan.then(merge_passes(kernel), Rows(0, *stores))
    if any(stores):  # the cache may be larger than the planner assumes
        yield plan.then(kernel if is_cached or room else merge_passes(kernel), Rows(room, non_temporal=False))
    yield plan.then(kernel, Rows(0, *stores))

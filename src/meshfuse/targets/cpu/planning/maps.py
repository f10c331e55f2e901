"""Schedules for kernels that reduce nothing."""

from collections.abc import Iterator

from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.loops.tiles import crosswise_axes
from meshfuse.targets.cpu.machine import Cpu
from meshfuse.targets.cpu.planning.measures import is_tiny, non_temporal_and_peeled, overflows_the_cache
from meshfuse.targets.cpu.schedules import Map, Tiles
from meshfuse.targets.plan import Plan


def candidates(cpu: Cpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    non_temporal = overflows_the_cache(cpu, kernel, plan)
    if across := crosswise_axes(kernel):
        yield plan.then(kernel, Tiles(across, non_temporal))
        if non_temporal:
            yield plan.then(kernel, Tiles(across, non_temporal=False))
    if is_tiny(extent_of(kernel.axes[-1:])):
        yield plan.then(kernel, Map(len(kernel.axes), non_temporal))
    if kernel.axes:
        yield plan.then(kernel, Map(1, *non_temporal_and_peeled(cpu, kernel, plan)))
        if non_temporal:  # the cache may be larger than the planner assumes
            yield plan.then(kernel, Map(1, non_temporal=False))

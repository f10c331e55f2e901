"""The loops of the CPU schedules that reduce nothing."""

import functools

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, ceil_div
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.loops.tiles import emit_tile, innermost_axes, untiled_axes
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.prefetching import RUN_PREFETCH, few_streams, prefetch
from meshfuse.targets.cpu.schedules import CHUNK, Map, Tiles
from meshfuse.targets.cpu.walks import Run, tasks

_TILE_BLOCK = (16, 8)  # tiles across and along a block that stays in the cache
_TILE_PREFETCH = 64  # bytes; the processor does not follow so many short lines


def flat(code: CpuCode, kernel: Kernel, schedule: Map) -> None:
    split = len(kernel.axes) - schedule.vector_axes
    outer, inner = kernel.axes[:split], kernel.axes[split:]
    chunks = Axis("chunk", ceil_div(extent_of(inner), CHUNK))
    streams = few_streams(kernel)
    with tasks(code, (*outer, chunks)) as (task, numbers):
        if not inner:
            task.store(kernel.stores)
            return
        head = task.misaligned_head(kernel, code.lanes) if schedule.peels else 0
        for ((point, _),) in Run(task, inner, (numbers[chunks], CHUNK), head).batches(1):
            prefetch(streams, point, RUN_PREFETCH)
            point.store(kernel.stores)


def tiles(code: CpuCode, kernel: Kernel, schedule: Tiles) -> None:
    counts = [ceil_div(extent_of(axes), code.lanes) for axes in (schedule.across, innermost_axes(kernel))]
    blocks = list(map(Axis, ("block_across", "block_along"), map(ceil_div, counts, _TILE_BLOCK)))
    prefetch_line = functools.partial(prefetch, bytes_ahead=_TILE_PREFETCH)
    with tasks(code, (*untiled_axes(kernel, schedule.across), *blocks)) as (task, numbers):
        firsts = [numbers[block] * side for block, side in zip(blocks, _TILE_BLOCK)]
        ends = [
            (first + side).map(P.minimum, code.size(count)) for first, side, count in zip(firsts, _TILE_BLOCK, counts)
        ]
        with code.loop(firsts[0], ends[0]) as across, code.loop(firsts[1], ends[1]) as along:
            emit_tile(
                kernel, task, schedule.across, code.lanes, (across, along), unrolled=False, prefetch=prefetch_line
            )

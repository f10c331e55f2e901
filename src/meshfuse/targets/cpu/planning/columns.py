"""Schedules for reductions along outer axes, where vectors run across neighbouring results."""

from collections.abc import Iterator

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import split_rows
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.cpu.planning.measures import overflows_the_cache, pieces_for
from meshfuse.targets.cpu.schedules import Columns
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.splitting import widened_columns

FEW_COLUMNS = 4 * WIDEST_VECTOR  # of which a masked last vector is a large part
SHORTEST_SPLIT = 64  # positions down a column that repay a second launch
NARROWER_TILES = (16 * WIDEST_VECTOR, 4 * WIDEST_VECTOR)  # columns, which may stay in the cache between passes


def candidates(planner: Planner, cpu: Cpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    widened, kept = kernel, tuple[Axis, ...]()
    if may_split and (kernel.reduces_innermost or plan.extent(kernel.axes[-1:]) < FEW_COLUMNS):
        widened, kept = widened_columns(kernel, plan, WIDEST_VECTOR)
    tiles = plan.extent(kernel.parallel[:-1])
    if not kept:
        tiles *= -(-plan.extent(kernel.parallel[-1:]) // cpu.processor.column_tile)
    is_long = plan.extent(kernel.reduced) >= SHORTEST_SPLIT
    pieces = pieces_for(cpu, widened, plan, tiles) if may_split and is_long else 1

    def in_pieces(count: int) -> Plan:
        cut, size = plan.tuned("pieces", count)
        split = split_rows(widened, size, kept, plan.prefix)
        return planner.after_pieces(split, cut.then(split.partial, Columns(size)))

    if pieces > 1 or kept:
        yield in_pieces(pieces)
    if kernel.parallel:
        non_temporal = overflows_the_cache(cpu, kernel, plan)
        yield plan.then(kernel, Columns(non_temporal=non_temporal))
        narrower = (width for width in NARROWER_TILES if width < plan.extent(kernel.parallel[-1:]))
        yield from (plan.then(kernel, Columns(None, width, non_temporal)) for width in narrower)
    if may_split and is_long and cpu.threads > 1:
        yield in_pieces(cpu.threads)

"""Schedules for reductions along outer axes, where vectors run across neighbouring results."""

from collections.abc import Iterator

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import split_rows
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.cpu.planning.measures import pieces_for
from meshfuse.targets.cpu.schedules import Columns
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.splitting import widened_columns

FEW_COLUMNS = 4 * WIDEST_VECTOR  # of which a masked last vector is a large part
SHORTEST_SPLIT = 64  # positions down a column that repay a second launch


def candidates(planner: Planner, cpu: Cpu, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
    widened, kept = kernel, tuple[Axis, ...]()
    if may_split and (kernel.reduces_innermost or plan.extent(kernel.axes[-1:]) < FEW_COLUMNS):
        widened, kept = widened_columns(kernel, plan, WIDEST_VECTOR)
    tiles = plan.extent(kernel.parallel[:-1])
    if not kept:
        tiles *= -(-plan.extent(kernel.parallel[-1:]) // cpu.processor.column_tile)
    is_long = plan.extent(kernel.reduced) >= SHORTEST_SPLIT
    pieces = pieces_for(cpu, widened, plan, tiles) if may_split and is_long else 1
    if pieces > 1 or kept:
        in_pieces, size = plan.tuned("pieces", pieces)
        split = split_rows(widened, size, kept, plan.prefix)
        yield planner.after_pieces(split, in_pieces.then(split.partial, Columns(size)))
    if kernel.parallel:
        yield plan.then(kernel, Columns())

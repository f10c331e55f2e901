"""Schedules for attention with a few queries."""

from collections.abc import Iterator

from meshfuse.graph.symbolic import ceil_div
from meshfuse.kernel.attention import Attending
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.split import split_outermost
from meshfuse.targets.cpu.machine import Cpu
from meshfuse.targets.cpu.planning.measures import pieces_for
from meshfuse.targets.cpu.schedules import FewQueries
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

TALLEST_TILE = 8  # queries, each with its own vector of sums in a register
SHORTEST_PIECE = 256  # tokens that repay a second launch


def candidates(planner: Planner, cpu: Cpu, attention: Attending, plan: Plan) -> Iterator[Plan]:
    all_rows = plan.extent(attention.rows)
    rows = TALLEST_TILE // 2
    if isinstance(extent_of(attention.rows), int):
        rows = ceil_div(all_rows, ceil_div(all_rows, TALLEST_TILE))
    tasks = plan.extent(attention.batch) * ceil_div(all_rows, rows)
    pieces = min(pieces_for(cpu, attention.kernel, plan, tasks), plan.extent(attention.tokens) // SHORTEST_PIECE)
    if pieces > 1:
        yield _in_pieces(planner, attention, plan, rows, pieces)
    yield plan.then(attention.kernel, FewQueries(rows))
    if plan.extent(attention.tokens) >= 2 * pieces * SHORTEST_PIECE > 0:
        yield _in_pieces(planner, attention, plan, rows, 2 * pieces)
    if rows > 1:
        yield plan.then(attention.kernel, FewQueries(ceil_div(rows, 2)))


def _in_pieces(planner: Planner, attention: Attending, plan: Plan, rows: int, pieces: int) -> Plan:
    plan, size = plan.tuned("pieces", pieces)
    split = split_outermost(attention.kernel, size, plan.prefix)
    return planner.after_pieces(split, plan.then(split.partial, FewQueries(rows, size)))

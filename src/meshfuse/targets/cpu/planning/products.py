"""Schedules for skinny products."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import ceil_div
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.products import Product, store_activations
from meshfuse.targets.cpu.machine import Cpu
from meshfuse.targets.cpu.planning.measures import KEPT_BYTES
from meshfuse.targets.cpu.products import staged_pitch
from meshfuse.targets.cpu.schedules import Skinny
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

TALLEST_TILE = 4  # rows; with as many places, each vector that is loaded is used four times
TALLEST_TASK = 32  # rows
MOST_STREAMS = 4  # rows of weights that are read at once; more would fall in the same sets of the first cache
SLAB_OF_COLUMNS = 8  # the same, where the weights run along the columns and each row of them is used only briefly
LONGEST_STRETCH = 1024  # columns, which make a run that memory delivers at full speed
LONGEST_SUM = 1 << 16  # terms that are added up in float32 without drifting


def candidates(planner: Planner, cpu: Cpu, product: Product, plan: Plan) -> Iterator[Plan]:
    if plan.extent(product.depth) > LONGEST_SUM:
        return
    schedule = _schedule(cpu, product, plan)
    staged_bytes = 4 * schedule.task_rows * staged_pitch(product) * len(product.activations)
    can_stage = isinstance(extent_of(product.depth), int) and staged_bytes <= KEPT_BYTES
    if can_stage:
        yield plan.then(product.kernel, replace(schedule, is_staged=True))
    if product.loads_activations:
        yield plan.then(product.kernel, schedule)
    else:
        yield planner.in_turn(*store_activations(product, plan.prefix), plan)
    if can_stage or product.loads_activations:
        for other in _variations(product, replace(schedule, is_staged=can_stage)):
            yield plan.then(product.kernel, other)


def _variations(product: Product, guess: Skinny) -> Iterator[Skinny]:
    if guess.slab:
        yield replace(guess, slab=2 * guess.slab)
    if guess.breadth % 2 == 0:
        yield replace(guess, breadth=guess.breadth // 2)
    if guess.stretch % (2 * guess.breadth) == 0:
        yield replace(guess, breadth=2 * guess.breadth)
        if product.runs_along_columns:  # otherwise a stretch is exactly one vector of results
            yield replace(guess, stretch=guess.stretch // 2)


def _schedule(cpu: Cpu, product: Product, plan: Plan) -> Skinny:
    processor, dots = cpu.processor, len(product.dots)
    task_rows = plan.extent(product.rows)
    if not isinstance(extent_of(product.rows), int):  # so that few variants serve all counts
        task_rows = TALLEST_TILE if task_rows <= TALLEST_TILE else TALLEST_TASK // 2
    task_rows = ceil_div(task_rows, ceil_div(task_rows, TALLEST_TASK))
    rows = ceil_div(task_rows, ceil_div(task_rows, TALLEST_TILE))
    breadth = _power_of_two_within(processor.vector_registers // 2 // (rows * dots))  # half of them hold sums
    if not product.runs_along_columns:
        # A slab's activations stay in the first cache while every column of a stretch meets them.
        row_bytes = 4 * task_rows * len(product.activations)
        slab = max(_power_of_two_within(processor.first_cache_bytes // 2 // row_bytes), 4 * processor.lanes)
        breadth = min(breadth, _power_of_two_within(MOST_STREAMS // dots))
        return Skinny(rows, breadth, task_rows, processor.lanes, slab if task_rows > rows else None, False)
    vectors = ceil_div(plan.extent(product.columns), processor.lanes)
    sharers = ceil_div(cpu.threads, plan.extent(product.batch))
    longest = min(LONGEST_STRETCH, processor.first_cache_bytes // (4 * task_rows * dots)) // processor.lanes
    stretch = ceil_div(vectors, ceil_div(vectors, max(longest, 1) * sharers) * sharers)
    if not isinstance(extent_of(product.columns), int):
        stretch = _power_of_two_within(stretch)
    breadth = min(breadth, MOST_STREAMS, stretch)
    return Skinny(rows, breadth, task_rows, ceil_div(stretch, breadth) * breadth, SLAB_OF_COLUMNS, False)


def _power_of_two_within(limit: int) -> int:
    """At least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)

"""Schedules for skinny products."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.symbolic import ceil_div
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.products import Product, store_activations
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.cpu.planning.measures import KEPT_BYTES
from meshfuse.targets.cpu.products import staged_pitch
from meshfuse.targets.cpu.schedules import Skinny
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

TALLEST_TILE = 4  # rows; with as many columns, each vector that is loaded is used four times
MOST_STREAMS = 4  # rows of weights that are read at once; more would fall in the same sets of the first cache
LONGEST_SUM = 1 << 16  # terms that a vector of float32 adds up without drifting


def candidates(planner: Planner, cpu: Cpu, product: Product, plan: Plan) -> Iterator[Plan]:
    if plan.extent(product.depth) > LONGEST_SUM and not product.runs_along_columns:
        return
    all_rows, is_fixed = plan.extent(product.rows), isinstance(extent_of(product.rows), int)
    rows = ceil_div(all_rows, ceil_div(all_rows, TALLEST_TILE)) if is_fixed else TALLEST_TILE
    # Half of the registers hold sums.
    breadth = max(cpu.processor.vector_registers // 2 // (rows * len(product.dots)), 1)
    breadth = 1 << (breadth.bit_length() - 1)
    if product.runs_along_columns:
        vectors = plan.extent(product.batch) * plan.extent(product.columns) // cpu.processor.lanes
        while breadth > 1 and vectors < breadth * cpu.threads:
            breadth //= 2
    else:
        breadth = min(breadth, max(MOST_STREAMS // len(product.dots), 1))
    schedule = Skinny(rows, breadth, staged_rows=0)

    staged_rows = all_rows if is_fixed else max(1 << (all_rows - 1).bit_length(), WIDEST_VECTOR)
    staged_bytes = 4 * staged_rows * staged_pitch(product) * len(product.activations)
    if isinstance(extent_of(product.depth), int) and staged_bytes <= KEPT_BYTES:
        yield plan.then(product.kernel, replace(schedule, staged_rows=staged_rows))
    if product.loads_activations:
        yield plan.then(product.kernel, schedule)
    else:
        yield planner.in_turn(*store_activations(product, plan.prefix), plan)

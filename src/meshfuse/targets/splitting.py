"""When both targets split a reduction over several launches, and what follows the first."""

import math
from collections.abc import Callable

from meshfuse.graph.symbolic import Axis, is_multiple
from meshfuse.kernel.axes import split_axis
from meshfuse.kernel.ir import Kernel, stride_along
from meshfuse.kernel.scalars import Load, Rewriter
from meshfuse.kernel.split import Scratch, Split, separate_columns, transpose_first
from meshfuse.loops.tiles import crosswise_accesses, crosswise_axes
from meshfuse.targets.target import Plan

_SHORT_RUN = 128
_MANY_RUNS = 16
_WORTH_TRANSPOSING = 1 << 18  # elements

Planner = Callable[[Kernel, Plan, bool], None]


def scattered_axes(kernel: Kernel, plan: Plan) -> tuple[Axis, ...]:
    """The innermost axis, if a row is many short runs along it with other rows in between.

    That is group norm in channels-last, or batch norm on small images. It is read best as columns: reduce the outer
    axes first, and the short one afterwards.
    """
    if len(kernel.reduced) < 2 or not kernel.reduces_innermost or kernel.axes[-2] in kernel.reduced:
        return ()
    is_scattered = plan.extent(kernel.axes[-1:]) < _SHORT_RUN and plan.extent(kernel.reduced[:-1]) >= _MANY_RUNS
    return kernel.axes[-1:] if is_scattered else ()


def widened_columns(kernel: Kernel, plan: Plan, lanes: int) -> tuple[Kernel, tuple[Axis, ...]]:
    """The kernel, and the reduced axes that its first launch should treat as more columns.

    If the columns do not fill whole vectors, those of several neighbouring rows side by side do.
    """
    if kept := scattered_axes(kernel, plan):
        return kernel, kept
    inner, down = kernel.axes[-1], kernel.reduced[-1]
    factor = lanes // math.gcd(lanes, inner.extent) if isinstance(inner.extent, int) else 1
    if factor == 1 or kernel.axes[-2] != down or not is_multiple(down.extent, factor):
        return kernel, ()
    is_dense = all(stride_along(access, down) == inner.extent for access in kernel.dominant_accesses)
    if not is_dense or plan.size(down.extent) < factor * _MANY_RUNS * 4:
        return kernel, ()
    high, low = split_axis(down, down.extent // factor, factor)
    return kernel.rewritten(Rewriter({down: high * factor + low})), (low,)


def plan_after_pieces(split: Split, plan: Plan, planner: Planner) -> None:
    plan.scratch += split.scratch
    planner(split.finish, plan, False)
    if split.rest:
        planner(split.rest, plan, True)


def plan_separately(kernel: Kernel, plan: Plan, planner: Planner) -> None:
    """Rows first, and then columns."""
    plan_in_turn(*separate_columns(kernel, f"{plan.prefix}passed_"), plan, planner)


def plan_transposed(kernel: Kernel, plan: Plan, planner: Planner) -> bool:
    """If a large reduction reads a tensor against its grain, copying it in tiles first is the faster way."""
    is_large_reduction = kernel.reduced and plan.extent(kernel.axes) >= _WORTH_TRANSPOSING
    across = crosswise_axes(kernel, plan.size) if is_large_reduction else ()
    accesses = crosswise_accesses(kernel, across) if across else []
    loads = tuple(a for a in accesses if isinstance(a, Load) and a.stage == 0 and len(a.axes) == len(kernel.axes))
    if loads:
        plan_in_turn(*transpose_first(kernel, loads, plan.prefix), plan, planner)
    return bool(loads)


def plan_in_turn(parts: list[Kernel], scratch: Scratch, plan: Plan, planner: Planner) -> None:
    plan.scratch += scratch
    for part in parts:
        planner(part, plan, True)

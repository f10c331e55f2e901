"""When both targets split a reduction over several launches, and what follows the first."""

from collections.abc import Callable

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.split import Split, separate_columns
from meshfuse.targets.target import Plan

_SHORT_RUN = 128
_MANY_RUNS = 16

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


def plan_after_pieces(split: Split, plan: Plan, planner: Planner) -> None:
    plan.scratch += split.scratch
    planner(split.finish, plan, False)
    if split.rest:
        planner(split.rest, plan, True)


def plan_separately(kernel: Kernel, plan: Plan, planner: Planner) -> None:
    """Rows first, and then columns."""
    parts, scratch = separate_columns(kernel, f"{plan.prefix}passed_")
    plan.scratch += scratch
    for part in parts:
        planner(part, plan, True)

"""Writes what a measurement found to the log."""

from collections.abc import Sequence
from typing import Any

from meshfuse.graph.symbolic import Expr
from meshfuse.kernel.ir import Launchable
from meshfuse.support.log import logger
from meshfuse.targets.plan import Plan
from meshfuse.targets.tuning.race import Result


def log_findings(name: str, kernel: Launchable, extents: Sequence[int], plans: Sequence[Plan], result: Result) -> None:
    """A heading, and a line for each candidate. The first is the best guess, and the winner has a star."""
    dtypes = " ".join(f"{buffer}:{str(buffer.dtype).removeprefix('torch.')}" for buffer in kernel.buffers)
    lines = [f"measured {name}, extents {extents}, {dtypes}"]
    for number, (plan, times) in enumerate(zip(plans, result.times)):
        microseconds = " / ".join(f"{seconds * 1e6:.1f}" for seconds in times)
        schedules = ", then ".join(_in_numbers(schedule, plan) for _, schedule in plan.launches)
        lines.append(f"{'*' if number == result.winner else ' '} {microseconds} us  {schedules}")
    logger.info("%s", "\n".join(lines))


def _in_numbers(schedule: Any, plan: Plan) -> str:
    """Its fields that are set, each with its value for the plan's sizes."""
    fields = {name: plan.size(x) if isinstance(x, Expr) else x for name, x in vars(schedule).items() if x}
    return f"{type(schedule).__name__}({', '.join(f'{name}={value}' for name, value in fields.items())})"

"""A target whose planner puts first the legal plan that has a requested vector width and block size."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from meshfuse import targets
from meshfuse.kernel.ir import Kernel
from meshfuse.targets.cuda import schedules as cuda
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.target import Target


class Shape(NamedTuple):
    """Of a launch. In a request, None leaves the choice to the compiler. A CPU's launch has no block."""

    vector_width: int | None = None
    block_size: int | None = None


class Steering:
    def __init__(self, wanted: Shape) -> None:
        self.wanted = wanted
        self.chosen: dict[Shape, None] = {}  # for the kernels that have been planned so far, in that order

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """To the programs that are compiled within this, for as long as they live."""
        token = targets.adapter.set(lambda target: cast(Target, _SteeredTarget(target, self)))
        try:
            yield
        finally:
            targets.adapter.reset(token)


@dataclass(frozen=True)
class _SteeredTarget:
    target: Target
    steering: Steering

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def planner(self, fraction: float = 1.0) -> Planner:
        return cast(Planner, _SteeredPlanner(self.target.planner(fraction), self.target, self.steering))


@dataclass(frozen=True)
class _SteeredPlanner:
    planner: Planner
    target: Target
    steering: Steering

    def candidates(self, kernel: Kernel, plan: Plan, may_split: bool = True) -> Iterator[Plan]:
        """If no plan has both numbers, the width counts for more. Among equals, the planner's order stands."""
        wanted, first_launch = self.steering.wanted, len(plan.launches)

        def misses(candidate: Plan) -> list[bool]:
            shape = _shape_of(candidate, first_launch, self.target)
            return [asked not in (None, given) for asked, given in zip(wanted, shape)]

        ranked = sorted(self.planner.candidates(kernel, plan, may_split), key=misses)
        self.steering.chosen[_shape_of(ranked[0], first_launch, self.target)] = None
        return iter(ranked)


def _shape_of(plan: Plan, first_launch: int, target: Target) -> Shape:
    """Of the launch that does most of a kernel's work."""
    kernel, schedule = max(plan.launches[first_launch:], key=lambda launch: plan.extent(launch[0].axes))
    match schedule:
        case cuda.Map():
            lanes, block = schedule.lanes, [schedule.threads]
        case cuda.Tiles():
            lanes, block = schedule.lanes, [*schedule.block]
        case cuda.SharedTiles():
            lanes, block = min(schedule.lanes), [schedule.threads]
        case cuda.Rows() | cuda.Network():
            return Shape(schedule.lanes, plan.size(schedule.team) * plan.size(schedule.rows_per_block))
        case cuda.Columns():
            return Shape(schedule.lanes, plan.size(schedule.across) * plan.size(schedule.down))
        case _:
            return Shape() if isinstance(schedule, cuda.Schedule) else Shape(target.lanes(kernel))
    return Shape(lanes, math.prod(block))

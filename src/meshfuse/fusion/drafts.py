"""Steps while fusion is still joining them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from meshfuse.fusion.steps import Step
from meshfuse.graph.ir import Node, Store
from meshfuse.kernel.ir import Kernel, together

_MOST_MOVED = 4


@dataclass(eq=False)
class Draft:
    """A step that may still merge with others."""

    nodes: list[Node]
    kernel: Kernel | None
    time: float
    calls_before: int
    needs: set[Draft] = field(default_factory=set)
    needed_by: set[Draft] = field(default_factory=set)
    merged_into: Draft | None = None
    boundaries: dict[Draft, str] = field(default_factory=dict)  # why it is apart from each step that it reads from
    beside: list[Kernel] = field(default_factory=list)  # the other parts of its group

    @property
    def device(self) -> torch.device:
        return self.nodes[0].device

    @property
    def current(self) -> Draft:
        step = self
        while step.merged_into:
            step = step.merged_into
        return step


def can_hoist(earlier: Draft, later: Draft) -> bool:
    """Whether the later step could run right after the earlier."""
    return all(need is earlier or need.time < earlier.time for need in later.needs)


def can_sink(earlier: Draft, later: Draft) -> bool:
    """Whether the earlier step could run right before the later."""
    return all(user is later or user.time > later.time for user in earlier.needed_by)


def in_the_way(earlier: Draft, later: Draft) -> list[Draft] | None:
    """The few kernels between the two that the later one needs, in order, if they could run before the earlier one."""
    between = [need for need in later.needs if need.time > earlier.time]
    for step in between:
        stays = step.kernel is None or any(isinstance(node.op, Store) and node.op.stays_late for node in step.nodes)
        if stays or earlier in step.needs or len(between) > _MOST_MOVED:
            return None
        between += [need for need in step.needs if need.time > earlier.time and need not in between]
    return sorted(between, key=lambda step: step.time)


def move_before(anchor: Draft, moved: Sequence[Draft], steps: Collection[Draft]) -> None:
    previous = max((step.time for step in steps if step.time < anchor.time), default=-1)
    for number, step in enumerate(moved, 1):
        step.time = previous + (anchor.time - previous) * number / (len(moved) + 1)


def join(earlier: Draft, later: Draft) -> Draft:
    """One step in the place of both. The caller gives it its kernel."""
    kept, gone = (earlier, later) if can_hoist(earlier, later) else (later, earlier)
    kept.nodes, gone.merged_into = earlier.nodes + later.nodes, kept
    kept.boundaries = later.boundaries | earlier.boundaries
    for need in gone.needs:
        need.needed_by = need.needed_by - {gone} | {kept}
    for user in gone.needed_by:
        user.needs = user.needs - {gone} | {kept}
    kept.needs = (kept.needs | gone.needs) - {kept, gone}
    kept.needed_by = (kept.needed_by | gone.needed_by) - {kept, gone}
    return kept


def time_for(steps: Collection[Draft]) -> float | None:
    """The earliest of their times at which all of them could run as one."""
    needs = [need.time for step in steps for need in step.needs if need.nodes and need not in steps]
    users = [user.time for step in steps for user in step.needed_by if user.nodes and user not in steps]
    after, before = max(needs, default=-1), min(users, default=math.inf)
    return min((step.time for step in steps if after < step.time < before), default=None)


def join_all(steps: Collection[Draft]) -> Draft:
    time = time_for(steps)
    assert time is not None
    joined = functools.reduce(join, sorted(steps, key=lambda step: step.time))
    joined.time = time
    return joined


def finished(drafts: Sequence[Draft]) -> tuple[Step, ...]:
    """Leaves out those that have nothing left to do."""
    steps: dict[Draft, Step] = {}
    for draft in drafts:
        if draft.nodes:
            needs = frozenset(steps[need] for need in draft.needs if need in steps)
            boundaries = {
                steps[other.current]: why for other, why in draft.boundaries.items() if other.current in steps
            }
            steps[draft] = Step(
                tuple(draft.nodes), draft.kernel and together([draft.kernel, *draft.beside]), needs, boundaries
            )
    return tuple(steps.values())

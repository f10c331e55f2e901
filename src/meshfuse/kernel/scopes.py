"""The tree of a kernel's reductions.

Reductions over the same axes share a *scope*. One scope is inside another if its results vary along the other's
axes and feed the other's reductions, so that its loop has to run inside the other's loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.scalars import Reduction, walk


@dataclass(frozen=True)
class Scope:
    over: frozenset[Axis]
    reductions: tuple[Reduction, ...]  # each after those that it needs
    inner: tuple[Scope, ...]

    def innermost_first(self) -> list[Scope]:
        """It, after every scope inside it."""
        return [*(scope for child in self.inner for scope in child.innermost_first()), self]


class Kind(Enum):
    """What schedules tell apart: the shapes of that tree, and the kernels whose order matters."""

    MAP = auto()  # no scope
    ROWS = auto()  # one scope
    ROWS_AND_COLUMNS = auto()  # one along the rows, and one down the columns
    NESTED = auto()  # some scope has axes of its own, as the scores of attention are sums over a head's features
    SCAN = auto()  # rows, with values that depend on the positions before them
    SELECTION = auto()  # rows whose elements are the least of some keys, in order
    SEGMENTS = auto()  # a map whose elements each combine a range that depends on data
    ACCUMULATION = auto()  # a map whose store combines with what is in memory
    LARGE_PRODUCT = auto()  # a map, or one scope, of the elements of a large matrix product

    @property
    def is_ordered(self) -> bool:
        """Whether it needs its positions left as they are: not folded, unrolled or computed again elsewhere."""
        return self in (Kind.SCAN, Kind.SELECTION, Kind.SEGMENTS, Kind.ACCUMULATION, Kind.LARGE_PRODUCT)


def scope_tree(reductions: Sequence[Reduction]) -> tuple[Scope, ...]:
    """The outermost scopes."""
    groups: dict[frozenset[Axis], list[Reduction]] = defaultdict(list)
    for reduction in reductions:
        groups[reduction.over].append(reduction)

    def is_inside(inner: frozenset[Axis], outer: frozenset[Axis]) -> bool:
        needed = set(walk(groups[outer])) if inner != outer else set()
        return any(reduction in needed and reduction.axes & outer for reduction in groups[inner])

    def outermost(overs: Sequence[frozenset[Axis]]) -> Iterator[Scope]:
        for over in overs:
            if not any(is_inside(over, other) for other in overs):
                within = [other for other in overs if is_inside(other, over)]
                yield Scope(over, tuple(groups[over]), tuple(outermost(within)))

    return tuple(outermost(list(groups)))

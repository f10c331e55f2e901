"""Accesses that take turns, as `x[0::2]` and `x[1::2]` do. Together they move whole vectors, and shuffle them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from meshfuse.graph.symbolic import linear_parts
from meshfuse.kernel.ir import Store
from meshfuse.kernel.scalars import TRUE, Load

MOST_TURNS = 8

A = TypeVar("A", Load, Store)


def interleaved_groups(accesses: Iterable[A]) -> list[tuple[A, ...]]:
    """Each group has one access for every element of a period, in the order of their addresses."""
    by_start: dict[object, dict[int, A]] = defaultdict(dict)
    for access in accesses:
        start = linear_parts(access.offset).get((), 0)
        if access.mask is TRUE and isinstance(start, int):
            by_start[access.buffer, access.offset - start][start] = access
    groups = []
    for members in by_start.values():
        for _, run in itertools.groupby(enumerate(sorted(members)), lambda pair: pair[1] - pair[0]):
            group = tuple(members[start] for _, start in run)
            if 1 < len(group) <= MOST_TURNS:
                groups.append(group)
    return groups


def lanes_of_turn(turn: int, period: int, lanes: int) -> tuple[int, ...]:
    """Where one access finds its lanes among the vectors of its group."""
    return tuple(range(turn, period * lanes, period))


def lanes_of_vector(number: int, period: int, lanes: int) -> tuple[int, ...]:
    """Where one vector of a group finds its lanes among the accesses."""
    return tuple(at % period * lanes + at // period for at in range(number * lanes, (number + 1) * lanes))

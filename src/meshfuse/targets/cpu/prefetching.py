"""Asks for memory before it is needed, so that it is never idle while a thread computes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.symbolic import Size, substitute
from meshfuse.kernel.ir import Access, Kernel
from meshfuse.kernel.scalars import TRUE, Scalar, looked_up_in
from meshfuse.loops.ir import Prefetch, Value
from meshfuse.loops.points import Point, lane_axis
from meshfuse.loops.row_passes import Pass, steps_of
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.walks import task_at

RUN_PREFETCH = 2048  # bytes; much arithmetic between loads keeps the processor from looking that far itself
_MOST_STREAMS = 4  # in one tensor
_LEAST_COST = 4  # instructions for a pass that only reads and compares or adds
_COSTLY_MERGE = 12  # instructions that each element adds to a state of several parts
_SIXTEENTHS = 16


def prefetch(accesses: Sequence[Access], point: Point, bytes_ahead: int, elements_ahead: Size = 0) -> None:
    """A store has to read its line of the cache too, unless it goes past the cache."""
    code = point.code
    assert isinstance(code, CpuCode)
    for access in accesses:
        if access.mask is TRUE and not looked_up_in(access.offset) and access.buffer not in code.non_temporal:
            place, _ = point.place(access)
            if place.offset.lanes == 1:
                offset = place.offset + point.index(elements_ahead)
                code.emit(Prefetch(replace(place, offset=offset, mask=None), bytes_ahead))


def few_streams(kernel: Kernel) -> list[Access]:
    """The large accesses of a map, without those of a tensor that it reads in so many places that asking slows it."""
    counts = Counter(access.buffer for access in kernel.dominant_accesses)
    return [access for access in kernel.dominant_accesses if counts[access.buffer] <= _MOST_STREAMS]


def prefetch_down_columns(kernel: Kernel, one: Pass, column: Point, first: Value, count: int) -> None:
    """For the steps that follow `count` steps from `first`. The processor does not follow so many short lines."""
    accesses = [access for access in kernel.dominant_accesses if access in (*one.scalars, *one.stores)]
    for step in range(count):
        prefetch(accesses, task_at(column, kernel.reduced, first + (max(count, 2) + step))[0], bytes_ahead=0)


class RowPrefetch:
    """Spreads the reading of each row over as long as all the passes take, since only the first would wait for memory.

    The later passes each fetch a part of the next row, from its start. The first pass fetches the rest of its own.
    """

    def __init__(self, kernel: Kernel, passes: Sequence[Pass], kept: Sequence[Scalar]) -> None:
        """`kept` are the values that later passes do not compute again."""
        self._kernel = kernel
        costs = _costs(kernel, passes if kernel.parallel else passes[:1], kept)
        costs = [cost if 2 * cost >= max(costs) else 0 for cost in costs]  # a quick pass would only wait
        in_order_of_row = [*costs[1:], costs[0]]
        edges = [_SIXTEENTHS * sum(in_order_of_row[:end]) // sum(costs) for end in range(len(costs) + 1)]
        *later, first = itertools.pairwise(edges)
        self._parts = [first, *later]

    def emit(self, number: int, point: Point) -> None:
        """For one vector of the pass with that number."""
        kernel, inner = self._kernel, self._kernel.reduced[-1]
        start, stop = self._parts[number] if number < len(self._parts) else (0, 0)
        if start == stop:
            return
        position = substitute(point.positions[inner], {lane_axis(point.lanes): 0})
        ahead = (inner.extent * start + position * (stop - start)) // _SIXTEENTHS - position
        if number > 0:
            last = kernel.parallel[-1]
            point = point.at({last: point.positions[last] + 1}, {})
        prefetch(kernel.dominant_accesses, point, RUN_PREFETCH, ahead)


def _costs(kernel: Kernel, passes: Sequence[Pass], kept: Sequence[Scalar]) -> list[int]:
    """Instructions for each element in each pass."""
    costs, at_hand = [], set[Scalar]()
    for one in passes:
        steps = (step for step in steps_of(one.roots, at_hand) if not step.axes.isdisjoint(kernel.reduced))
        merging = sum(_COSTLY_MERGE for reduction in one.reductions if len(reduction.dtypes) > 1)
        costs.append(_LEAST_COST + merging + sum(step.primitive.cost for step in steps))
        at_hand.update(set(kept) & set(one.scalars))
    return costs

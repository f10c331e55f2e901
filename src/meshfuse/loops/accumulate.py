"""The running state of a reduction inside a loop."""

from collections.abc import Sequence

import torch

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.scalars import Part, Reduction
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point

State = tuple[Value, ...]


def merge_all(combiner: Combiner, states: Sequence[State]) -> State:
    """Pairwise, which rounds less than a chain and leaves the processor independent work."""
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    return combiner.merge(merge_all(combiner, states[:half]), merge_all(combiner, states[half:]))


def merge_lanes(combiner: Combiner, state: State) -> State:
    code, lanes = state[0].code, max(part.lanes for part in state)
    while lanes > 1:
        spread, lanes = [code.spread(part, lanes) for part in state], lanes // 2
        state = combiner.merge(*(tuple(code.lanes_of(part, first, lanes) for part in spread) for first in (0, lanes)))
    return state


def identity_of(code: Code, combiner: Combiner, dtypes: Sequence[torch.dtype]) -> State:
    return tuple(map(code.constant, combiner.identity(tuple(dtypes)), dtypes))


def choose(condition: Value | None, state: State, otherwise: State) -> State:
    return state if condition is None else tuple(a.where(condition, b) for a, b in zip(state, otherwise))


def state_of(reduction: Reduction, points: Sequence[Point], across_lanes: bool) -> State:
    """The state of the elements at `points`: one for all their lanes together, or one for each lane."""
    code, combiner = points[0].code, reduction.combiner

    def total(combiner: Combiner, states: Sequence[State]) -> State:
        merged = merge_all(combiner, states)
        return merge_lanes(combiner, merged) if across_lanes else merged

    def of_batch(batch: Sequence[Point]) -> State:
        elements = [tuple(code.spread(point.value(o), point.lanes) for o in reduction.operands) for point in batch]
        return combiner.of_batch(elements, total)

    whole = [point for point in points if point.inside(reduction.over) is None]
    states = [of_batch(whole)] if whole else []
    identity = identity_of(code, combiner, reduction.dtypes)
    states += [
        choose(point.inside(reduction.over), of_batch([point]), identity) for point in points if point not in whole
    ]
    return merge_all(combiner, states)


def publish(point: Point, reduction: Reduction, state: State) -> None:
    """Make a finished reduction known to `point` and to every point inside it."""
    for number, part in enumerate(state):
        point.known[Part(reduction, number)] = part


class Accumulator:
    """States that outlive the iterations of a loop. Wide ones are float64, so that no drift builds up."""

    def __init__(self, code: Code, reduction: Reduction, lanes: int, slots: Size = 1, wide: bool = False) -> None:
        self.code, self.reduction = code, reduction
        widens = wide and reduction.combiner.rounds
        dtypes = [torch.float64 if widens and dtype == torch.float32 else dtype for dtype in reduction.dtypes]
        self.arrays = [code.array(dtype, lanes, slots) for dtype in dtypes]

    def clear(self, slot: Value | None = None) -> None:
        self.set(identity_of(self.code, self.reduction.combiner, self.reduction.dtypes), slot)

    def add(self, state: State, slot: Value | None = None) -> None:
        current = tuple(self.code.get(array, slot) for array in self.arrays)
        self.set(
            self.reduction.combiner.merge(current, tuple(new.to(old.dtype) for new, old in zip(state, current))), slot
        )

    def set(self, state: State, slot: Value | None = None) -> None:
        for array, part in zip(self.arrays, state):
            self.code.set(array, part.to(array.dtype), slot)

    def get(self, slot: Value | None = None) -> State:
        return tuple(self.code.get(array, slot).to(dtype) for array, dtype in zip(self.arrays, self.reduction.dtypes))

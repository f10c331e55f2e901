"""The scans of one pass over a row, at points that come in the row's order."""

import itertools
from collections.abc import Callable, Sequence

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.ir import digits_of
from meshfuse.kernel.scalars import Prefix, Reduction, walk
from meshfuse.loops.accumulate import Accumulator, State, choose, identity_of
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point
from meshfuse.loops.row_passes import Pass

#: Of a combiner, the state before some points and the states at them: the running state at each, and after them all.
ScanPoints = Callable[[Combiner, State, Sequence[State]], tuple[list[State], State]]


def lane_by_lane(combiner: Combiner, carry: State, states: Sequence[State]) -> tuple[list[State], State]:
    """Where each lane belongs to a row of its own."""
    running = list(itertools.accumulate(states, combiner.merge, initial=carry))
    return running[1:], running[-1]


class Scanner:
    def __init__(self, code: Code, one: Pass, scan: ScanPoints, lanes: int = 1, slots: Size = 1) -> None:
        self.code, self.roots, self.scan = code, one.roots, scan
        firsts = dict.fromkeys(scalar.parts[0] for scalar in one.scalars if isinstance(scalar, Prefix))
        self.carries = {
            first: Accumulator(code, Reduction(first.combiner, first.state, frozenset()), lanes, slots)
            for first in firsts
        }

    def clear(self, slot: Value | None = None) -> None:
        for carry in self.carries.values():
            carry.clear(slot)

    def visit(self, points: Sequence[Point], slot: Value | None = None) -> None:
        """Gives the points their prefixes."""
        if not self.carries:
            return
        for point in points:
            point.read_ahead(self.roots)
        for prefix in walk(self.roots, lambda scalar: scalar in points[0].values):
            if isinstance(prefix, Prefix) and prefix not in points[0].values:
                carry = self.carries[prefix.parts[0]]
                states = [self._state_at(point, prefix) for point in points]
                running, after = self.scan(prefix.combiner, carry.get(slot), states)
                carry.set(after, slot)
                for point, state in zip(points, running):
                    point.values.update(zip(prefix.parts, state))

    def _state_at(self, point: Point, prefix: Prefix) -> State:
        """Lanes past the end of a row come last, and need no mask. Those past the end of an inner axis do."""
        state = tuple(self.code.spread(point.value(part), point.lanes) for part in prefix.state)
        axes = frozenset(digits_of(prefix.along))
        if len(axes) == 1 or (inside := point.inside(axes)) is None:
            return state
        return choose(inside, state, identity_of(self.code, prefix.combiner, [part.dtype for part in state]))

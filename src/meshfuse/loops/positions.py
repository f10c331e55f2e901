"""Moves a point along some axes taken as one, without a guard: a position past the end repeats the last."""

from collections.abc import Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, Size, is_multiple
from meshfuse.kernel.ir import extent_of
from meshfuse.loops.ir import Value
from meshfuse.loops.points import Point, lane_axis, positions_at


def moved_to(point: Point, axes: Sequence[Axis], vector: Value, lanes: int = 1, may_overrun: bool = True) -> Point:
    """The point at a vector of `lanes` positions, which must divide their number."""
    if not axes:
        return point
    counter = Axis(f"{axes[0].name}_in_{lanes}", extent_of(axes) // lanes)
    if may_overrun:
        vector = vector.map(P.minimum, point.index(counter.extent - 1))
    return point.at(positions_at(counter * lanes + lane_axis(lanes), axes), {counter: vector}, lanes)


def dividing(lanes: int, extent: Size) -> int:
    """The widest vector of at most `lanes` that an extent is a whole number of."""
    while not is_multiple(extent, lanes):
        lanes //= 2
    return lanes


def is_inside(point: Point, axes: Sequence[Axis], vector: Value, lanes: int = 1) -> Value:
    return vector < point.index(extent_of(axes) // lanes)

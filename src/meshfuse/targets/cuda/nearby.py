"""Loads whose lanes lie close together, but are no aligned vector: the taps of a window, a stride, a flip.

Read lane by lane, each would touch many lines of the cache for few bytes. So the elements that all the loads of a
buffer want at a point are pooled, and read in the widest aligned vectors that hold nothing else.
"""

import itertools
import math
from collections import defaultdict

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Size, is_multiple, is_nonnegative, substitute, terms_of
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import TRUE, Apply, Buffer, Load, NonNegative, Scalar, looked_up_in, walk
from meshfuse.loops.ir import Place, Value, all_of
from meshfuse.loops.points import Point, lane_axis
from meshfuse.targets.cuda.machine import VECTOR_BYTES

#: Indices that must not be negative, for an element to be read.
Conditions = frozenset[Size]
#: A buffer, an offset in it and some conditions.
Pool = tuple[Buffer, Size, Conditions]
#: For each lane, the pool of its element and its distance from that offset; or None if it is never read.
Wanted = list[tuple[Pool, int] | None]


class NearbyLoads:
    def __init__(self, kernel: Kernel) -> None:
        self._loads = kernel.loads
        self._pooled: dict[tuple[Point, Buffer], tuple[dict[Load, Wanted], dict[Pool, set[int]]]] = {}

    def read(self, point: Point, load: Load, guard: Value | None) -> Value | None:
        """None if no two lanes would be read together."""
        if load.buffer in point.code.misaligned or (guard and guard.lanes > 1) or _wanted(point, load) is None:
            return None
        wanted, pools = self._pools(point, load.buffer)
        elements = wanted.get(load, [])
        widths = [_width(*element, pools[element[0]]) if element else 1 for element in elements]
        if max(widths, default=1) == 1:
            return None
        code, firsts, chosen = point.code, dict[Value, int](), []
        for element, width in zip(elements, widths):
            vector, lane = code.constant(0, load.dtype), 0
            if element:
                (buffer, start, conditions), step = element
                mask = all_of([guard, *(point.index(index) >= 0 for index in sorted(conditions, key=str))])
                lane = step % width
                vector = code.read(Place(buffer, point.index(start + step - lane), mask, True), width)
            chosen.append(firsts.setdefault(vector, sum(each.lanes for each in firsts)) + lane)
        return code.shuffle(list(firsts), tuple(chosen))

    def _pools(self, point: Point, buffer: Buffer) -> tuple[dict[Load, Wanted], dict[Pool, set[int]]]:
        if (point, buffer) not in self._pooled:
            wanted = {load: lanes for load in self._loads if load.buffer == buffer and (lanes := _wanted(point, load))}
            pools: dict[Pool, set[int]] = defaultdict(set)
            for pool, step in filter(None, itertools.chain(*wanted.values())):
                pools[pool].add(step)
            self._pooled[point, buffer] = wanted, pools
        return self._pooled[point, buffer]


def _wanted(point: Point, load: Load) -> Wanted | None:
    terms = walk([load.mask], lambda scalar: not _is_conjunction(scalar))
    tests = [term.index for term in terms if isinstance(term, NonNegative)]
    is_positional = all(term is TRUE or isinstance(term, NonNegative) or _is_conjunction(term) for term in terms)
    found = point.lane_steps(load) if is_positional and not any(map(looked_up_in, tests)) else None
    if found is None:
        return None
    wanted: Wanted = []
    for lane, step in enumerate(found[1]):
        indices = [_reduced(substitute(point.bound(index), {lane_axis(point.lanes): lane})) for index in tests]
        conditions = frozenset(index for index in indices if not is_nonnegative(index))
        is_never_read = any(is_nonnegative(-1 - index) for index in conditions)
        wanted.append(None if is_never_read else ((load.buffer, found[0], conditions), step))
    return wanted


def _is_conjunction(scalar: Scalar) -> bool:
    return isinstance(scalar, Apply) and scalar.primitive is P.bit_and


def _reduced(index: Size) -> Size:
    """An index of the same sign, which neighbouring lanes are likely to share: 8 * n - 3 becomes n - 1."""
    return index // (math.gcd(*(factor for atoms, factor in terms_of(index).items() if atoms)) or 1)


def _width(pool: Pool, step: int, steps: set[int]) -> int:
    buffer, start, _ = pool
    width = VECTOR_BYTES // buffer.dtype.itemsize
    while not (is_multiple(start, width) and steps.issuperset(range(step - step % width, step - step % width + width))):
        width //= 2
    return width

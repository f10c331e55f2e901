"""Evaluates a kernel's scalars at one point of a loop nest: one element, or one vector of them."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import one_by_one
from meshfuse.graph.symbolic import (
    Atom,
    Axis,
    Larger,
    Quotient,
    Remainder,
    Size,
    Smaller,
    Symbol,
    is_multiple,
    is_nonnegative,
    leaves_of,
    linear_parts,
    recombine,
    sorted_terms,
    substitute,
    terms_of,
    unflatten,
)
from meshfuse.kernel.interleave import interleaved_groups, lanes_of_turn, lanes_of_vector
from meshfuse.kernel.ir import Access, Kernel, Store, digits_of, extent_of, scalars_of
from meshfuse.kernel.scalars import (
    TRUE,
    Apply,
    Buffer,
    Checked,
    Constant,
    Load,
    LookedUp,
    NonNegative,
    Position,
    Scalar,
    Segment,
    Space,
    looked_up_in,
    walk,
)
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Fail, Place, Value, Write, all_of, index_add, index_mul

_ENTRIES_IN_FLIGHT = 4


def lane_axis(lanes: int) -> Size:
    return Axis("lane", lanes) if lanes > 1 else 0


def positions_at(flat: Size, axes: Sequence[Axis]) -> dict[Axis, Size]:
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes])))


def by_value_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.int64


@dataclass(frozen=True)
class Guard:
    """Where `holds` is false, the position along `axes` is past the end. At least one lane is always inside."""

    axes: frozenset[Axis]
    holds: Value


class Point:
    def __init__(
        self,
        code: Code,
        positions: Mapping[Axis, Size] | None = None,  # of the kernel's axes, in terms of the counters and a lane
        counters: Mapping[Axis, Value] | None = None,
        lanes: int = 1,
        guards: Sequence[Guard] = (),
        known: dict[Scalar, Value] | None = None,  # the results of reductions, as they become known
    ) -> None:
        self.code, self.lanes, self.guards = code, lanes, guards
        self.positions, self.counters = dict(positions or {}), dict(counters or {})
        self.values: ChainMap[Scalar, Value] = ChainMap({}, {} if known is None else known)

    def at(
        self, positions: Mapping[Axis, Size], counters: Mapping[Axis, Value], lanes: int = 1, guard: Value | None = None
    ) -> "Point":
        """A point further inside the nest."""
        is_needed = guard is not None and guard.constant is not True
        guards = [*self.guards, *([Guard(frozenset(positions), guard)] if guard and is_needed else [])]
        positions, counters = {**self.positions, **positions}, {**self.counters, **counters}
        return Point(self.code, positions, counters, max(lanes, self.lanes), guards, self.known)

    @property
    def known(self) -> dict[Scalar, Value]:
        return self.values.maps[1]  # type: ignore[return-value]

    def inside(self, axes: frozenset[Axis]) -> Value | None:
        return all_of([guard.holds for guard in self.guards if guard.axes & axes])

    def value(self, root: Scalar) -> Value:
        for scalar in walk([root], lambda scalar: scalar in self.values or isinstance(scalar, Segment)):
            if scalar not in self.values:
                self.values[scalar] = self._evaluate(scalar)
        return self.values[root]

    def read_ahead(self, roots: Sequence[Scalar]) -> None:
        """Issue the loads that wait for nothing, so that they are in flight together."""
        for scalar in walk(roots, lambda part: part in self.values or not part.axes or isinstance(part, Segment)):
            if isinstance(scalar, Load) and scalar.stage == 0 and not scalar.has_prefix:
                self.value(scalar)

    def store(self, stores: Sequence[Store], only_if: Value | None = None) -> None:
        for scalar in scalars_of(stores):  # an update in place reads before it writes
            self.value(scalar)
        remaining = dict.fromkeys(stores)
        for group in interleaved_groups(stores) if len(stores) > 1 else ():
            if places := self._interleaved_places(group, [only_if, self.inside(group[0].axes)]):
                values = [self.code.spread(self.value(store.value), self.lanes) for store in group]
                for number, (store, place) in enumerate(zip(group, places)):
                    vector = self.code.shuffle(values, lanes_of_vector(number, len(group), self.lanes))
                    self.code.emit(Write(place, vector))
                    del remaining[store]
        for store in remaining:
            place, lanes = self.place(store, [only_if, self.inside(store.axes)])
            value = self.code.spread(self.value(store.value), lanes)
            if place.offset.lanes > 1 and not self.varies_by_lane(last := self.bound(store.offset) + lane_axis(lanes)):
                place = self.vector_at(store.buffer, last - (lanes - 1), place.mask and self._reversed(place.mask))
                value = self._reversed(value)
            if store.accumulation:
                self.code.accumulate(place, value, store.accumulation.combiner)
            else:
                self.code.emit(Write(place, value))

    def _reversed(self, value: Value) -> Value:
        return value if value.lanes == 1 else self.code.shuffle([value], tuple(reversed(range(value.lanes))))

    def _read(self, load: Load) -> Value:
        # The mask's axes count too: past their end, it may let through an offset that is out of bounds.
        guards = [guard.holds for guard in self.guards if guard.axes & load.axes]
        group = self.code.interleaved.get(load)
        if group and (places := self._interleaved_places(group, guards)):
            vectors = [self.code.read(place, self.lanes) for place in places]
            return self.code.shuffle(vectors, lanes_of_turn(group.index(load), len(group), self.lanes))
        place, lanes = self.place(load, guards)
        is_irregular = lanes > 1 and load.buffer.space is Space.GLOBAL and not place.is_one_vector
        nearby = self.code.read_nearby(self, load, place, all_of(guards)) if is_irregular else None
        return nearby or self.code.read(place, lanes)

    def lane_steps(self, load: Load) -> tuple[Size, list[int]] | None:
        """An offset, and how far each lane's element is from it, if those distances are fixed."""
        offset, lane = self.bound(load.offset), lane_axis(self.lanes)
        if any(leaf.value.axes & self._lane_axes for leaf in looked_up_in(offset)):
            return None
        start = substitute(offset, {lane: 0})
        start -= terms_of(start).get((), 0)
        steps = []
        for number in range(self.lanes):
            step = substitute(offset, {lane: number}) - start
            if not isinstance(step, int):
                return None
            steps.append(step)
        return start, steps

    @property
    def _lane_axes(self) -> set[Axis]:
        return {axis for axis, position in self.positions.items() if lane_axis(self.lanes) in leaves_of(position)}

    def _segment(self, segment: Segment) -> Value:
        """Every lane has the same range. A few entries are in flight at once, and any past the end repeat the last."""
        code, combiner, inner = self.code, segment.combiner, digits_of(segment.along)
        start, stop = (self.value(end).to(code.index_dtype) for end in (segment.start, segment.stop))
        neutral, total = combiner.neutral(segment.dtype), code.array(segment.dtype, self.lanes)
        code.set(total, code.constant(neutral, segment.dtype))
        entry = Axis("entry_number", extent_of(inner))
        with code.loop(start, stop, _ENTRIES_IN_FLIGHT) as first:
            numbers = [first + ahead for ahead in range(_ENTRIES_IN_FLIGHT)]
            points = [self.at(positions_at(entry, inner), {entry: at.map(P.minimum, stop - 1)}) for at in numbers]
            for point in points:
                point.read_ahead([segment.operand])
            terms = [(point.value(segment.operand).where(at < stop, neutral),) for point, at in zip(points, numbers)]
            code.set(total, *one_by_one(combiner, [(code.get(total),), *terms]))
        return code.get(total)

    def _interleaved_places(self, group: Sequence[Access], conditions: Sequence[Value | None]) -> list[Place]:
        """The whole vectors that the group covers here, if its lanes are one period apart."""
        start, mask = self.bound(group[0].offset) - len(group) * lane_axis(self.lanes), all_of(conditions)
        if self.lanes == 1 or self.varies_by_lane(start) or (mask is not None and mask.lanes > 1):
            return []
        return [self.vector_at(group[0].buffer, start + number * self.lanes, mask) for number in range(len(group))]

    def vector_at(self, buffer: Buffer, start: Size, mask: Value | None) -> Place:
        is_aligned = buffer not in self.code.misaligned and is_multiple(start, self.lanes)
        return Place(buffer, self.index(start), mask, is_aligned)

    def place(self, access: Access, conditions: Sequence[Value | None] = ()) -> tuple[Place, int]:
        """Where an access goes, and how many lanes wide it is."""
        offset, lane = self.bound(access.offset), lane_axis(self.lanes)
        own_mask = None if access.mask is TRUE else self.value(access.mask)
        mask = all_of([own_mask, *conditions])
        if not self.varies_by_lane(offset) and (own_mask is None or own_mask.lanes == 1):
            if mask is not None and mask.lanes > 1:
                mask = all_of([own_mask, *(c for c in conditions if c is not None and c.lanes == 1)])
            return Place(access.buffer, self.index(offset), mask, False), 1
        if not self.varies_by_lane(offset - lane):
            return self.vector_at(access.buffer, offset - lane, mask), self.lanes
        return Place(access.buffer, self.code.spread(self.index(offset), self.lanes), mask, False), self.lanes

    def misaligned_head(self, kernel: Kernel, lanes: int) -> Size:
        """How many elements of this row come before its first aligned vector."""
        assert kernel.leading_access is not None
        start = recombine(substitute(kernel.leading_access.offset, {**self.positions, kernel.axes[-1]: 0}))
        return 0 if looked_up_in(start) else -start % lanes

    def bound(self, index: Size) -> Size:
        return recombine(substitute(index, self.positions))

    def varies_by_lane(self, index: Size) -> bool:
        looks_up_lanes = any(self.value(leaf.value).lanes > 1 for leaf in looked_up_in(index))
        return looks_up_lanes or lane_axis(self.lanes) in leaves_of(index)

    def _evaluate(self, scalar: Scalar) -> Value:
        code, values = self.code, self.values
        match scalar:
            case Constant(value, dtype):
                return code.constant(value, dtype)
            case Apply(primitive, operands, dtype):
                return code.apply(primitive, [values[operand] for operand in operands], dtype)
            case Position(index):
                return self.index(self.bound(index)).to(torch.int64)
            case NonNegative(index):
                # Dividing keeps the sign, and often shows that all the lanes agree.
                index = self.bound(index)
                return self.index(index if self.varies_by_lane(index // self.lanes) else index // self.lanes) >= 0
            case Load(buffer) if buffer.by_value:
                return code.argument(buffer.name, by_value_dtype(buffer.dtype)).to(buffer.dtype)
            case Load():
                return self._read(scalar)
            case Segment():
                return self._segment(scalar)
            case Checked(value, valid, instead, mask, message):
                failed = all_of([~values[valid], values[mask], self.inside(scalar.axes)])
                assert failed is not None
                code.emit(Fail(failed, message))
                return values[value].where(values[valid], values[instead])
        raise AssertionError(f"a {type(scalar).__name__} is needed before its pass has ended")

    def index(self, index: Size) -> Value:
        """Terms are added from the outermost block inwards, so that their partial sums leave the loops."""
        terms = []
        for monomial, coefficient in _grouped_terms(index):
            factors = [self._atom(atom) for atom in monomial]
            term = self.code.constant(coefficient) if isinstance(coefficient, int) else self.index(coefficient)
            for factor in factors:
                term = factor.map(index_mul, term)
            terms.append(term)
        terms.sort(key=lambda term: (term.lanes, term.constant is not None, term.depth))
        result = self.code.constant(0)
        for term in terms:
            result = term.map(index_add, result) if result.constant is not None else result.map(index_add, term)
        return result

    def _atom(self, atom: Atom) -> Value:
        code = self.code
        match atom:
            case Symbol():
                return code.argument(atom.name, torch.int64).to(code.index_dtype)
            case Axis():
                return self.counters[atom] if atom in self.counters else code.lane_numbers(self.lanes)
            case LookedUp():
                return self.value(atom.value).to(code.index_dtype)
            case Smaller(left, right):
                return self.index(left).map(P.minimum, self.index(right))
            case Larger(left, right):
                return self.index(left).map(P.maximum, self.index(right))
            case Quotient(left, right) | Remainder(left, right):
                dividend, divisor = self.index(left), self.index(right)
                if not is_nonnegative(right - 1):
                    divisor = divisor.map(P.maximum, 1)
                primitive = P.div if isinstance(atom, Quotient) else P.rem
                if is_nonnegative(left):
                    unsigned = torch.uint32 if code.index_dtype == torch.int32 else torch.uint64
                    return (
                        dividend.bits_as(unsigned).map(primitive, divisor.bits_as(unsigned)).bits_as(code.index_dtype)
                    )
                truncated = dividend.map(primitive, divisor)
                corrected = truncated - 1 if isinstance(atom, Quotient) else truncated + divisor
                return truncated.unless(dividend.map(P.rem, divisor) < 0, corrected)
        raise AssertionError(f"no loop binds {atom}")


def _grouped_terms(index: Size) -> list[tuple[tuple[Atom, ...], Size]]:
    if isinstance(index, int) or not index.varies:
        return list(sorted_terms(index))
    return list(linear_parts(index).items())

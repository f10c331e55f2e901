"""The passes that a kernel makes over a row, and how to make fewer."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import EXP_SUM_OF_VALUES, MAX, MIN, MOMENTS_OF_VALUES, SUM
from meshfuse.kernel.ir import Kernel, Store, extent_of, scalars_of
from meshfuse.kernel.scalars import Apply, Load, Part, Position, Reduction, Rewriter, Scalar, walk
from meshfuse.loops.points import Point
from meshfuse.support.concurrency import cached_property


@dataclass(frozen=True)
class Pass:
    reductions: Sequence[Reduction] = ()
    stores: Sequence[Store] = ()
    columns: Sequence[Reduction] = ()

    @property
    def roots(self) -> list[Scalar]:
        operands = [operand for reduction in (*self.reductions, *self.columns) for operand in reduction.operands]
        return operands + scalars_of(self.stores)

    @cached_property
    def scalars(self) -> list[Scalar]:
        return elementwise(self.roots)

    def visit(self, points: Sequence[Point]) -> None:
        for point in points:
            point.read_ahead(self.roots)
        for point in points:
            for root in self.roots:  # before any store, which may be in place
                point.value(root)
            point.store(self.stores)


def elementwise(roots: Sequence[Scalar]) -> list[Scalar]:
    """What `roots` are made of, short of the reductions that they wait for."""
    return walk(roots, lambda scalar: isinstance(scalar, Part))


def steps_of(roots: Sequence[Scalar], at_hand: Collection[Scalar] = ()) -> list[Apply]:
    """What a pass has to compute for `roots`, if the values `at_hand` are kept from earlier ones."""
    needed = walk(roots, lambda scalar: scalar in at_hand or isinstance(scalar, Part))
    return [scalar for scalar in needed if isinstance(scalar, Apply) and scalar not in at_hand]


def passes_of(kernel: Kernel) -> list[Pass]:
    """Stores come last, so that a buffer updated in place has been read by then."""
    stages = max((reduction.stage for reduction in kernel.row_reductions), default=0)
    by_stage = [[r for r in kernel.row_reductions if r.stage == stage + 1] for stage in range(stages)]
    last = Pass((), kernel.element_stores, kernel.column_reductions)
    if by_stage and all(root.stage < stages for root in last.roots):
        last = Pass(by_stage.pop(), last.stores, last.columns)
    return [*map(Pass, by_stage), last]


def cost_of(scalar: Scalar) -> int:
    """Instructions to compute it again, beside what is the same along a whole row."""
    return sum(step.primitive.cost for step in steps_of([scalar]) if step.axes == scalar.axes)


def handed_on(kernel: Kernel) -> list[Scalar]:
    """The latest per-element values that one pass computes and a later pass needs."""
    computed: set[Scalar] = set()
    found: dict[Scalar, None] = {}
    for one in passes_of(kernel):
        for scalar in walk(one.roots, lambda scalar: scalar in computed or isinstance(scalar, Part)):
            if scalar in computed and len(scalar.axes) == len(kernel.axes):
                while isinstance(scalar, Apply) and scalar.primitive is P.cast and _widens(scalar):
                    scalar = scalar.operands[0]
                found[scalar] = None
        computed.update(one.scalars)
    return list(found)


def _widens(cast: Apply) -> bool:
    return cast.operands[0].dtype.itemsize < cast.dtype.itemsize


def worth_keeping_on_chip(kernel: Kernel, with_costly: bool) -> list[Scalar]:
    """The fewest bytes an element that spare later passes from reading memory again, and perhaps the costly values."""

    def loads_of(scalars: Sequence[Scalar]) -> list[Scalar]:
        return [s for s in elementwise(scalars) if isinstance(s, Load) and len(s.axes) == len(kernel.axes)]

    def narrowest(*choices: list[Scalar]) -> list[Scalar]:
        return min(choices, key=lambda scalars: sum(scalar.dtype.itemsize for scalar in scalars))

    costly = too_costly_to_repeat(kernel) if with_costly else ()
    latest = [scalar for scalar in handed_on(kernel) if scalar not in costly]
    mixed = [chosen for scalar in latest for chosen in narrowest([scalar], loads_of([scalar]))]
    return [*costly, *narrowest(latest, list(dict.fromkeys(mixed)), loads_of(latest))]


@functools.lru_cache(maxsize=256)
def too_costly_to_repeat(kernel: Kernel) -> tuple[Scalar, ...]:
    """The values that would each spare the later passes many instructions for every byte that keeping it takes."""
    roots = [root for one in passes_of(kernel)[1:] for root in one.roots]

    def cost(kept: Sequence[Scalar]) -> int:
        return sum(step.primitive.cost for step in steps_of(roots, kept) if len(step.axes) == len(kernel.axes))

    chosen: list[Scalar] = []
    for scalar in sorted(handed_on(kernel), key=cost_of, reverse=True):
        if cost(chosen) - cost([*chosen, scalar]) >= P.INSTRUCTIONS_PER_BYTE * scalar.dtype.itemsize:
            chosen.append(scalar)
    return tuple(chosen)


@functools.lru_cache(maxsize=256)
def merge_passes(kernel: Kernel) -> Kernel:
    """Compute softmax's sum in the pass that finds its maximum, and a variance in the pass that finds its mean."""

    def merged(scalar: Scalar) -> Scalar:
        if reduction := _sum_behind_exact_mean(scalar):
            return Part(Reduction(MOMENTS_OF_VALUES, reduction.operands, reduction.over), 1)
        if not isinstance(scalar, Part) or scalar.reduction.combiner is not SUM:
            return scalar
        over = scalar.reduction.over
        match scalar.reduction.operands[0]:
            case Apply(P.exp | P.rough_exp, (Apply(P.sub, (x, shift)),)) if _follows_peak(shift, x, scalar.reduction):
                peak, total = _parts(Reduction(EXP_SUM_OF_VALUES, (x,), over))
                return total * (peak - shift).map(P.exp)
            case Apply(P.mul, (Apply(P.sub, (x, centre)) as deviation, other)) if (
                other is deviation and x.dtype.is_floating_point and centre.stage > x.stage and not centre.axes & over
            ):
                count, mean, squares = _parts(Reduction(MOMENTS_OF_VALUES, (x,), over))
                return squares if centre is mean else squares + (mean - centre) * (mean - centre) * count
        return scalar

    return kernel if kernel.column_reductions else kernel.rewritten(Rewriter(replace=merged))


def _sum_behind_exact_mean(scalar: Scalar) -> Reduction | None:
    """The sum in `x[0] if the bits of all x are equal else sum(x) / count`, if that is what the scalar is."""
    match scalar:
        case Apply(P.where, (all_equal, Apply(P.bitcast, (least,)), Apply(P.div, (Part(total), count)))):
            bits, length = total.operands[0].bits_as(least.dtype), extent_of(total.over)
            low, high = (Part(Reduction(combiner, (bits,), total.over), 0) for combiner in (MIN, MAX))
            elements = count.filled(length) if isinstance(length, int) else Position(length).to(count.dtype)
            is_mean = total.combiner is SUM and count.dtype.is_floating_point and count is elements
            if is_mean and least is low and all_equal is low.equals(high):
                return total
    return None


def _parts(reduction: Reduction) -> list[Scalar]:
    return [Part(reduction, number) for number in range(len(reduction.dtypes))]


def _follows_peak(shift: Scalar, x: Scalar, reduction: Reduction) -> bool:
    parts = {scalar for scalar in elementwise([shift]) if isinstance(scalar, Part)}
    return not shift.axes & reduction.over and parts == {Part(Reduction(MAX, (x,), reduction.over), 0)}

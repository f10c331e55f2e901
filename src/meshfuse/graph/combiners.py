"""How reductions and scans combine elements. A state is a tuple, and merging two is associative, up to rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import Arithmetic, Number
from meshfuse.graph.primitives import Primitive

V = TypeVar("V", bound=Arithmetic)
State = tuple[V, ...]
Dtypes = tuple[torch.dtype, ...]

_COMBINERS: dict[str, "Combiner"] = {}


class Combiner:
    #: Whether merging rounds, so that a long run of merges gains from a wider state.
    rounds = False
    #: Whether states may merge in any order. A reduction needs that, and a scan does not.
    commutes = True

    def __init__(self, name: str) -> None:
        self.name = name
        _COMBINERS[name] = self

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        raise NotImplementedError

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        raise NotImplementedError

    def state_dtypes(self, operands: Dtypes) -> Dtypes:
        return operands

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[["Combiner", Sequence[State[V]]], State[V]]
    ) -> State[V]:
        """The state of some elements that are all at hand. `total` merges states, across vector lanes if need be."""
        return total(self, batch)

    @property
    def of_states(self) -> "Combiner":
        """The combiner whose operands are this one's states."""
        return self

    def joined(self, batch: Sequence[State[V]]) -> tuple["Combiner", State[V]]:
        """A combiner and its operands, for a reduction that takes all these elements at each of its positions."""
        return self.of_states, self.of_batch(batch, one_by_one)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Combiner:
    return _COMBINERS[name]


def one_by_one(combiner: Combiner, states: Sequence[State[V]]) -> State[V]:
    return functools.reduce(combiner.merge, states)


def _lowest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


class Simple(Combiner):
    def __init__(
        self, name: str, primitive: Primitive, neutral: Callable[[torch.dtype], Number], rounds: bool = False
    ) -> None:
        super().__init__(name)
        self.primitive, self.neutral, self.rounds = primitive, neutral, rounds

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return (self.neutral(dtypes[0]),)

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        return (left[0].map(self.primitive, right[0]),)


SUM = Simple("sum", P.add, lambda dtype: 0, rounds=True)
PRODUCT = Simple("product", P.mul, lambda dtype: 1)
MAX = Simple("max", P.maximum, _lowest)
MIN = Simple("min", P.minimum, _highest)


def merges_atomically(combiner: Combiner, dtype: torch.dtype) -> bool:
    """Whether a GPU has an atomic instruction for it whose order changes no result."""
    return combiner in (SUM, MAX, MIN) and dtype in (torch.int32, torch.int64)


class Dot(Combiner):
    """A sum of products, in float32. Its operands are pairs of an activation and a weight.

    The weight is the operand that makes up most of the traffic, and the activation is the one that is used again.
    """

    rounds = True

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return (0,)

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        return SUM.merge(left, right)

    def state_dtypes(self, operands: Dtypes) -> Dtypes:
        return (torch.float32,)

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[[Combiner, Sequence[State[V]]], State[V]]
    ) -> State[V]:
        wide = [operand.to(torch.float32) for element in batch for operand in element]
        so_far = wide[0].filled(0)
        for activation, weight in zip(wide[::2], wide[1::2]):
            so_far = activation.map(P.fma, weight, so_far)
        return total(SUM, [(so_far,)])

    @property
    def of_states(self) -> Combiner:
        return SUM

    def joined(self, batch: Sequence[State[V]]) -> tuple[Combiner, State[V]]:
        return self, tuple(operand for element in batch for operand in element)


DOT = Dot("dot")


class ArgExtreme(Combiner):
    """(value, position): the first NaN, or else the first of the largest or smallest values."""

    def __init__(self, name: str, largest: bool) -> None:
        super().__init__(name)
        self.largest = largest

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return (_lowest if self.largest else _highest)(dtypes[0]), _highest(dtypes[1])

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        (a, a_position), (b, b_position) = left, right
        better, tied = (b > a if self.largest else b < a), a.equals(b)
        if a.dtype.is_floating_point:
            better, tied = better | (b.is_nan() & ~a.is_nan()), tied | (a.is_nan() & b.is_nan())
        takes_right = better | (tied & (b_position < a_position))
        return a.unless(takes_right, b), a_position.unless(takes_right, b_position)


ARGMAX = ArgExtreme("argmax", largest=True)
ARGMIN = ArgExtreme("argmin", largest=False)


class LatestExtreme(Combiner):
    """(value, position): the last NaN, or else the last of the largest or smallest values."""

    commutes = False

    def __init__(self, name: str, largest: bool) -> None:
        super().__init__(name)
        self.largest = largest

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return (_lowest if self.largest else _highest)(dtypes[0]), 0

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        a, b = left[0], right[0]
        takes_right = b >= a if self.largest else b <= a
        if a.dtype.is_floating_point:
            takes_right |= b.is_nan()
        return tuple(ours.unless(takes_right, theirs) for ours, theirs in zip(left, right))


LATEST_MAX = LatestExtreme("latest_max", largest=True)
LATEST_MIN = LatestExtreme("latest_min", largest=False)


class _First(Combiner):
    """Picks one of some elements that are at hand."""

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        return left


_FIRST = _First("first")


class Moments(Combiner):
    """(count, mean, sum of squared deviations), merged as Chan, Golub and LeVeque do, with no cancellation."""

    rounds = True

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return 0, 0, 0

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        (a_count, a_mean, a_squares), (b_count, b_mean, b_squares) = left, right
        count = a_count + b_count
        fraction = b_count / count.map(P.maximum, 1)
        gap = b_mean - a_mean
        return (
            count,
            gap.map(P.fma, fraction, a_mean),
            gap.map(P.fma, gap * (a_count * fraction), a_squares + b_squares),
        )


class MomentsOfValues(Moments):
    def state_dtypes(self, operands: Dtypes) -> Dtypes:
        return operands * 3

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[[Combiner, Sequence[State[V]]], State[V]]
    ) -> State[V]:
        (count,) = total(SUM, [(value.filled(1),) for (value,) in batch])
        # Measured from one of the elements, the mean of equal ones is exact, and their sum cannot overflow.
        (origin,) = total(_FIRST, batch)
        (offset,) = total(SUM, [(value - origin,) for (value,) in batch])
        mean = offset.map(P.fma, 1 / count, origin)
        first, *others = (value - mean for (value,) in batch)
        squares = functools.reduce(lambda so_far, gap: gap.map(P.fma, gap, so_far), others, first * first)
        return count, mean, total(SUM, [(squares,)])[0]

    @property
    def of_states(self) -> Combiner:
        return MOMENTS


class ExpSum(Combiner):
    """(peak, sum of exp(x - peak)): softmax's two reductions in one pass. An infinite peak is not subtracted."""

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return -math.inf, 0

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        (a_peak, a_sum), (b_peak, b_sum) = left, right
        peak = a_peak.map(P.maximum, b_peak)
        return peak, a_sum * exp_below(a_peak, peak) + b_sum * exp_below(b_peak, peak)

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[[Combiner, Sequence[State[V]]], State[V]]
    ) -> State[V]:
        (peak,) = total(MAX, [(own_peak,) for own_peak, _ in batch])
        return peak, total(SUM, [(own_sum * exp_below(own_peak, peak),) for own_peak, own_sum in batch])[0]


class ExpSumOfValues(ExpSum):
    def state_dtypes(self, operands: Dtypes) -> Dtypes:
        return operands * 2

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[[Combiner, Sequence[State[V]]], State[V]]
    ) -> State[V]:
        (peak,) = total(MAX, batch)
        return peak, total(SUM, [(exp_below(value, peak),) for (value,) in batch])[0]

    @property
    def of_states(self) -> Combiner:
        return EXP_SUM


class SoftAverage(Combiner):
    """(peak, sum of exp(score - peak), average of the values with those weights): attention in one pass.

    `if_empty` is the average when every score is -inf.
    """

    def __init__(self, name: str, if_empty: float) -> None:
        super().__init__(name)
        self.if_empty = if_empty

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return -math.inf, 0, self.if_empty

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        peak = left[0].map(P.maximum, right[0])
        a, b = (total * exp_below(own_peak, peak) for own_peak, total, _ in (left, right))
        return self.averaged(peak, a + b, _weighted(left[2], a) + _weighted(right[2], b))

    def averaged(self, peak: V, total: V, weighted_sum: V) -> State[V]:
        return peak, total, (weighted_sum / total).unless(total.equals(0), self.if_empty)


class SoftAverageOfValues(SoftAverage):
    """Its operands are a float32 score and a value."""

    def __init__(self, name: str, if_empty: float) -> None:
        super().__init__(name, if_empty)
        self._of_states = SoftAverage(f"{name}_of_states", if_empty)

    def state_dtypes(self, operands: Dtypes) -> Dtypes:
        return (torch.float32,) * 3

    def of_batch(
        self, batch: Sequence[State[V]], total: Callable[[Combiner, Sequence[State[V]]], State[V]]
    ) -> State[V]:
        (peak,) = total(MAX, [(score,) for score, _ in batch])
        weights = [exp_below(score, peak) for score, _ in batch]
        terms = [(_weighted(value.to(torch.float32), weight),) for (_, value), weight in zip(batch, weights)]
        return self.averaged(peak, total(SUM, [(weight,) for weight in weights])[0], total(SUM, terms)[0])

    @property
    def of_states(self) -> Combiner:
        return self._of_states


def _weighted(value: V, weight: V) -> V:
    return (value * weight).unless(weight.equals(0), 0)


def exp_below(value: V, peak: V) -> V:
    """exp(value - peak), where an infinite peak is not subtracted."""
    # The approximation's error grows with the distance from the peak, where a term no longer counts in the sum.
    exp = P.rough_exp if value.dtype == torch.float32 else P.exp
    return (value - peak.unless(peak.map(P.fabs).equals(math.inf), 0)).map(exp)


MOMENTS = Moments("moments")
MOMENTS_OF_VALUES = MomentsOfValues("moments_of_values")
EXP_SUM = ExpSum("exp_sum")
EXP_SUM_OF_VALUES = ExpSumOfValues("exp_sum_of_values")
# Where a mask hides a whole row, softmax gives NaN, and scaled_dot_product_attention gives 0.
ATTEND = SoftAverageOfValues("attend", math.nan)
ATTEND_OR_ZERO = SoftAverageOfValues("attend_or_zero", 0.0)


@dataclass(frozen=True)
class Instruction:
    """Makes one value of a formula: a primitive of earlier values, by their numbers, or else a constant."""

    dtype: torch.dtype
    primitive: Primitive | None = None
    operands: tuple[int, ...] = ()
    constant: str = ""  # as Python writes it, since NaN equals nothing and -0.0 equals 0.0


@dataclass(frozen=True, repr=False)
class Formulas(Combiner):
    """A user's associative function. It has no known identity, so a state's last part says whether it has a value.

    Values are numbered from the left state's parts, through the right's, to those of the instructions.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    commutes = False
    name = "formulas"

    def identity(self, dtypes: Dtypes) -> tuple[Number, ...]:
        return (0,) * len(dtypes)

    def merge(self, left: State[V], right: State[V]) -> State[V]:
        (*lefts, has_left), (*rights, has_right) = left, right
        values = [*lefts, *rights]
        for each in self.instructions:
            operands = [values[number] for number in each.operands]
            if each.primitive is None:
                number = float(each.constant) if each.dtype.is_floating_point else int(each.constant)
                values.append(lefts[0].to(each.dtype).filled(number))
            else:
                values.append(operands[-1].apply(each.primitive, *operands, dtype=each.dtype))
        parts = zip(self.results, lefts, rights)
        return *(values[n].where(has_left, b).where(has_right, a) for n, a, b in parts), has_left | has_right

    def __reduce__(self) -> tuple[Any, ...]:
        return Formulas, (self.instructions, self.results)

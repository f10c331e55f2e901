"""Integer polynomials, which serve as both sizes and indices.

A `Size` is a plain int or an `Expr`: a sum of products of atoms. Atoms are symbols, loop axes, quotients and
remainders. Constructors normalise, so equal forms compare equal, and whatever is constant comes back as an int.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

from meshfuse.support.concurrency import cached_property


class Expr:
    """Identified by `key`, a text that also orders terms the same way in every process."""

    key: str

    @property
    def terms(self) -> Mapping[Monomial, int]:
        raise NotImplementedError

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        """The atoms that are not made of others."""
        return frozenset().union(*(atom.leaves for monomial in self.terms for atom in monomial))

    @cached_property
    def varies(self) -> bool:
        """Whether it depends on a position in a tensor, and not only on sizes."""
        return any(not isinstance(leaf, Symbol) for leaf in self.leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_key)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return floor_div(self, divisor)

    def __rfloordiv__(self, dividend: Size) -> Size:
        return floor_div(dividend, self)

    def __mod__(self, divisor: Size) -> Size:
        return modulo(self, divisor)

    def __rmod__(self, dividend: Size) -> Size:
        return modulo(dividend, self)


Monomial = tuple["Atom", ...]
Size = int | Expr
Bounds = tuple[Size | None, Size | None]  # inclusive; None where unknown


class Sum(Expr):
    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self._terms = terms

    @property
    def terms(self) -> Mapping[Monomial, int]:
        return self._terms

    @cached_property
    def key(self) -> str:
        return "(" + "+".join(sorted(f"{c}*{'*'.join(map(_key, m))}" for m, c in self._terms.items())) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        return Sum, (self._terms,)

    def __repr__(self) -> str:
        """Valid Python, given the symbols."""
        parts = []
        for monomial, coefficient in sorted_terms(self):
            factors = [repr(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


class Atom(Expr):
    operands: tuple[Size, ...] = ()

    @property
    def terms(self) -> Mapping[Monomial, int]:
        return {(self,): 1}

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*map(leaves_of, self.operands)) if self.operands else frozenset((self,))

    @property
    def range(self) -> Bounds:
        raise NotImplementedError

    def rebuild(self, *operands: Size) -> Size:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.operands


class Symbol(Atom):
    """An integer known at run time. Its `hint` is the value it had when traced, and only guides heuristics.

    Symbols with different hints are unequal, so no cache hands one program the hints of another.
    """

    def __init__(self, name: str, minimum: int | None = 0, hint: int = 64) -> None:
        self.name, self.minimum, self.hint = name, minimum, hint
        self.key = f"{name}>={minimum}~{hint}"

    @property
    def range(self) -> Bounds:
        return self.minimum, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.minimum, self.hint)

    def __repr__(self) -> str:
        return self.name


class Formula(Symbol):
    """A size that is no polynomial. The host computes it from `source`, Python in terms of the sizes `needs`."""

    def __init__(self, name: str, minimum: int | None, hint: int, source: str, needs: tuple[Size, ...]) -> None:
        super().__init__(name, minimum, hint)
        self.source, self.needs = source, needs
        self.key += f"={source}:{','.join(map(_key, needs))}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.name, self.minimum, self.hint, self.source, self.needs)


class Axis(Atom):
    """A position in range(extent)."""

    def __init__(self, name: str, extent: Size) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}<{_key(extent)}"

    @property
    def range(self) -> Bounds:
        return 0, self.extent - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.extent)

    def __repr__(self) -> str:
        return self.name


class _Binary(Atom):
    __match_args__ = ("left", "right")

    def __init__(self, left: Size, right: Size) -> None:
        self.left, self.right = self.operands = left, right
        self.key = f"{type(self).__name__}({_key(left)},{_key(right)})"


class Quotient(_Binary):
    """Rounds down. The divisor is positive."""

    @cached_property
    def range(self) -> Bounds:
        if not self.varies:
            least, divisor = least_value(self.left), self.right
            if least is not None and isinstance(divisor, int):
                return least // divisor, None
            return (0 if least is not None and least >= 0 else None), None
        low, high = bounds(self.left)
        return None if low is None else low // self.right, None if high is None else high // self.right

    def rebuild(self, *operands: Size) -> Size:
        return floor_div(*operands)

    def __repr__(self) -> str:
        return f"({_grouped(self.left)} // {_grouped(self.right)})"


class Remainder(_Binary):
    @property
    def range(self) -> Bounds:
        return 0, self.right - 1

    def rebuild(self, *operands: Size) -> Size:
        return modulo(*operands)

    def __repr__(self) -> str:
        return f"({_grouped(self.left)} % {_grouped(self.right)})"


class Smaller(_Binary):
    """The smaller of two sizes."""

    @property
    def range(self) -> Bounds:
        left, right = least_value(self.left), least_value(self.right)
        return None if left is None or right is None else min(left, right), None

    def rebuild(self, *operands: Size) -> Size:
        return smaller(*operands)

    def __repr__(self) -> str:
        return f"min({self.left}, {self.right})"


class Larger(_Binary):
    """The larger of two sizes."""

    @property
    def range(self) -> Bounds:
        known = [least for least in map(least_value, self.operands) if least is not None]
        return max(known, default=None), None

    def rebuild(self, *operands: Size) -> Size:
        return larger(*operands)

    def __repr__(self) -> str:
        return f"max({self.left}, {self.right})"


def _key(size: Size) -> str:
    return str(size) if isinstance(size, int) else size.key


def _grouped(size: Size) -> str:
    return f"({size})" if isinstance(size, Sum) else str(size)


def _from_terms(terms: Mapping[Monomial, int]) -> Size:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if len(terms) > 1:
        return Sum(terms)
    for monomial, coefficient in terms.items():
        if not monomial:
            return coefficient
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else Sum(terms)
    return 0


def terms_of(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size.terms


def sorted_terms(size: Size) -> list[tuple[Monomial, int]]:
    return sorted(terms_of(size).items(), key=lambda term: (not term[0], [atom.key for atom in term[0]]))


def leaves_of(size: Size) -> frozenset[Atom]:
    return frozenset() if isinstance(size, int) else size.leaves


def atoms_of(size: Size) -> Iterator[Atom]:
    """Every atom, nested ones included, in a fixed order."""
    for monomial, _ in sorted_terms(size):
        for atom in monomial:
            yield atom
            for operand in atom.operands:
                yield from atoms_of(operand)


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, coefficient in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def linear_parts(size: Size) -> dict[Monomial, Size]:
    """Each product of varying atoms with its coefficient, which may be symbolic. `()` has what does not vary."""
    parts: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in sorted_terms(size):
        varying = tuple(atom for atom in monomial if atom.varies)
        fixed = tuple(atom for atom in monomial if not atom.varies)
        parts.setdefault(varying, {})[fixed] = coefficient
    return {varying: _from_terms(terms) for varying, terms in parts.items()}


def substitute(size: Size, replacements: Mapping[Any, Size]) -> Size:
    """Replace leaves, and simplify again."""
    if isinstance(size, int) or size.leaves.isdisjoint(replacements):
        return size
    if isinstance(size, Atom):
        if not size.operands:
            return replacements[size]
        return size.rebuild(*(substitute(operand, replacements) for operand in size.operands))
    return total(
        product(substitute(atom, replacements) for atom in monomial) * coefficient
        for monomial, coefficient in size.terms.items()
    )


def evaluate(size: Size, value_of: Callable[[Any], int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, Atom):
        if not size.operands:
            return value_of(size)
        return evaluate(size.rebuild(*(evaluate(operand, value_of) for operand in size.operands)), value_of)
    return sum(c * math.prod(evaluate(atom, value_of) for atom in monomial) for monomial, c in size.terms.items())


def hint(size: Size) -> int:
    """A typical value, with every position at 0."""
    return evaluate(size, lambda leaf: leaf.hint if isinstance(leaf, Symbol) else 0)


def is_fixed_below(size: Size, limit: int) -> bool:
    """Whether a size is a constant under `limit`. Unlike a hint, the answer is the same whatever size was traced."""
    return isinstance(size, int) and size < limit


# Proofs. Each is sound and incomplete: False means "not proved".


def least_value(size: Size) -> int | None:
    """A lower bound on a size that does not vary."""
    if isinstance(size, int):
        return size
    # With each atom written as its minimum plus something non-negative, the constant term is the least value,
    # provided that no other coefficient is negative.
    minima = {atom: atom.range[0] for monomial in size.terms for atom in monomial}
    shifts = {atom: atom + minimum for atom, minimum in minima.items() if minimum is not None}
    if len(shifts) < len(minima):
        return None
    shifted = terms_of(total(product(shifts[atom] for atom in m) * c for m, c in size.terms.items()))
    if any(coefficient < 0 for monomial, coefficient in shifted.items() if monomial):
        return None
    return shifted.get((), 0)


def bounds(size: Size) -> Bounds:
    """The least and the greatest value over all positions, as sizes that do not vary."""
    if isinstance(size, int) or not size.varies:
        return size, size
    low: Size | None = 0
    high: Size | None = 0
    for varying, coefficient in linear_parts(size).items():
        if len(varying) > 1:
            return None, None
        least, most = varying[0].range if varying else (1, 1)
        if varying and not is_nonnegative(coefficient):
            if not is_nonnegative(-coefficient):
                return None, None
            least, most = most, least
        low = None if low is None or least is None else low + least * coefficient
        high = None if high is None or most is None else high + most * coefficient
    return low, high


def is_nonnegative(size: Size) -> bool:
    low, _ = bounds(size)
    least = None if low is None else least_value(low)
    return least is not None and least >= 0


def is_within(size: Size, extent: Size) -> bool:
    return is_nonnegative(size) and is_nonnegative(extent - 1 - size)


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if isinstance(divisor, int) and isinstance(dividend, int):
        return dividend // divisor if divisor and not dividend % divisor else None
    if isinstance(divisor, int):
        terms = terms_of(dividend)
        if divisor == 0 or any(coefficient % divisor for coefficient in terms.values()):
            return None
        return _from_terms({monomial: coefficient // divisor for monomial, coefficient in terms.items()})
    quotient: Size = 0
    lead, lead_coefficient = _leading_term(divisor)
    while dividend != 0:
        monomial, coefficient = _leading_term(dividend)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % lead_coefficient:
            return None
        step = _from_terms({tuple(rest): coefficient // lead_coefficient})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), [atom.key for atom in term[0]]))


def is_multiple(size: Size, factor: Size) -> bool:
    return modulo(size, factor) == 0


# Division.


def floor_div(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0  # only an empty tensor divides by 0
    if divisor in (0, 1):
        return dividend * divisor
    whole, rest = _take_multiples(dividend, divisor)
    if is_within(rest, divisor):
        return whole
    match rest:
        case Quotient(inner, by):
            return whole + floor_div(inner, by * divisor)
        case Remainder(inner, period) if (steps := exact_quotient(period, divisor)) is not None:
            return whole + modulo(floor_div(inner, divisor), steps)
    if digits := _split_low_digit(rest, divisor):
        high, _, _, remaining = digits
        return whole + floor_div(high, remaining)
    return whole + Quotient(rest, divisor)


def modulo(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend % divisor if divisor else 0
    if divisor in (0, 1):
        return 0
    _, rest = _take_multiples(dividend, divisor)
    if is_within(rest, divisor):
        return rest
    for monomial, coefficient in sorted_terms(rest):
        match monomial:
            case (Remainder(inner, period) as atom,) if exact_quotient(period * coefficient, divisor) is not None:
                return modulo(rest + (inner - atom) * coefficient, divisor)
    if digits := _split_low_digit(rest, divisor):
        high, low, base, remaining = digits
        return modulo(high, remaining) * base + low
    return Remainder(rest, divisor)


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Size, divisor: Size) -> Size: ...
def ceil_div(dividend: Size, divisor: Size) -> Size:
    return floor_div(dividend + divisor - 1, divisor)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def smaller(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else Smaller(*sorted((left, right), key=_key))


def larger(left: Size, right: Size) -> Size:
    if is_nonnegative(left - right):
        return left
    return right if is_nonnegative(right - left) else Larger(*sorted((left, right), key=_key))


def _take_multiples(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest` such that dividend = whole * divisor + rest."""
    if isinstance(divisor, int):
        whole = _from_terms({m: c // divisor for m, c in terms_of(dividend).items() if not m or c % divisor == 0})
        return whole, dividend - whole * divisor
    pieces = []
    for varying, coefficient in linear_parts(dividend).items():
        quotient = exact_quotient(coefficient, divisor)
        if quotient is None:
            by_term = (exact_quotient(_from_terms({m: c}), divisor) for m, c in terms_of(coefficient).items())
            quotient = total(term for term in by_term if term is not None)
        pieces.append(quotient * product(varying))
    whole = total(pieces)
    return whole, dividend - whole * divisor


def _split_low_digit(dividend: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """Write dividend as high * base + low, with low in range(base), and divisor as remaining * base."""
    for varying, coefficient in linear_parts(dividend).items():
        candidates = [math.gcd(*terms_of(coefficient).values(), *terms_of(divisor).values())]
        if not varying and isinstance(divisor, int):
            candidates = [math.gcd(divisor, *(c for m, c in terms_of(coefficient).items() if m))]
        for base in (coefficient, *candidates) if varying else candidates:
            remaining = exact_quotient(divisor, base)
            if base == 1 or remaining is None or remaining == 1 or not is_nonnegative(base):
                continue
            high, low = _take_multiples(dividend, base)
            if is_within(low, base):
                return high, low, base, remaining
    return None


def recombine(size: Size) -> Size:
    """Put together again what a reshape took apart: (x // n) * n + x % n is x."""
    parts = linear_parts(size)
    for varying, coefficient in parts.items():
        match varying:
            case (Remainder(inner, period) as low,):
                high = floor_div(inner, period)
                wanted = linear_parts(high * period * coefficient)
                if all(parts.get(monomial) == weight for monomial, weight in wanted.items() if monomial):
                    return recombine(size + (inner - low - high * period) * coefficient)
                for other, weight in parts.items():
                    match other:
                        case (Remainder(_, steps) as middle,) if weight == coefficient * period and middle == modulo(
                            high, steps
                        ):
                            merged = modulo(inner, period * steps)
                            if isinstance(merged, Atom):
                                return recombine(size + (merged - low - middle * period) * coefficient)
    return size


def flatten(index: Iterable[Size], extents: Iterable[Size]) -> Size:
    """The row-major position of `index`."""
    flat: Size = 0
    for position, extent in zip(index, extents, strict=True):
        flat = flat * extent + position
    return recombine(flat)


def unflatten(flat: Size, extents: Iterable[Size]) -> tuple[Size, ...]:
    """The index at a row-major position that lies inside `extents`."""
    outer_to_inner = list(extents)
    index = []
    for extent in reversed(outer_to_inner[1:]):
        index.append(modulo(flat, extent))
        flat = floor_div(flat, extent)
    return (flat, *reversed(index)) if outer_to_inner else ()

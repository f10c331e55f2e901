"""The value of one element, as an expression in a kernel's axes.

Scalars are interned: building an equal one returns the same object, so common subexpressions are shared and
comparison is by identity.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import Arithmetic, Number, representable, result_dtype
from meshfuse.graph.combiners import Combiner, Simple
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Atom, Axis, Bounds, Expr, Size, is_nonnegative, leaves_of, recombine, substitute
from meshfuse.support.concurrency import cached_property, fork_safe_lock

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Scalar] = weakref.WeakValueDictionary()
_interning_lock = fork_safe_lock()  # a weak dictionary's `setdefault` is not atomic


class Space(Enum):
    """Where a buffer lies."""

    GLOBAL = auto()
    SHARED = auto()  # among the threads of one CUDA block. On the CPU it is one thread's stack.
    ARGUMENT = auto()  # a single number on the host, passed instead of a pointer


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: torch.dtype
    space: Space = Space.GLOBAL

    @property
    def by_value(self) -> bool:
        return self.space is Space.ARGUMENT

    def __repr__(self) -> str:
        return self.name


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, repr(fields[0]), fields[1]) if cls is Constant else (cls, *fields)
        scalar = _interned.get(key)
        if scalar is None:
            scalar = super().__call__(*fields)
            scalar.summarize(fields)
            with _interning_lock:
                scalar = _interned.setdefault(key, scalar)
        return scalar


class Scalar(Arithmetic, metaclass=_Interning):
    fields: tuple[Any, ...]
    indices: tuple[Expr, ...]
    children: tuple[Scalar, ...]
    axes: frozenset[Axis]  # that it varies along
    stage: int  # how many reductions, one after another, it has to wait for
    depth: int
    has_prefix: bool  # whether it has to wait for a scan

    def summarize(self, fields: tuple[Any, ...]) -> None:
        """Derives the attributes above, once, before anything else sees the scalar."""
        flat = [item for field in fields for item in (field if isinstance(field, tuple) else (field,))]
        indices = tuple(item for item in flat if isinstance(item, Expr))
        leaves = [leaf for index in indices for leaf in sorted(index.leaves, key=lambda leaf: leaf.key)]
        children = [item for item in flat if isinstance(item, Scalar)]
        children += [leaf.value for leaf in leaves if isinstance(leaf, LookedUp)]
        own_axes = frozenset(leaf for leaf in leaves if isinstance(leaf, Axis))
        vars(self).update(
            fields=fields,
            indices=indices,
            children=tuple(children),
            axes=own_axes.union(*(child.axes for child in children)),
            stage=max((child.stage for child in children), default=0),
            depth=1 + max((child.depth for child in children), default=0),
            has_prefix=isinstance(self, Prefix) or any(child.has_prefix for child in children),
        )

    @cached_property
    def fingerprint(self) -> str:
        """A short text that identifies it, and is the same in every process."""
        for part in walk(self.children, lambda scalar: "fingerprint" in vars(scalar)):
            part.fingerprint  # noqa: B018 - children first, which keeps the recursion shallow
        return hashlib.blake2b(f"{type(self).__name__}{_spelled(self.fields)}".encode(), digest_size=12).hexdigest()

    def apply(self, primitive: Primitive, *operands: Any, dtype: torch.dtype | None = None) -> Any:
        scalars = tuple(operand if isinstance(operand, Scalar) else self.filled(operand) for operand in operands)
        return apply(primitive, scalars, result_dtype(primitive, self.dtype, dtype))

    def filled(self, number: Number) -> Any:
        return Constant(representable(number, self.dtype), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields


def _spelled(field: Any) -> str:
    match field:
        case Scalar():
            return field.fingerprint
        case Expr():
            return field.key
        case Buffer(name, dtype, space):
            return _spelled((name, dtype, space is Space.ARGUMENT))
        case tuple():
            return f"({','.join(map(_spelled, field))})"
        case frozenset():
            return str(sorted(map(_spelled, field)))
    return repr(field)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Scalar):
    value: Number
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Position(Scalar):
    """An index, as an int64."""

    index: Size
    dtype = torch.int64


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Scalar):
    index: Size
    dtype = torch.bool


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Scalar):
    primitive: Primitive
    operands: tuple[Scalar, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Load(Scalar):
    buffer: Buffer
    offset: Size
    mask: Scalar  # where false, memory is not touched

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.buffer.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Scalar):
    """`value` where it is `valid`. Elsewhere `instead`, and the kernel fails unless `mask` is false."""

    value: Scalar
    valid: Scalar
    instead: Scalar
    mask: Scalar
    message: str

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.value.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Scalar):
    """The combined state of `operands` over the axes `over`. Only a `Part` uses it."""

    combiner: Combiner
    operands: tuple[Scalar, ...]
    over: frozenset[Axis]

    def summarize(self, fields: tuple[Any, ...]) -> None:
        super().summarize(fields)
        vars(self).update(axes=self.axes - self.over, stage=self.stage + 1)

    @cached_property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Of the parts of its state."""
        return self.combiner.state_dtypes(tuple(operand.dtype for operand in self.operands))


@dataclass(frozen=True, eq=False, repr=False)
class Part(Scalar):
    reduction: Reduction
    number: int

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.reduction.dtypes[self.number])


@dataclass(frozen=True, eq=False, repr=False)
class Prefix(Scalar):
    """Part `number` of the combined `state` of all the positions of a row up to `along`."""

    combiner: Combiner
    state: tuple[Scalar, ...]
    along: Size
    number: int

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.state[self.number].dtype)

    @property
    def parts(self) -> tuple[Prefix, ...]:
        return tuple(Prefix(self.combiner, self.state, self.along, number) for number in range(len(self.state)))


@dataclass(frozen=True, eq=False, repr=False)
class Ranked(Scalar):
    """Part `number` of the key that has `rank` smaller ones among the positions of the inner axes `over`."""

    key: tuple[Scalar, ...]
    over: frozenset[Axis]
    rank: Size
    number: int

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.key[self.number].dtype)

    def summarize(self, fields: tuple[Any, ...]) -> None:
        super().summarize(fields)
        vars(self).update(axes=self.axes - self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Segment(Scalar):
    """`operand`, combined over the values from `start` to `stop` of `along`, which is made of inner axes."""

    combiner: Simple
    operand: Scalar
    along: Size
    start: Scalar
    stop: Scalar

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.operand.dtype)

    @property
    def over(self) -> frozenset[Axis]:
        return axes_of(self.along)

    def summarize(self, fields: tuple[Any, ...]) -> None:
        super().summarize(fields)
        vars(self).update(axes=self.axes - self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Scalar):
    """One element of a large matrix product: the float32 sum of `left * right` along the inner axis `along`.

    If there are `ends`, their axis numbers groups of consecutive rows, and `right` is read at the group of this row.
    """

    left: Scalar
    right: Scalar
    along: Size
    at: tuple[Size, Size, Size]  # its matrix, row and column
    ends: Scalar | None
    dtype = torch.float32

    @property
    def over(self) -> frozenset[Axis]:
        return axes_of(self.along) | (self.ends.axes if self.ends else frozenset())

    def summarize(self, fields: tuple[Any, ...]) -> None:
        super().summarize(fields)
        vars(self).update(axes=self.axes - self.over)


class LookedUp(Atom):
    """An index that is data, and has been checked to lie in range(extent)."""

    def __init__(self, value: Scalar, extent: Size) -> None:
        self.value, self.extent = value, extent
        self.key = f"@{value.fingerprint}<{_spelled(extent)}"

    @cached_property
    def range(self) -> Bounds:
        return 0, self.extent - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return LookedUp, (self.value, self.extent)

    def __repr__(self) -> str:
        return "looked_up"


TRUE: Scalar = Constant(True, torch.bool)
FALSE: Scalar = Constant(False, torch.bool)


def apply(primitive: Primitive, operands: tuple[Scalar, ...], dtype: torch.dtype) -> Scalar:
    if primitive is P.copy:
        return operands[0]
    if primitive is P.where and operands[0] in (TRUE, FALSE):
        return operands[1] if operands[0] is TRUE else operands[2]
    if primitive is P.bit_and and (TRUE in operands or FALSE in operands):
        return FALSE if FALSE in operands else operands[operands[0] is TRUE]
    return Apply(primitive, operands, dtype)


def non_negative(index: Size) -> Scalar:
    if is_nonnegative(index):
        return TRUE
    return FALSE if is_nonnegative(-1 - index) else NonNegative(index)


def load(buffer: Buffer, offset: Size, mask: Scalar = TRUE) -> Scalar:
    return Constant(representable(0, buffer.dtype), buffer.dtype) if mask is FALSE else Load(buffer, offset, mask)


def looked_up_in(index: Size) -> list[LookedUp]:
    return sorted((leaf for leaf in leaves_of(index) if isinstance(leaf, LookedUp)), key=lambda leaf: leaf.key)


def axes_of(index: Size) -> frozenset[Axis]:
    direct = frozenset(leaf for leaf in leaves_of(index) if isinstance(leaf, Axis))
    return direct.union(*(leaf.value.axes for leaf in looked_up_in(index)))


def walk(roots: Iterable[Scalar], stop: Callable[[Scalar], bool] | None = None) -> list[Scalar]:
    """Everything that `roots` are made of, each after its children. It does not look inside what `stop` accepts."""
    order: dict[Scalar, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        scalar, is_ready = pending.pop()
        if is_ready or (stop and stop(scalar)):
            order[scalar] = None
        elif scalar not in order:
            pending.append((scalar, True))
            pending.extend((child, False) for child in reversed(scalar.children))
    return list(order)


class Rewriter:
    """Rebuilds scalars with axes or symbols substituted, and with what `replace` returns for each rebuilt one."""

    def __init__(
        self,
        indices: Mapping[Any, Size] | None = None,
        known: Mapping[Scalar, Scalar] | None = None,
        replace: Callable[[Scalar], Scalar] | None = None,
    ) -> None:
        self.indices, self.rebuilt, self.replace = dict(indices or {}), dict(known or {}), replace

    def __call__(self, root: Scalar) -> Scalar:
        for scalar in walk([root], self.rebuilt.__contains__):
            if scalar not in self.rebuilt:
                rebuilt = self._rebuild(scalar)
                self.rebuilt[scalar] = self.replace(rebuilt) if self.replace else rebuilt
        return self.rebuilt[root]

    def index(self, index: Size) -> Size:
        for leaf in looked_up_in(index):
            if leaf not in self.indices:
                self.indices[leaf] = LookedUp(self(leaf.value), substitute(leaf.extent, self.indices))
        substituted = substitute(index, self.indices)
        return index if substituted is index else recombine(substituted)

    def axes(self, axes: Collection[Axis]) -> frozenset[Axis]:
        return frozenset().union(*(axes_of(self.indices.get(axis, axis)) for axis in axes))

    def _rebuild(self, scalar: Scalar) -> Scalar:
        new = self.rebuilt
        match scalar:
            case Apply(primitive, operands, dtype):
                return apply(primitive, tuple(new[operand] for operand in operands), dtype)
            case Load(buffer, offset, mask):
                return load(buffer, self.index(offset), new[mask])
            case Position(index):
                return Position(self.index(index))
            case NonNegative(index):
                return non_negative(self.index(index))
            case Checked(value, valid, instead, mask, message):
                return Checked(new[value], new[valid], instead, new[mask], message)
            case Reduction(combiner, operands, over):
                return Reduction(combiner, tuple(new[operand] for operand in operands), self.axes(over))
            case Prefix(combiner, state, along, number):
                return Prefix(combiner, tuple(new[part] for part in state), self.index(along), number)
            case Ranked(key, over, rank, number):
                return Ranked(tuple(new[part] for part in key), self.axes(over), self.index(rank), number)
            case Segment(combiner, operand, along, start, stop):
                return Segment(combiner, new[operand], self.index(along), new[start], new[stop])
            case Contraction(left, right, along, at, ends):
                matrix, row, column = map(self.index, at)
                return Contraction(new[left], new[right], self.index(along), (matrix, row, column), ends and new[ends])
            case Part(reduction, number):
                return Part(new[reduction], number)  # type: ignore[arg-type]
        return scalar

"""The axes of a tensor: what a definition knows of their extents, and how it has split and parallelized them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from meshfuse.nvfuser.enums import MESH_AXES, ParallelType
from meshfuse.nvfuser.left_out import schedules_by_hand

if TYPE_CHECKING:
    from meshfuse.nvfuser.values import Scalar, TensorView


class Kind(enum.Enum):
    """Where operands' axes meet, the result is of the earliest kind among them."""

    ITERATION = "i"  # never stretches, even if its extent turns out to be 1
    SYMBOLIC = "?"  # made by a reshape or a resize, and a broadcast axis if its extent turns out to be 1
    EXPANDED = "e"  # one element, repeated
    BROADCAST = "b"
    REDUCTION = "r"  # gone from the data, but still counted by `axis` and `split`


@dataclass(frozen=True)
class Split:
    outer: IterDomain
    inner: IterDomain
    factor: int
    is_inner: bool  # whether `factor` is the inner part's extent, or the outer's

    def extents(self, whole: int) -> tuple[int, int]:
        rest = -(-whole // self.factor)
        return (rest, self.factor) if self.is_inner else (self.factor, rest)


@dataclass(eq=False)
class IterDomain:
    """A logical axis, or a part that splitting one has made."""

    size: int | None  # None if only the inputs will tell
    kind: Kind
    sources: tuple[IterDomain, ...] = ()  # the operands' axes that run along it
    owner: TensorView = field(init=False)
    number: int = field(init=False)
    parallel_type: ParallelType = ParallelType.serial
    parts: Split | None = None

    def __repr__(self) -> str:
        parallel = "S" if self.parallel_type is ParallelType.serial else self.parallel_type.name
        return f"{self.kind.value}{parallel}{self.number}{{{'?' if self.size is None else self.size}}}"

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize() takes a ParallelType, not {parallel_type!r}")
        if parallel_type not in (*MESH_AXES, ParallelType.stream, ParallelType.serial):
            raise schedules_by_hand(f"parallelize({parallel_type})")
        self.owner.annotate(f"axis({self.owner.position_of(self)}).parallelize", parallel_type)
        self.parallel_type = parallel_type

    def get_parallel_type(self) -> ParallelType:
        return self.parallel_type

    def is_broadcast(self) -> bool:
        return self.kind in (Kind.BROADCAST, Kind.EXPANDED)

    def is_reduction(self) -> bool:
        return self.kind is Kind.REDUCTION

    def extent(self) -> Scalar:
        if self.size is not None:
            return self.owner.fusion.constant(self.size)
        if self not in self.owner.axes:
            raise RuntimeError(f"axis {self} of {self.owner.name} is split or reduced, and has no constant extent")
        return self.owner.size(self.owner.axes.index(self))

    def split(self, factor: int, is_inner: bool) -> Split:
        rest = None if self.size is None else -(-self.size // factor)
        sizes = (rest, factor) if is_inner else (factor, rest)
        self.parts = Split(IterDomain(sizes[0], self.kind), IterDomain(sizes[1], self.kind), factor, is_inner)
        return self.parts

    def leaves(self) -> Iterator[IterDomain]:
        """The parts that are not split further, outermost first."""
        if self.parts is None:
            yield self
        else:
            yield from self.parts.outer.leaves()
            yield from self.parts.inner.leaves()

    def leaf_extents(self, size: int) -> list[int]:
        if self.parts is None:
            return [size]
        outer, inner = self.parts.extents(size)
        return self.parts.outer.leaf_extents(outer) + self.parts.inner.leaf_extents(inner)


def sized(size: int | None) -> IterDomain:
    """A new axis."""
    if size is None:
        return IterDomain(None, Kind.SYMBOLIC)
    return IterDomain(size, Kind.BROADCAST if size == 1 else Kind.ITERATION)


def carried(source: IterDomain) -> IterDomain:
    return IterDomain(source.size, source.kind, (source,))


def reduced(source: IterDomain) -> IterDomain:
    return IterDomain(source.size, Kind.REDUCTION)


def broadcast_together(shapes: Sequence[Sequence[IterDomain]]) -> list[IterDomain]:
    """Shorter shapes are padded on the left."""
    rank = max(map(len, shapes), default=0)
    return [_joined([shape[dim] for shape in shapes if len(shape) >= -dim]) for dim in range(-rank, 0)]


def _joined(axes: list[IterDomain]) -> IterDomain:
    kind = min((axis.kind for axis in axes), key=list(Kind).index)
    known = {axis.size: axis for axis in axes if axis.size not in (None, 1)}
    if len(known) > 1:
        extents = " and ".join(f"{size} in {axis.owner.name}" for size, axis in known.items())
        raise RuntimeError(f"operands do not broadcast: one axis has extent {extents}")
    size = 1 if kind is Kind.BROADCAST else next(iter(known), None)
    return IterDomain(size, kind, tuple(axes))


def count_elements(axes: Sequence[IterDomain]) -> int | None:
    sizes = [axis.size for axis in axes if axis.size is not None]
    return math.prod(sizes) if len(sizes) == len(axes) else None

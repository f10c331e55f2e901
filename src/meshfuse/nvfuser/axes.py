"""The axes of a tensor: what a definition knows of their extents, and how it has transformed and parallelized them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from meshfuse.nvfuser.enums import DISTRIBUTING, ParallelType
from meshfuse.nvfuser.exprs import Merge, Split, Transform

if TYPE_CHECKING:
    from meshfuse.nvfuser.values import Scalar, TensorView


class Kind(enum.Enum):
    """Where operands' axes meet, the result is of the earliest kind among them."""

    ITERATION = "i"  # never stretches, even if its extent turns out to be 1
    SYMBOLIC = "?"  # made by a reshape or a resize, and a broadcast axis if its extent turns out to be 1
    EXPANDED = "e"  # one element, repeated
    BROADCAST = "b"
    REDUCTION = "r"  # gone from the data, but still counted by `axis` and `split`


@dataclass(eq=False)
class IterDomain:
    """A logical axis, or one that a transform has made."""

    size: int | None  # None if only the inputs will tell
    kind: Kind
    sources: tuple[IterDomain, ...] = ()  # the operands' axes that run along it
    producers: tuple[IterDomain, ...] = field(init=False)  # the same, with the tensors that a schedule puts between
    owner: TensorView = field(init=False)
    number: int = field(init=False)
    parallel_type: ParallelType = ParallelType.serial
    made_by: Transform | None = None
    used_by: Transform | None = None

    def __post_init__(self) -> None:
        self.producers = self.sources

    def __repr__(self) -> str:
        parallel = "S" if self.is_serial else self.parallel_type.name
        return f"{self.kind.value}{parallel}{self.number}{{{'?' if self.size is None else self.size}}}"

    def adopted_by(self, owner: TensorView) -> IterDomain:
        self.owner, self.number = owner, owner.fusion.next_number("axis")
        return self

    def definition(self) -> Transform | None:
        return self.made_by

    def uses(self) -> list[Transform]:
        return [self.used_by] if self.used_by else []

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize() takes a ParallelType, not {parallel_type!r}")
        owner, domain = self.owner, self.owner.domains
        owner.fusion.require_open()
        if self not in domain.loop:
            raise RuntimeError(f"axis {self} is not in the loop domain of {owner.name}, which is {domain.loop}")
        if parallel_type in DISTRIBUTING and not self.is_reduction():
            if not all(isinstance(each, Split) for each in domain.transforms(domain.logical, [self])):
                raise NotImplementedError(
                    f"cannot put {self} of {owner.name} on {parallel_type}: meshfuse distributes logical axes and "
                    "their splits, but not merged axes. Split the outermost of the merged axes instead."
                )
        elif parallel_type not in (ParallelType.serial, *DISTRIBUTING):
            owner.fusion.begin_hand_scheduling()
        self.parallel_type = parallel_type

    def get_parallel_type(self) -> ParallelType:
        return self.parallel_type

    @property
    def is_serial(self) -> bool:
        return self.parallel_type is ParallelType.serial

    @property
    def is_distributed(self) -> bool:
        """Whether it, or a part of it, is on a mesh or a stream."""
        parts = self.used_by.results if isinstance(self.used_by, Split) else ()
        return self.parallel_type in DISTRIBUTING or any(part.is_distributed for part in parts)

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

    # Transforms. These make new axes, which the caller puts in a domain.

    def split(self, factor: int, is_inner: bool) -> Split:
        rest = None if self.size is None else -(-self.size // factor)
        sizes = (rest, factor) if is_inner else (factor, rest)
        return Split(self, [IterDomain(size, self.kind).adopted_by(self.owner) for size in sizes], factor, is_inner)

    def merge(self, inner: IterDomain) -> Merge:
        kinds = [axis.kind for axis in (self, inner) if not axis.is_broadcast()] or [self.kind]
        if Kind.REDUCTION in kinds and len(set(kinds)) > 1:
            raise RuntimeError(
                "Merging IterDomains requires that their iteration types match: "
                f"of {self} and {inner} in {self.owner.name}, only one is reduced"
            )
        merged = IterDomain(count_elements([self, inner]), kinds[0], parallel_type=self.parallel_type)
        return Merge(self, inner, merged.adopted_by(self.owner))

    def swizzle(self, other: IterDomain) -> Transform:
        results = [IterDomain(axis.size, axis.kind).adopted_by(self.owner) for axis in (self, other)]
        return Transform("swizzle", [self, other], results)

    # The splits that matter to a mesh or a stream

    @property
    def distributing_split(self) -> Split | None:
        return self.used_by if isinstance(self.used_by, Split) and self.is_distributed else None

    def leaves(self) -> Iterator[IterDomain]:
        """The parts that those splits make, outermost first."""
        if split := self.distributing_split:
            yield from split.outer().leaves()
            yield from split.inner().leaves()
        else:
            yield self

    def leaf_extents(self, size: int) -> list[int]:
        if not (split := self.distributing_split):
            return [size]
        outer, inner = split.extents(size)
        return split.outer().leaf_extents(outer) + split.inner().leaf_extents(inner)


def sized(size: int | None) -> IterDomain:
    """A new axis."""
    if size is None:
        return IterDomain(None, Kind.SYMBOLIC)
    return IterDomain(size, Kind.BROADCAST if size == 1 else Kind.ITERATION)


def carried(source: IterDomain) -> IterDomain:
    return IterDomain(source.size, source.kind, (source,))


def reduced(source: IterDomain) -> IterDomain:
    return IterDomain(source.size, Kind.REDUCTION, (source,))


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

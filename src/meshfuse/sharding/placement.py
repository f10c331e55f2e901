"""Where the elements of a tensor live: on which ranks, and what each of them holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import Combiner, Simple
from meshfuse.graph.factors import Cut, Share
from meshfuse.graph.ir import Shape
from meshfuse.graph.ops.collective import Team
from meshfuse.graph.pieces import Piece, Span, piece_from, piece_shape
from meshfuse.graph.symbolic import Size, exact_quotient

#: What DTensor can say of one mesh axis: sharded along a dim, partial, or replicated.
Placement = int | Combiner | None

#: DTensor's Partial("avg"). No op makes one, and reducing it is a sum and a division.
AVERAGE = Simple("avg", P.add, lambda dtype: 0)


@dataclass(frozen=True)
class Mesh:
    shape: tuple[int, ...]
    ranks: tuple[int, ...]  # row-major
    # The two fields that differ from rank to rank, and so must not sway any decision.
    teams: tuple[Team, ...] = field(default=(), compare=False, repr=False)  # this rank's line along each axis
    whole_team: Team | None = field(default=None, compare=False, repr=False)  # if one group spans the mesh

    @property
    def axes(self) -> range:
        return range(len(self.shape))

    def coordinates(self, rank: int) -> tuple[int, ...]:
        flat = self.ranks.index(rank)
        return tuple(flat // math.prod(self.shape[axis + 1 :]) % self.shape[axis] for axis in self.axes)

    def line(self, axis: int, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along one axis alone, itself included."""
        stride = math.prod(self.shape[axis + 1 :])
        first = self.ranks.index(rank) - self.coordinates(rank)[axis] * stride
        return self.ranks[first : first + self.shape[axis] * stride : stride]

    def includes(self, other: Mesh) -> bool:
        return set(self.ranks) >= set(other.ranks)


@dataclass(frozen=True)
class Ragged(Cut):
    """A cut whose pieces have lengths that depend on data, as the rows that each rank's experts get do."""

    lengths: tuple[Size, ...]


def chunks(whole: Span, count: int) -> list[Span]:
    """As `torch.chunk` cuts: all but the last piece are equally long, and any after that are empty."""
    assert isinstance(whole.length, int), "a sharded extent is never symbolic"
    step = -(-whole.length // count)
    edges = [min(number * step, whole.length) for number in range(count + 1)]
    return [Span(whole.start + start, end - start) for start, end in itertools.pairwise(edges)]


def are_disjoint(left: Cut, right: Cut) -> bool:
    """Whether they cut different factors, so that either can be made or undone without regard to the other."""
    if left.dim != right.dim:
        return True
    orders = ((left, right), (right, left))
    return (left.outer, left.extent) != (right.outer, right.extent) and any(
        exact_quotient(b.outer, a.outer * a.extent) is not None for a, b in orders
    )


@dataclass(frozen=True)
class Sharding:
    """One share for each axis of a mesh. Two cuts are disjoint, or equal: then the later axis cuts the pieces again."""

    mesh: Mesh
    shares: tuple[Share, ...]

    @staticmethod
    def replicated(mesh: Mesh) -> Sharding:
        return Sharding(mesh, (None,) * len(mesh.shape))

    @staticmethod
    def of(mesh: Mesh, placements: Sequence[Placement], shape: Shape) -> Sharding:
        """DTensor's layout, in the coarsest cuts that describe it, since those pass through the most reshapes.

        Half of 8 heads of 64 is a cut of extent 2, which fits the dim of 512 and the dim of 8 alike.
        """
        placements = [None if size == 1 else placement for size, placement in zip(mesh.shape, placements)]
        shares: list[Share] = []
        for axis, placement in enumerate(placements):
            if not isinstance(placement, int):
                shares.append(placement)
                continue
            extent = shape[placement]
            assert isinstance(extent, int), "a sharded extent is never symbolic"
            sizes = [size if other == placement else 1 for size, other in zip(mesh.shape, placements)]
            if extent == 0:
                shares.append(None)
            elif extent % math.prod(sizes) == 0:
                shares.append(Cut(placement, math.prod(sizes[:axis]), sizes[axis]))
            elif placements.count(placement) == 1:
                shares.append(Cut(placement, 1, extent // math.gcd(extent, -(-extent // sizes[axis]))))
            else:
                shares.append(Cut(placement, 1, extent))
        return Sharding(mesh, tuple(shares))

    @property
    def is_replicated(self) -> bool:
        return all(share is None for share in self.shares)

    @property
    def is_partial(self) -> bool:
        return any(isinstance(share, Combiner) for share in self.shares)

    @property
    def is_even(self) -> bool:
        """Whether all ranks hold pieces of one shape."""
        return len({tuple(span.length for span in self.piece(rank).values()) for rank in self.mesh.ranks}) == 1

    def but(self, axis: int, share: Share) -> Sharding:
        return replace(self, shares=(*self.shares[:axis], share, *self.shares[axis + 1 :]))

    def reduced(self) -> Sharding:
        return replace(self, shares=tuple(share if isinstance(share, Cut) else None for share in self.shares))

    def placements(self, shape: Shape) -> list[Placement]:
        """The nearest that DTensor can say: replicated along each axis whose cut is no `Shard`."""
        wanted = [share.dim if isinstance(share, Cut) else share for share in self.shares]
        found: list[Placement] = [None if isinstance(share, Cut) else share for share in self.shares]
        for dim, extent in enumerate(shape):
            axes = [axis for axis in self.mesh.axes if wanted[axis] == dim and isinstance(extent, int)]
            while axes:
                alone = Sharding.of(self.mesh, [dim if axis in axes else None for axis in self.mesh.axes], shape)
                if all(alone.shares[axis] == self.shares[axis] for axis in axes):
                    break
                axes.pop()
            for axis in axes:
                found[axis] = dim
        return found

    def expressible(self, shape: Shape) -> Sharding:
        return Sharding.of(self.mesh, self.placements(shape), shape)

    def enclosing_axes(self, axis: int) -> list[int]:
        """The earlier axes whose pieces this one cuts again."""
        share = self.shares[axis]
        return [earlier for earlier in range(axis) if isinstance(share, Cut) and self.shares[earlier] == share]

    def spans_along(self, axis: int, rank: int) -> list[Span]:
        """Of the cut along an axis: the span of each rank in line with `rank`."""
        cut, enclosing = self.shares[axis], self.enclosing_axes(axis)
        assert isinstance(cut, Cut)
        if isinstance(cut, Ragged):
            return list(map(Span, itertools.accumulate(cut.lengths, initial=0), cut.lengths))
        whole = self.span(enclosing[-1], rank) if enclosing else Span(0, cut.extent)
        return chunks(whole, self.mesh.shape[axis])

    def span(self, axis: int, rank: int) -> Span:
        return self.spans_along(axis, rank)[self.mesh.coordinates(rank)[axis]]

    def piece(self, rank: int) -> Piece:
        cuts = [(axis, share) for axis, share in enumerate(self.shares) if isinstance(share, Cut)]
        return piece_from((cut, self.span(axis, rank)) for axis, cut in cuts)

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        return piece_shape(shape, self.piece(rank))

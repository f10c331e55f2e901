"""Resharding within one mesh. Along each axis that changes, the pair of shares picks the collective:

from \\ to    replicated   cut              partial
replicated   -            local slice      the first rank keeps it
cut          all-gather   all-to-all       local padding
partial      all-reduce   reduce-scatter   all-reduce, if to another kind of partial
"""

from dataclasses import dataclass, replace

from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import SUM, Combiner
from meshfuse.graph.factors import Cut, Share, cut_within
from meshfuse.graph.ir import Shape
from meshfuse.graph.ops import collective as collectives
from meshfuse.graph.pieces import Piece, Span, piece_shape
from meshfuse.graph.symbolic import Size, exact_quotient, hint, product, total
from meshfuse.sharding.placement import AVERAGE, Ragged, Sharding, are_disjoint
from meshfuse.sharding.terms import neutral_like, reduced_by


def reshard(x: Tensor, shape: Shape, have: Sharding, want: Sharding, rank: int) -> Tensor:
    """`x` is this rank's piece of a tensor of `shape`."""
    for axis, share in enumerate(have.shares):
        if isinstance(share, Ragged) and want.shares[axis] != share:
            x, have = _from_ragged(x, share, have, axis, rank), have.but(axis, None)
    ragged = [(axis, share) for axis, share in enumerate(want.shares) if isinstance(share, Ragged)]
    for axis, share in ragged:
        if have.shares[axis] != share:
            span = want.span(axis, rank)
            return reshard(x, shape, have, want.but(axis, None), rank).slice(share.dim, span.start, span.length)
    while have != want:
        axis, share = _next_move(have, want)
        if whole_team := _reduces_everywhere(have, want):
            combiner = have.shares[axis]
            assert isinstance(combiner, Combiner)
            return reduced_by(x, combiner, whole_team, lambda terms, op: collectives.all_reduce(terms, whole_team, op))
        moved = have.but(axis, share)
        x, have = _move(x, shape, have, moved, axis, rank), moved
    return x


def _from_ragged(x: Tensor, cut: Ragged, have: Sharding, axis: int, rank: int) -> Tensor:
    """A gather needs lengths that are known, so this sums the pieces, each padded to the whole. Few values take it."""
    span, team = have.span(axis, rank), have.mesh.teams[axis]
    nothing = -0.0 if x.dtype.is_floating_point else 0
    terms = x.padded(cut.dim, span.start, cut.extent - span.start - span.length, nothing)
    return reduced_by(terms, SUM, team, lambda terms, op: collectives.all_reduce(terms, team, op))


def _reduces_everywhere(have: Sharding, want: Sharding) -> collectives.Team | None:
    """If one all-reduce over the whole mesh does the work of one along each axis, its team."""
    axes = [axis for axis in have.mesh.axes if have.mesh.shape[axis] > 1]
    applies = len(axes) > 1 and want.is_replicated and all(isinstance(have.shares[axis], Combiner) for axis in axes)
    return have.mesh.whole_team if applies else None


def _next_move(have: Sharding, want: Sharding) -> tuple[int, Share]:
    """Moves that shrink the piece come first and those that grow it last, so that each moves as little as it can."""
    pending = [
        axis
        for axis in have.mesh.axes
        if (have.shares[axis], have.enclosing_axes(axis)) != (want.shares[axis], want.enclosing_axes(axis))
    ]

    def growth(axis: int) -> int:
        match have.shares[axis], want.shares[axis]:
            case _, Combiner():
                return 5
            case None, _:
                return 0
            case Combiner(), Cut():
                return 1
            case Cut(), Cut():
                return 2
            case Combiner(), None:
                return 3
        return 4

    for axis in sorted(pending, key=growth):
        if _is_direct(have, want, axis, pending):
            return axis, want.shares[axis]
    # Something is in the way, and the last axis that is not replicated can always be made so.
    return next(axis for axis in reversed(pending) if have.shares[axis] is not None), None


def _is_direct(have: Sharding, want: Sharding, axis: int, pending: list[int]) -> bool:
    old, new = have.shares[axis], want.shares[axis]
    if isinstance(old, Cut) and old in have.shares[axis + 1 :]:
        return False  # a later axis has cut these pieces again
    if isinstance(new, Combiner):
        return not any(isinstance(have.shares[other], Combiner) for other in pending)
    if not isinstance(new, Cut):
        return True
    if isinstance(old, Cut) and not (are_disjoint(old, new) and (old.dim != new.dim or have.is_even)):
        return False
    enclosing = want.enclosing_axes(axis)
    others = [share for other, share in enumerate(have.shares) if other not in (axis, *enclosing)]
    return set(enclosing).isdisjoint(pending) and all(are_disjoint(cut, new) for cut in others if isinstance(cut, Cut))


def _move(x: Tensor, shape: Shape, have: Sharding, want: Sharding, axis: int, rank: int) -> Tensor:
    """Changes the share along one axis."""
    old, new = have.shares[axis], want.shares[axis]
    if isinstance(old, Cut) and isinstance(new, Cut) and old.dim == new.dim:
        return _recut(x, shape, have, want, axis, rank)
    local_shape = want.local_shape(shape, rank)
    nothing = x.builder.full(0, replace(x.type, shape=local_shape))
    shared = have.but(axis, None).piece(rank)  # what the other axes leave to this rank's team
    if 0 in piece_shape(shape, shared):
        return nothing
    team = have.mesh.teams[axis]

    # A cut of an inner factor is a range of a dim only after a reshape.
    cuts = {
        share.dim: _Exposed.of(share, shape, shared, side.spans_along(axis, rank))
        for share, side in ((old, have), (new, want))
        if isinstance(share, Cut)
    }
    exposed_shape: list[Size] = []
    dims: dict[int, int] = {}
    for dim, extent in enumerate(x.shape):
        if dim in cuts and cuts[dim].outer != 1:
            exposed_shape.append(cuts[dim].outer)
            extent = cuts[dim].lengths[team.position] if isinstance(old, Cut) and old.dim == dim else cuts[dim].length
        dims[dim] = len(exposed_shape)
        exposed_shape.append(extent)
    x = _reshaped(x, tuple(exposed_shape))

    match old, new:
        case None, Cut(dim):
            lengths = cuts[dim].lengths
            x = x.slice(dims[dim], total(lengths[: team.position]), lengths[team.position])
        case None, Combiner() as combiner:
            x = x if team.position == 0 or combiner is AVERAGE else neutral_like(x, combiner)
        case Cut(dim), None:
            x = collectives.all_gather(x, team, dims[dim], cuts[dim].lengths)
        case Cut(gathered), Cut(scattered):
            extents = cuts[gathered].lengths, cuts[scattered].lengths
            x = collectives.all_to_all(x, team, dims[gathered], dims[scattered], *extents)
        case Cut(dim), Combiner() as combiner:
            x = _padded(x * team.size if combiner is AVERAGE else x, dims[dim], cuts[dim].lengths, team, combiner)
        case Combiner() as combiner, None:
            x = reduced_by(x, combiner, team, lambda terms, op: collectives.all_reduce(terms, team, op))
        case Combiner() as combiner, Cut(dim):
            along = dims[dim], cuts[dim].lengths
            x = reduced_by(x, combiner, team, lambda terms, op: collectives.reduce_scatter(terms, team, *along, op))
    return nothing if 0 in local_shape else _reshaped(x, local_shape)


def _recut(x: Tensor, shape: Shape, have: Sharding, want: Sharding, axis: int, rank: int) -> Tensor:
    """From one factor of a dim to another, which are two dims once it is split between them."""
    cuts = [share for share in (have.shares[axis], want.shares[axis]) if isinstance(share, Cut)]
    dim, before = cuts[0].dim, max((cut.outer for cut in cuts), key=hint)
    split = (*shape[:dim], before, _divided(shape[dim], before), *shape[dim + 1 :])

    def in_split(share: Share) -> Share:
        if not isinstance(share, Cut) or share.dim < dim:
            return share
        dims = (dim, dim + 1) if share.dim == dim else (share.dim + 1,)
        return cut_within(split, dims, share.outer, share.extent)

    old, new = (replace(side, shares=tuple(map(in_split, side.shares))) for side in (have, want))
    moved = _move(_reshaped(x, old.local_shape(split, rank)), split, old, new, axis, rank)
    return _reshaped(moved, want.local_shape(shape, rank))


@dataclass(frozen=True)
class _Exposed:
    """A local dim seen as two, (outer, length), where each rank of a team holds one range of the second."""

    outer: Size
    lengths: list[Size]

    @property
    def length(self) -> Size:
        return total(self.lengths)

    @staticmethod
    def of(cut: Cut, shape: Shape, shared: Piece, spans: list[Span]) -> "_Exposed":
        outer, inner = cut.outer, _divided(shape[cut.dim], cut.outer * cut.extent)
        for other, span in shared.items():
            if other.dim != cut.dim or other == cut:
                continue
            if exact_quotient(cut.outer, other.outer * other.extent) is not None:
                outer = _divided(outer, other.extent) * span.length
            else:
                inner = _divided(inner, other.extent) * span.length
        return _Exposed(outer, [span.length * inner for span in spans])


def _divided(dividend: Size, divisor: Size) -> Size:
    quotient = exact_quotient(dividend, divisor)
    assert quotient is not None
    return quotient


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    if shape == x.shape:
        return x
    return x.builder.full(0, replace(x.type, shape=shape)) if product(shape) == 0 else x.reshape(shape)


def _padded(x: Tensor, dim: int, lengths: list[Size], team: collectives.Team, combiner: Combiner) -> Tensor:
    before, after = (
        neutral_like(x, combiner, (*x.shape[:dim], total(others), *x.shape[dim + 1 :]))
        for others in (lengths[: team.position], lengths[team.position + 1 :])
    )
    return x.builder.cat([before, x, after], dim)

"""Resharding between two meshes, which may overlap. They share no process group, so it is all sends and receives.

Each rank of the target needs a box of the tensor. It gets each part of that from a rank that holds it, from itself if
it can. What the messages amount to depends on the two sides:

    from \\ to    replicated            cut
    replicated   broadcast             scatter
    cut          a gather for each     a send_recv for each if the pieces stay as they are, else an all-to-all
    partial      a reduce for each     a reduce for each
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import Combiner
from meshfuse.graph.ir import Shape, TensorType
from meshfuse.graph.ops import collective as collectives
from meshfuse.graph.ops.collective import Collective, Microbatched, Team, communicate
from meshfuse.graph.pieces import Span
from meshfuse.graph.symbolic import hint
from meshfuse.sharding.placement import Sharding, chunks
from meshfuse.sharding.reshard import reshard
from meshfuse.sharding.terms import combined

Box = tuple[Span, ...]  # a range of each dim


@dataclass(frozen=True)
class _Message:
    sender: int
    receiver: int
    box: Box


def move(
    builder: Builder,
    x: Tensor | None,
    type: TensorType,
    have: Sharding,
    want: Sharding,
    rank: int,
    microbatched: Microbatched | None = None,
) -> Tensor | None:
    """Any resharding of a tensor of `type`. A rank outside a mesh has None for its piece."""
    if microbatched:
        return _to_a_like_stage(
            builder, x and reshard(x, type.shape, have, have.reduced(), rank), type, have, want, rank, microbatched
        )
    if have.mesh == want.mesh and not _renumbers_pieces(have, want, type.shape):
        return x and reshard(x, type.shape, have, want, rank)
    # Messages are boxes, so each side gets to or from its nearest DTensor layout within its own mesh.
    leaving = have.expressible(type.shape)
    if set(have.mesh.ranks) == set(want.mesh.ranks) and want.is_replicated:
        leaving = Sharding.replicated(have.mesh)  # a group's collective does better than messages
    arriving = want.reduced().expressible(type.shape)
    x = x and reshard(x, type.shape, have, leaving, rank)
    x = _transfer(builder, x, type, leaving, arriving, rank)
    return x and reshard(x, type.shape, arriving, want, rank)


def _to_a_like_stage(
    builder: Builder, x: Tensor | None, type: TensorType, have: Sharding, want: Sharding, rank: int, how: Microbatched
) -> Tensor | None:
    """Each piece goes as it is to the rank that has its place in the other mesh."""
    for sender, receiver in zip(have.mesh.ranks, want.mesh.ranks):
        transfer = Collective("send_recv", Team((sender, receiver), rank), root=sender, microbatched=how)
        if x and rank == sender:
            communicate(builder, replace(transfer, receivers=(receiver,)), [x], [])
        if rank == receiver:
            piece = replace(type, shape=want.local_shape(type.shape, rank))
            return communicate(builder, replace(transfer, senders=(sender,)), [], [piece])[0]
    return None


def _renumbers_pieces(have: Sharding, want: Sharding, shape: Shape) -> bool:
    """Whether an axis keeps its dim while an earlier axis starts or stops cutting that dim too.

    That is a weight that is both fully sharded and tensor-parallel by rows. Collectives would gather all of it.
    """
    if any(side != side.expressible(shape) for side in (have, want)) or want.is_partial or want.is_replicated:
        return False
    before, after = have.placements(shape), want.placements(shape)
    return any(
        isinstance(dim, int) and after[axis] == dim and before[:axis].count(dim) != after[:axis].count(dim)
        for axis, dim in enumerate(before)
    )


def _transfer(
    builder: Builder, x: Tensor | None, type: TensorType, have: Sharding, want: Sharding, rank: int
) -> Tensor | None:
    held, needed = _boxes(have, type.shape), _boxes(want, type.shape)
    arrived: dict[Box, list[Tensor]] = {}
    for kind, ranks, root, messages in _collectives(have, want, list(_messages(have, held, needed))):
        sends = [(m.receiver, _part(x, held[rank], m.box)) for m in messages if m.sender == rank]
        ours = [message for message in messages if message.receiver == rank]
        receives = [(message.sender, replace(type, shape=_shape(message.box))) for message in ours]
        parts = collectives.transfer(builder, kind, collectives.Team(ranks, rank), sends, receives, root)
        for message, part in zip(ours, parts):
            arrived.setdefault(message.box, []).append(part)
    if rank not in needed:
        return None
    if not arrived:
        return builder.full(0, replace(type, shape=_shape(needed[rank])))
    combiner = next((share for share in have.shares if isinstance(share, Combiner)), None)
    return _assembled({box: combined(terms, combiner) if combiner else terms[0] for box, terms in arrived.items()})


def _boxes(sharding: Sharding, shape: Shape) -> dict[int, Box]:
    boxes, placements = {}, sharding.placements(shape)
    for rank in sharding.mesh.ranks:
        box = [Span(0, extent) for extent in shape]
        for dim, size, coordinate in zip(placements, sharding.mesh.shape, sharding.mesh.coordinates(rank)):
            if isinstance(dim, int):
                box[dim] = chunks(box[dim], size)[coordinate]
        boxes[rank] = tuple(box)
    return boxes


def _messages(have: Sharding, held: dict[int, Box], needed: dict[int, Box]) -> Iterator[_Message]:
    replicas: dict[tuple[int, ...], list[int]] = {}  # the ranks that hold the same numbers
    for rank in have.mesh.ranks:
        distinct = tuple(at for at, share in zip(have.mesh.coordinates(rank), have.shares) if share is not None)
        replicas.setdefault(distinct, []).append(rank)
    for receiver, holders in itertools.product(needed, replicas.values()):
        sender = receiver if receiver in holders else next((rank for rank in holders if rank in needed), holders[0])
        box = tuple(map(_overlap, held[sender], needed[receiver]))
        if 0 not in _shape(box):
            yield _Message(sender, receiver, box)


def _collectives(
    have: Sharding, want: Sharding, messages: list[_Message]
) -> Iterator[tuple[str, tuple[int, ...], int | None, list[_Message]]]:
    """The messages in batches, each with its kind, team and root."""
    travelling = [message for message in messages if message.sender != message.receiver]
    by_receiver = {rank: [message for message in messages if message.receiver == rank] for rank in want.mesh.ranks}
    if have.is_partial or (want.is_replicated and not have.is_replicated):
        for root, batch in by_receiver.items():
            yield "reduce" if have.is_partial else "gather", _team(have.mesh.ranks, root), root, batch
    elif have.is_replicated and travelling and len(want.mesh.ranks) > 1:
        root = travelling[0].sender
        yield "broadcast" if want.is_replicated else "scatter", _team(want.mesh.ranks, root), root, messages
    elif all(len(batch) <= 1 for batch in by_receiver.values()):
        for message in messages:
            yield "send_recv", (message.sender, message.receiver), message.sender, [message]
    else:
        yield "all_to_all", _team(have.mesh.ranks, *want.mesh.ranks), None, messages


def _team(ranks: Sequence[int], *others: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*ranks, *others]))


def _overlap(left: Span, right: Span) -> Span:
    if left == right:  # the only way that a symbolic extent gets here
        return left
    start = max(hint(left.start), hint(right.start))
    return Span(start, max(min(hint(left.start + left.length), hint(right.start + right.length)) - start, 0))


def _shape(box: Box) -> Shape:
    return tuple(span.length for span in box)


def _part(x: Tensor | None, held: Box, box: Box) -> Tensor:
    assert x is not None
    for dim, (ours, wanted) in enumerate(zip(held, box)):
        x = x.slice(dim, wanted.start - ours.start, wanted.length)
    return x


def _assembled(parts: dict[Box, Tensor], dim: int = 0) -> Tensor:
    """From boxes that form a grid."""
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return first
    spans = sorted({box[dim] for box in parts}, key=lambda span: hint(span.start))
    rows = [_assembled({box: part for box, part in parts.items() if box[dim] == span}, dim + 1) for span in spans]
    return first.builder.cat(rows, dim)

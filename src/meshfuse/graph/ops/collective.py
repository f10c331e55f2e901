"""How one rank's graph holds communication.

A `Collective` keeps its order and is never dropped. On a process group there are only these, all on dense tensors
whose first dim, written g below, counts the group's ranks:

    all_reduce   x -> x        reduce_scatter   g x -> x        broadcast   x -> x
    all_gather   x -> g x      all_to_all       g x -> g x

Other dims, uneven pieces and mesh order are views and cats around those, which fuse into the neighbouring kernels.
Between meshes there is no group, and every kind is a batch of sends and receives: see `transfer`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Cut, Factor, Operation
from meshfuse.graph.ir import Compound, Cost, Node, Result, Shape, TensorType, positions
from meshfuse.graph.layout import dense_strides, is_dense
from meshfuse.graph.pieces import Pieces
from meshfuse.graph.symbolic import Size, hint, larger, total

if TYPE_CHECKING:
    from meshfuse.graph.interpret import Interpreter


@dataclass(frozen=True)
class Team:
    """The ranks that take part in a collective. All numbers are global ranks."""

    ranks: tuple[int, ...]  # in mesh order
    rank: int  # this one
    group: str | None = None  # the name of their process group
    group_ranks: tuple[int, ...] = ()  # in that group's order

    @staticmethod
    def of(group: dist.ProcessGroup, ranks: Sequence[int] | None = None) -> Team:
        group_ranks = tuple(dist.get_process_group_ranks(group))
        return Team(tuple(ranks or group_ranks), dist.get_rank(), group.group_name, group_ranks)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def position(self) -> int:
        return self.ranks.index(self.rank)


@dataclass(frozen=True)
class Microbatched:
    """Of a transfer between two stages of a pipeline, which both make one chunk at a time."""

    cut: Cut  # of each tensor
    chunks: int
    is_forward: bool  # it goes to a later stage
    lag: int  # how many more chunks this rank starts before it finishes one


@dataclass(frozen=True)
class Collective(Compound):
    """Its value is the list of its results."""

    kind: str  # as in a report
    team: Team
    reduction: str | None = None  # sum, product, min or max
    root: int | None = None
    # With no group: the rank that each operand goes to, and the rank that each result comes from.
    receivers: tuple[int, ...] = ()
    senders: tuple[int, ...] = ()
    # For an all-to-all of unequal parts: the elements that come from each rank, and those that go to each.
    counts: tuple[tuple[int, ...], ...] = ()
    # An all-to-all of rows, whose second operand says on the host how many go to each rank and come from each.
    is_routed: bool = False
    microbatched: Microbatched | None = None
    # An all-reduce whose results are every rank's operand, for the kernel that follows to combine.
    is_fused: bool = False
    # All ranks compile graphs of the same shapes, and so make the same choices.
    ranks_are_alike: bool = field(default=False, compare=False)
    reason: str = field(default="", compare=False)  # why it is needed, for reports

    def factors(self, operation: Operation) -> Iterator[Factor]:
        """Any dim can be cut but the one that counts ranks."""
        if self.microbatched:
            dims = (self.microbatched.cut.dim,)
            yield Factor((dims,) * len(operation.operands), (dims,) * len(operation.results))
        if self.team.group is None or self.counts or self.is_routed:
            return
        in_operand = int(self.kind in ("reduce_scatter", "all_to_all"))
        in_result = int(self.kind in ("all_gather", "all_to_all"))
        for dim in range(len(operation.operands[0].shape) - in_operand):
            yield Factor(((dim + in_operand,),), ((dim + in_result,),))

    def for_piece(self, pieces: Pieces) -> list[Node]:
        if self.microbatched:
            operands, types = [Tensor(pieces.builder, x) for x in pieces.operands], list(filter(None, pieces.types))
            return [result.node for result in communicate(pieces.builder, self, operands, types)]
        return [on_group(self, Tensor(pieces.builder, pieces.operands[0])).node]

    def travelling_bytes(self, operation: Operation) -> Size:
        """On a group, the size of its larger tensor. Otherwise all that this rank sends and receives."""
        sent, received = (
            total(node.numel * node.dtype.itemsize for node in nodes)
            for nodes in (operation.operands, operation.results)
        )
        if self.is_fused:
            return sent
        return larger(sent, received) if self.team.group else sent + received

    def cost(self, operation: Operation) -> Cost:
        return Cost(0, hint(self.travelling_bytes(operation)))

    def reference(self, operation: Operation, values: Sequence[Any], interpreter: Interpreter) -> Any:
        assert interpreter.perform is not None, "this graph communicates"
        results = [interpreter.empty_result(result) for result in operation.results]
        interpreter.perform(self, [value.contiguous() for value in values], results)
        return results

    def __str__(self) -> str:
        return self.kind


def collective_of(node: Node) -> Collective | None:
    return node.op if isinstance(node.op, Collective) else None


def all_reduce(x: Tensor, team: Team, reduction: str = "sum") -> Tensor:
    return x if team.size == 1 else on_group(Collective("all_reduce", team, reduction), x)


def all_gather(x: Tensor, team: Team, dim: int, extents: Sequence[Size] | None = None) -> Tensor:
    """The team's pieces, joined along `dim`. `extents` are theirs, in mesh order, and by default equal ours."""
    if team.size == 1:
        return x
    extents = extents or [x.shape[dim]] * team.size
    stacked = on_group(Collective("all_gather", team), _padded(x, dim, _longest(extents)))
    return _joined(stacked, team, dim, extents)


def reduce_scatter(
    x: Tensor, team: Team, dim: int, extents: Sequence[Size] | None = None, reduction: str = "sum"
) -> Tensor:
    """This rank's piece along `dim` of the team's reduced tensors. The pieces are by default equal."""
    if team.size == 1:
        return x
    extents = extents or [x.shape[dim] // team.size] * team.size
    piece = on_group(Collective("reduce_scatter", team, reduction), _stacked(x, team, dim, extents))
    return piece.slice(dim, 0, extents[team.position])


def all_to_all(
    x: Tensor,
    team: Team,
    gathered_dim: int,
    scattered_dim: int,
    gathered_extents: Sequence[Size] | None = None,
    scattered_extents: Sequence[Size] | None = None,
) -> Tensor:
    """From a piece along `gathered_dim` to a piece along `scattered_dim`."""
    if team.size == 1:
        return x
    gathered_extents = gathered_extents or [x.shape[gathered_dim]] * team.size
    scattered_extents = scattered_extents or [x.shape[scattered_dim] // team.size] * team.size
    leaving = _stacked(_padded(x, gathered_dim, _longest(gathered_extents)), team, scattered_dim, scattered_extents)
    arrived = on_group(Collective("all_to_all", team), leaving)
    return _joined(
        arrived.slice(scattered_dim + 1, 0, scattered_extents[team.position]), team, gathered_dim, gathered_extents
    )


def transfer(
    builder: Builder,
    kind: str,
    team: Team,
    sends: Sequence[tuple[int, Tensor]] = (),
    receives: Sequence[tuple[int, TensorType]] = (),
    root: int | None = None,
) -> list[Tensor]:
    """Sends and receives on the default group, each with its peer, and returns one tensor for each receive.

    `kind` and `root` say what they amount to. Messages between two ranks match in order. What a rank sends to itself
    does not travel, nor does an empty tensor, and if nothing travels there is no node.
    """
    kept = iter([tensor for peer, tensor in sends if peer == team.rank])
    leaving = [(peer, tensor) for peer, tensor in sends if peer != team.rank and 0 not in tensor.shape]
    arriving = [(peer, type) for peer, type in receives if peer != team.rank and 0 not in type.shape]
    arrived: list[Tensor] = []
    if leaving or arriving:
        receivers, senders = (tuple(peer for peer, _ in messages) for messages in (leaving, arriving))
        collective = Collective(kind, replace(team, group=None), root=root, receivers=receivers, senders=senders)
        arrived = communicate(builder, collective, [tensor for _, tensor in leaving], [type for _, type in arriving])
    return [
        next(kept) if peer == team.rank else builder.full(0, type) if 0 in type.shape else arrived.pop(0)
        for peer, type in receives
    ]


def on_group(collective: Collective, x: Tensor) -> Tensor:
    """One of the collectives at the top of this file, in the group's order."""
    shapes = {"all_gather": (collective.team.size, *x.shape), "reduce_scatter": x.shape[1:]}
    type = replace(x.type, shape=shapes.get(collective.kind, x.shape))
    return communicate(x.builder, collective, [x], [type])[0]


def communicate(
    builder: Builder, collective: Collective, operands: Sequence[Tensor], types: Sequence[TensorType]
) -> list[Tensor]:
    call = builder.add(collective, [dense(operand).node for operand in operands], None)
    return [
        Tensor(builder, builder.add(Result(dense_strides(type.shape), (number,)), [call], type))
        for number, type in enumerate(types)
    ]


def dense(x: Tensor) -> Tensor:
    """In memory, row-major and with no gaps, which is the one layout that all ranks are sure to agree on."""
    return x if is_dense(x.node) else x.stored()


def _longest(extents: Sequence[Size]) -> Size:
    return extents[0] if len(set(extents)) == 1 else max(extents)  # type: ignore[type-var]


def _replaced(shape: Shape, dim: int, *extents: Size) -> Shape:
    return (*shape[:dim], *extents, *shape[dim + 1 :])


def _padded(x: Tensor, dim: int, extent: Size) -> Tensor:
    padding = x.builder.full(0, replace(x.type, shape=_replaced(x.shape, dim, extent - x.shape[dim])))
    return x.builder.cat([x, padding], dim)


def _is_regular(team: Team, extents: Sequence[Size]) -> bool:
    return team.ranks == team.group_ranks and len(set(extents)) == 1


def _stacked(x: Tensor, team: Team, dim: int, extents: Sequence[Size]) -> Tensor:
    """Cut along `dim` in mesh order, padded to one length, and stacked in group order."""
    if _is_regular(team, extents):
        split = x.reshape(_replaced(x.shape, dim, team.size, extents[0]))
        return split.permute([dim, *range(dim), *range(dim + 1, split.rank)])
    pieces = {
        rank: _padded(x.slice(dim, start, extent), dim, _longest(extents))
        for rank, start, extent in zip(team.ranks, accumulate(extents, initial=0), extents)
    }
    return x.builder.cat([pieces[rank].expand((1, *pieces[rank].shape)) for rank in team.group_ranks], 0)


def _joined(stacked: Tensor, team: Team, dim: int, extents: Sequence[Size]) -> Tensor:
    """The inverse of `_stacked`."""
    shape = stacked.shape[1:]
    if _is_regular(team, extents):
        beside = stacked.permute([*range(1, dim + 1), 0, *range(dim + 1, stacked.rank)])
        return beside.reshape(_replaced(shape, dim, team.size * extents[0]))
    pieces = [stacked.view(shape, (team.group_ranks.index(rank), *positions(shape))) for rank in team.ranks]
    return stacked.builder.cat([piece.slice(dim, 0, extent) for piece, extent in zip(pieces, extents)], dim)

"""One rank's part of a mixture of experts: its rows' counts, its grouped matmuls, and the all-to-alls of its tokens.

Every rank has the whole index, so each works out by itself which rows it sends and receives. That and the counts take
the host a look at the data, which on a GPU is a wait.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import (
    BAD_INDEX,
    Accumulate,
    Gather,
    Node,
    Result,
    Role,
    Scatter,
    TensorType,
    looked_up,
    positions,
)
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.ops.call import Call, Operand
from meshfuse.graph.ops.collective import Collective, Team, communicate
from meshfuse.graph.pieces import Pieces, Span
from meshfuse.graph.symbolic import Size, Symbol, hint
from meshfuse.sharding.experts import Routing
from meshfuse.sharding.plan import Step


def rows_of_ranks(ends: torch.Tensor, ranks: int, rows: int) -> list[int]:
    """The last rank also has the rows that belong to no expert."""
    edges = [0]
    for end in ends.reshape(ranks, -1)[:-1, -1].tolist():
        edges.append(min(max(end, edges[-1]), rows))
    return [stop - start for start, stop in zip(edges, [*edges[1:], rows])]


def count_rows(builder: Builder, routing: Routing, ends: Node) -> None:
    """Gives the routing's lengths their values."""
    call = _revealing_sizes(builder, rows_of_ranks, ends, len(routing.lengths), routing.rows)
    for rank, length in enumerate(routing.lengths):
        builder.add(Result((), (rank,), length), [call], None)


def _revealing_sizes(builder: Builder, function: Callable[..., Any], operand: Node, *arguments: Any) -> Node:
    """It counts as mutating, because a kernel may use the sizes without reading a result, and must stay behind it."""
    return builder.add(Call(function, (Operand(0), *arguments), {}, mutates=True, role=Role.OURS), [operand], None)


def own_groups(builder: Builder, step: Step, axis: int, operands: Sequence[Node], rank: int) -> list[Node]:
    """A grouped matmul for this rank's experts, whose offsets count from its first row."""
    left, right, ends, *others = operands
    experts, position = ends.shape[0] // step.mesh.shape[axis], step.mesh.coordinates(rank)[axis]
    own = Tensor(builder, ends).slice(0, position * experts, experts)
    own = own - own.size(step.operand(0).span(axis, rank).start).to(own.dtype)
    results = step.operation.results
    types = [replace(x.tensor_type, shape=step.result(n).local_shape(x.shape, rank)) for n, x in enumerate(results)]
    pieces = Pieces(builder, step.operation, [left, right, own.stored().node, *others], [], types, is_empty=False)
    assert isinstance(step.operation.op, Call)
    return pieces.computed_by(step.operation.op)


def plan_route(
    index: torch.Tensor, in_table: Sequence[int], walked: Sequence[int], order: Sequence[int], own: int, bounds: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Pairs each walked row with the row of the table that its index names. Both are cut at the given edges.

    It returns this rank's table rows in the order in which they travel, its walked rows in theirs, where each of those
    is in that order, and how many of the first and of the second each rank has. `order` is each rank's in the group.
    """
    index = index.long()
    if bounds == "wrapped":
        index = torch.where(index < 0, index + in_table[-1], index)
    if bounds != "left out" and not ((index >= 0) & (index < in_table[-1])).all():
        raise IndexError(BAD_INDEX)
    in_group = torch.tensor(order, device=index.device)

    def owners(rows: torch.Tensor, edges: Sequence[int]) -> torch.Tensor:
        return in_group[torch.bucketize(rows, torch.tensor(edges[1:-1], device=index.device), right=True)]

    holders = owners(index.contiguous(), in_table)
    (held,) = (holders == order[own]).nonzero(as_tuple=True)
    walkers, holders = owners(held.contiguous(), walked), holders[walked[own] : walked[own + 1]]
    table_rows = index[held[walkers.argsort(stable=True)]] - in_table[own]
    walked_rows = holders.argsort(stable=True)
    counts = torch.stack([peers.bincount(minlength=len(order)) for peers in (walkers, holders)])
    return table_rows, walked_rows, walked_rows.argsort(), counts.cpu()


def routed(builder: Builder, step: Step, axis: int, operands: Sequence[Node], rank: int) -> Node:
    """This rank's piece of a gather or a scatter of rows, whose two sides are cut differently."""
    op, team = step.operation.op, step.mesh.teams[axis]
    table, *values, index = (Tensor(builder, operand) for operand in operands)
    spans = (
        step.operand(0).spans_along(axis, rank),
        (step.operand(1) if values else step.result(0)).spans_along(axis, rank),
    )
    cuts = step.operand(0).shares[axis], (step.operand(1) if values else step.result(0)).shares[axis]
    wholes = step.operation.operands[0].shape[0], index.shape[0]
    in_table, walked = (_edges(each, whole // cut.extent) for each, whole, cut in zip(spans, wholes, cuts))  # type: ignore[union-attr]
    assert isinstance(op, Gather | Scatter | Accumulate)
    bounds = "left out" if isinstance(op, Accumulate) else "wrapped" if op.wraps else "checked"
    order = [team.group_ranks.index(each) for each in team.ranks]
    by_row = index.view(index.shape[:1], (*positions(index.shape[:1]), 0))
    call = _revealing_sizes(builder, plan_route, by_row.stored().node, in_table, walked, order, team.position, bounds)

    held = Symbol(f"held{len(builder.nodes)}", 0, hint(index.shape[0]) // team.size)
    own_walked = walked[team.position + 1] - walked[team.position]
    types = [TensorType((extent,), torch.int64, index.device) for extent in (held, own_walked, own_walked)]
    types.append(TensorType((2, team.size), torch.int64, torch.device("cpu")))
    table_rows, walked_rows, places, counts = (
        Tensor(builder, builder.add(Result(dense_strides(type.shape), (number,)), [call], type))
        for number, type in enumerate(types)
    )
    if not values:
        return _rows_of(_exchanged(_rows_of(table, table_rows), counts, own_walked, team), places).node
    arrived = _exchanged(_rows_of(values[0], walked_rows), counts.flipped(0), held, team)
    local = replace(op, index=(looked_up(0, table.shape[0]), positions(arrived.shape)[1]))
    return builder.tensor(local, [table, arrived, table_rows.reshape((held, 1)).expand(arrived.shape)], table.type).node


def _edges(spans: Sequence[Span], rows_in_each: Size) -> list[Size]:
    return [0, *((span.start + span.length) * rows_in_each for span in spans)]


def _rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.take(0, rows.reshape((*rows.shape, 1)))


def _exchanged(rows: Tensor, counts: Tensor, arriving: Size, team: Team) -> Tensor:
    """`counts` has the rows that leave for each rank, and then those that come from each."""
    type = replace(rows.type, shape=(arriving, *rows.shape[1:]))
    return communicate(rows.builder, Collective("all_to_all", team, is_routed=True), [rows, counts], [type])[0]

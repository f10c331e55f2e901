"""Spreads the cut of each `Stream` to its neighbours, forwards and backwards, as far as the factor rules allow."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from meshfuse.graph.factors import Cut, Operation, Split, operations
from meshfuse.graph.ir import Accumulate, Compound, Full, Graph, HostScalar, Iota, Node, Reduce, Scatter, Stream
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.collective import Collective, Microbatched, collective_of
from meshfuse.graph.ops.query_pieces import TOKENS
from meshfuse.graph.symbolic import Size, exact_quotient, hint
from meshfuse.streams.heights import is_as_large
from meshfuse.streams.products import can_carry

_BACKWARDS, _FORWARDS = 0, 1


@dataclass(frozen=True)
class Chunking:
    """Ops that have this in common can share a loop."""

    extent: Size
    chunks: Size
    may_overlap: bool = True  # two chunks may be under way at once, if they communicate


@dataclass(frozen=True)
class Streamed:
    chunking: Chunking
    split: Split


def is_free(node: Node) -> bool:
    """Whether it costs nothing to compute again. Such a node is rebuilt wherever it is used, inside a loop or out."""
    return node.is_view or node.widens or isinstance(node.op, Stream | Full | Iota | HostScalar)


def is_inner(node: Node) -> bool:
    """Whether it streams what another annotation has just streamed, which asks for a loop inside that one's."""
    return isinstance(node.op, Stream) and isinstance(node.inputs[0].op, Stream)


def microbatched(operation: Operation) -> Microbatched | None:
    return operation.op.microbatched if isinstance(operation.op, Collective) else None


class Operations:
    """A graph's operations, with the ways to walk from one to the next."""

    def __init__(self, graph: Graph, seen_as: Callable[[Operation], Operation] = lambda operation: operation) -> None:
        self.graph = graph
        self.all = list(map(seen_as, operations(graph)))
        self.kept = {*graph.results, *(update.value for update in graph.updates)}
        self.producer = {result: each for each in self.all for result in each.results}
        self.uses: dict[Node, list[tuple[Operation, int]]] = {node: [] for node in graph.nodes}
        for each in self.all:
            for number, operand in enumerate(each.operands):
                self.uses[operand].append((each, number))


def spread(operations: Operations, takes_transfers: bool = False) -> dict[Operation, Streamed]:
    """With `takes_transfers`, the cut also starts from each transfer that another stage makes in chunks."""
    seeds = [each for each in operations.all if isinstance(each.op, Stream) and not is_inner(each.node)]
    cuts = {seed: cut for seed in seeds if (cut := _best_cut(operations, seed))}
    cuts |= {each: how.cut for each in operations.all if takes_transfers and (how := microbatched(each))}
    streamed = _spread_from(operations, cuts)
    early = _totals_to_make_first(operations, streamed)
    return {operation: how for operation, how in streamed.items() if operation not in early}


def spread_within(
    operations: Operations, first: Operation, split: Split, is_allowed: Callable[[Operation], bool]
) -> dict[Operation, Split]:
    """Spreads the cut of one op to the allowed ones."""
    splits, pending = {first: split}, [first]
    for operation in pending:
        for _, neighbour, passed_on in _neighbours(operations, operation, splits[operation]):
            is_new = neighbour not in splits and is_allowed(neighbour)
            if is_new and passed_on and _may_cut(operations, neighbour, passed_on, ranks_are_alike=True):
                splits[neighbour] = passed_on
                pending.append(neighbour)
    return splits


def _totals_to_make_first(operations: Operations, streamed: dict[Operation, Streamed]) -> set[Operation]:
    """The ops of each cheap total that chunks need, such as a count of labels. In the loop, it would end the loop."""
    feeds_chunks: set[Node] = set()
    for each in reversed(operations.all):
        if each in streamed or not feeds_chunks.isdisjoint(each.results):
            feeds_chunks.update(each.operands)

    early: set[Operation] = set()
    for total, how in streamed.items():
        if isinstance(total.op, Reduce) and not isinstance(how.split.results[0], Cut) and total.node in feeds_chunks:
            makers = _streamed_makers(operations, total, streamed)
            is_plain = not any(isinstance(each.op, Compound) for each in makers)
            if is_plain and all(is_as_large(hint(total.operands[0].numel), hint(each.node.numel)) for each in makers):
                early |= {each for each in makers if not isinstance(each.op, Stream)}
    return early


def _streamed_makers(operations: Operations, last: Operation, streamed: dict[Operation, Streamed]) -> set[Operation]:
    makers, pending = {last}, [last]
    for operation in pending:
        producers = {operations.producer[operand] for operand in operation.operands}
        fresh = {producer for producer in producers if producer in streamed} - makers
        makers |= fresh
        pending += fresh
    return makers


def _best_cut(operations: Operations, seed: Operation) -> Cut | None:
    """A gathered dim holds one piece from each rank. To pass the collective, a chunk must take a part of each."""
    assert isinstance(seed.op, Stream)
    dim, extent = seed.op.dim, seed.node.shape[seed.op.dim]
    if seed.op.chunks == 1 or extent == 1 or seed.node.numel == 0:
        return None
    team_sizes = {each.team.size for each in map(collective_of, operations.graph.nodes) if each and each.team.group}
    pieces = {size: exact_quotient(extent, size) for size in sorted({1, *team_sizes})}
    cuts = [Cut(dim, size, piece) for size, piece in pieces.items() if piece is not None and piece != 1]

    def collectives_reached(cut: Cut) -> int:
        return sum(isinstance(each.op, Collective) for each in _spread_from(operations, {seed: cut}))

    return max(cuts, key=collectives_reached) if len(cuts) > 1 else cuts[0]


def _spread_from(operations: Operations, seeds: dict[Operation, Cut]) -> dict[Operation, Streamed]:
    """The nearest annotation wins an op. In a tie it is the one that the op leads to."""
    streamed: dict[Operation, Streamed] = {}
    offers: list[tuple[int, int, int, Operation, bool, Streamed]] = []
    arrivals = itertools.count()
    for seed, cut in seeds.items():
        asked = seed.op if isinstance(seed.op, Stream) else microbatched(seed)
        assert asked is not None
        first = Split((cut,) * len(seed.operands), (cut,) * len(seed.results))
        ranks_are_alike = not isinstance(asked, Stream) or asked.ranks_are_alike
        offers.append(
            (0, _BACKWARDS, next(arrivals), seed, ranks_are_alike, Streamed(Chunking(cut.extent, asked.chunks), first))
        )

    while offers:
        distance, _, _, operation, ranks_are_alike, offer = heapq.heappop(offers)
        if operation in streamed:
            continue
        streamed[operation] = offer
        for direction, neighbour, split in _neighbours(operations, operation, offer.split):
            if split and neighbour not in streamed and _may_cut(operations, neighbour, split, ranks_are_alike):
                further = distance + (not is_free(neighbour.node))
                passed_on = Streamed(offer.chunking, split)
                heapq.heappush(offers, (further, direction, next(arrivals), neighbour, ranks_are_alike, passed_on))
    return streamed


def _neighbours(
    operations: Operations, operation: Operation, split: Split
) -> Iterator[tuple[int, Operation, Split | None]]:
    for operand, share in zip(operation.operands, split.operands):
        if isinstance(share, Cut):
            producer = operations.producer[operand]
            yield _BACKWARDS, producer, producer.split_from_result(producer.results.index(operand), share)
    for result, share in zip(operation.results, split.results):
        # Equal constants are one node, which does not make their users neighbours.
        if isinstance(share, Cut) and not isinstance(operation.op, Full | Iota):
            for user, number in operations.uses[result]:
                yield _FORWARDS, user, user.split_from_operand(number, share)


def _mixes_float32_and_float64(operation: Operation) -> bool:
    dtypes = {node.dtype for node in operation.operands + operation.results if node.type}
    return dtypes >= {torch.float32, torch.float64}


def _may_cut(operations: Operations, operation: Operation, split: Split, ranks_are_alike: bool) -> bool:
    match operation.op:
        case Stream():
            return is_inner(operation.node)  # any other has a cut of its own
        case Reduce():
            return True  # if the cut dim is reduced, each chunk leaves a partial result
        case Scatter() | Accumulate() if operations.graph.updates and not isinstance(operation.operands[0].op, Full):
            return False  # outside a loop it may happen in place
        case Collective():
            return ranks_are_alike and not microbatched(operation)
        case Compound() if not any(split.operands):
            return False  # every chunk would read everything
        case Attention(has_dropout=True):
            return False  # a chunk would draw another mask than backward does
        case Attention() if any(isinstance(share, Cut) and share.dim >= TOKENS for share in split.results):
            return False  # a piece of the queries has to know its positions
        case Attention() if _mixes_float32_and_float64(operation):
            return False  # torch 2.11 traces the statistics of float64 attention as float32, and we would copy them so
    # No other op is summed over chunks, since its partial results would be rounded.
    return can_carry(operation) or all(
        isinstance(share, Cut) or not (operations.uses[result] or result in operations.kept)
        for result, share in zip(operation.results, split.results)
    )

"""Finds the large products that only a loss reads, and cuts them by rows.

The *interior* of a product is its result, with the tensors as large that are computed from it or meet it. The cut
reaches the ops that make or read those and the small ones in between, but nothing else. So the layers before stay
whole, and so does whatever needs all the rows, such as a count of labels.
"""

from collections.abc import Iterator

from meshfuse.graph.factors import Cut, Operation
from meshfuse.graph.ir import Graph, Node, Result
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.ops.matmul import is_matmul
from meshfuse.graph.symbolic import Size, ceil_div, exact_quotient, hint, product
from meshfuse.streams import heights
from meshfuse.streams.schedule import Members, Unit, schedule
from meshfuse.streams.spread import Chunking, Operations, Streamed, is_free, spread_within


def may_have_logits(graph: Graph) -> bool:
    return any(map(_is_large_product, graph.nodes))


def schedule_a_loss(operations: Operations) -> list[Unit] | None:
    """The graph with one more loop, or None if it has no product left to cut."""
    for logits in filter(_is_large_product, operations.graph.nodes):
        interior = _interior(operations, logits)
        if not operations.kept.isdisjoint(interior) or not _only_gradients_multiply(operations, interior):
            continue
        members = _members(operations, interior)
        for cut in _cuts(logits, interior):
            if units := _as_one_loop(operations, logits, cut, interior, members):
                return units
    return None


def _bytes(node: Node) -> int:
    return hint(node.numel) * node.dtype.itemsize


def _is_product(node: Node) -> bool:
    return isinstance(node.op, Result) and is_matmul(node.inputs[0])


def _is_large_product(node: Node) -> bool:
    if not _is_product(node) or len(node.shape) != 2 or node.device.type not in heights.CHUNK_SIZES:
        return False
    return heights.is_large(_bytes(node)) and hint(heights.chunk_count(node)) > 1


def _interior(operations: Operations, logits: Node) -> set[Node]:
    def is_wide(node: Node) -> bool:
        return node.type is not None and heights.is_as_large(hint(node.numel), hint(logits.numel))

    def is_computed(node: Node) -> bool:
        """Whether it is more than an argument or a constant, or a broadcast of something small."""
        while is_free(node) and node.inputs:
            node = node.inputs[0]
        return bool(node.inputs) and is_wide(node)

    interior, pending = {logits}, [logits]
    for node in pending:
        later = [result for user, _ in operations.uses[node] if not is_matmul(user.node) for result in user.results]
        earlier = [] if _is_product(node) else filter(is_computed, operations.producer[node].operands)
        for neighbour in (*later, *earlier):
            if neighbour not in interior and is_wide(neighbour):
                interior.add(neighbour)
                pending.append(neighbour)
    return interior


def _source(node: Node) -> Node:
    """What it is only a view, a copy, a cast or the like of."""
    while len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def _only_gradients_multiply(operations: Operations, interior: set[Node]) -> bool:
    """Whether each matmul that reads the interior shares an operand with one that made it, as a gradient does.

    Any other is a next layer, and then this is a hidden activation or attention's scores.
    """
    makers = [node.inputs[0] for node in interior if _is_product(node)]
    sources = {_source(operand) for maker in makers for operand in maker.inputs[-2:]}
    readers = {user for node in interior for user, _ in operations.uses[node] if is_matmul(user.node)}
    return all(
        any(_source(operand) in sources for operand in reader.operands if operand not in interior) for reader in readers
    )


def _members(operations: Operations, interior: set[Node]) -> set[Operation]:
    """The ops that make or read the interior, and those on the way from one of them to another."""
    touching = {each for each in operations.all if not interior.isdisjoint(each.operands + each.results)}
    after, before = set(touching), set(touching)
    for each in operations.all:
        if any(operations.producer[operand] in after for operand in each.operands):
            after.add(each)
    for each in reversed(operations.all):
        if each in before:
            before.update(operations.producer[operand] for operand in each.operands)
    return after & before


def _cuts(logits: Node, interior: set[Node]) -> list[Cut]:
    """The ways to cut the rows, best first. Where the interior sees them as batch by sequence, a cut takes one."""
    rows, count = logits.shape[0], hint(heights.chunk_count(logits))
    cuts = {Cut(0, 1, rows)}
    for node in interior:
        if product(node.shape[:-1]) == rows:
            cuts.update(_along_each(node.shape[:-1]))

    def rank(cut: Cut) -> tuple[bool, bool, int, str]:
        share_of_tallest = ceil_div(hint(cut.extent), count) / hint(cut.extent)
        return share_of_tallest * count > 1.5, cut.outer != 1, -hint(cut.extent), str(cut)

    return sorted((cut for cut in cuts if exact_quotient(rows, cut.outer * cut.extent) is not None), key=rank)


def _along_each(extents: tuple[Size, ...]) -> Iterator[Cut]:
    return (Cut(0, product(extents[:dim]), extent) for dim, extent in enumerate(extents) if hint(extent) > 1)


def _as_one_loop(
    operations: Operations, logits: Node, cut: Cut, interior: set[Node], members: set[Operation]
) -> list[Unit] | None:
    def is_allowed(operation: Operation) -> bool:
        # Ranks whose graphs differ might not all choose this loop.
        return operation in members and (not isinstance(operation.op, Collective) or operation.op.ranks_are_alike)

    first = operations.producer[logits]
    split = first.split_from_result(0, cut)
    if split is None:
        return None
    chunking = Chunking(cut.extent, heights.chunk_count(logits), may_overlap=False)
    splits = spread_within(operations, first, split, is_allowed)
    if not all(operations.producer[node] in splits for node in interior):
        return None
    units = schedule(operations, {operation: Streamed(chunking, split) for operation, split in splits.items()})
    loop, *other_loops = (unit for unit in units if isinstance(unit, Members))
    if other_loops or not loop.escaping.isdisjoint(interior):
        return None
    ends_in_a_reduction = not all(map(_is_product, loop.escaping))
    return units if ends_in_a_reduction and sum(map(_bytes, loop.escaping)) < _bytes(logits) else None

"""Writes a matmul's operand again for a much later use, where that needs only tensors that are kept until then anyway.

That is the result of an activation or a norm in a whole step, whose backward is in the same graph as its forward.
"""

from dataclasses import replace

from meshfuse.graph.builder import Builder, rewrite
from meshfuse.graph.ir import Compound, Graph, Input, Node, Pointwise, Store
from meshfuse.graph.ops.matmul import is_matmul
from meshfuse.graph.symbolic import hint

FEWEST_BYTES = 1 << 20  # that repay one more launch
_MOST_CALLS_BETWEEN_USES = 8  # over which an operand is kept
_MOST_COST = 60  # instructions for each element
_SMALL_SHARE = 8  # a tensor that is this many times smaller may be kept for the purpose


def recompute_late_operands(graph: Graph) -> Graph:
    uses = _Uses(graph)
    late = {store: time for store in graph.nodes if (time := uses.time_to_write_again(store))}
    if not late:
        return graph
    copies: dict[Node, Node] = {}

    def written_again(builder: Builder, node: Node) -> Node:
        if node.is_view:
            return builder.add(node.op, [written_again(builder, node.inputs[0])], node.type)
        if node not in copies:
            assert isinstance(node.op, Store)
            builder.origin = node.origin
            copies[node] = builder.add(replace(node.op, distinct=True, stays_late=True), node.inputs, node.type)
        return copies[node]

    def rebuilt(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if not is_matmul(node):
            return None
        is_late = [uses.time[node] >= late.get(operand.base, len(graph.nodes)) for operand in node.inputs]
        operands = [written_again(builder, x) if again else x for x, again in zip(inputs, is_late)]
        builder.origin = node.origin
        return builder.add(node.op, operands, None)

    return rewrite(graph, rebuilt)


class _Uses:
    """A time counts the calls that come before a node."""

    def __init__(self, graph: Graph) -> None:
        self.users, self.kept = graph.users(), {*graph.results, *(update.value for update in graph.updates)}
        self.time: dict[Node, int] = {}
        calls = 0
        for node in graph.nodes:
            self.time[node] = calls
            calls += isinstance(node.op, Compound)

    def _readers(self, node: Node) -> list[Node]:
        """Through views and casts to a wider dtype."""
        return [
            reader
            for user in self.users[node]
            for reader in (self._readers(user) if user.is_view or user.widens else [user])
        ]

    def _is_kept(self, node: Node) -> bool:
        return node in self.kept or any(user.is_view and self._is_kept(user) for user in self.users[node])

    def time_to_write_again(self, store: Node) -> int | None:
        if not isinstance(store.op, Store) or store.op.distinct or not store.inputs or self._is_kept(store):
            return None
        if hint(store.numel) * store.dtype.itemsize < FEWEST_BYTES:
            return None
        gap_ends = self.time[store] + _MOST_CALLS_BETWEEN_USES
        later = [reader for reader in self._readers(store) if self.time[reader] > gap_ends]
        if not later or not all(map(is_matmul, later)):
            return None
        time = min(self.time[reader] for reader in later)
        is_far = time - self.time[store] > 2 * _MOST_CALLS_BETWEEN_USES
        return time if is_far and self._is_cheap_at(store, time) else None

    def _is_cheap_at(self, store: Node, time: int) -> bool:
        cost, steps = 0, list(store.inputs)
        for node in steps:
            is_small = hint(node.base.numel) * _SMALL_SHARE <= hint(store.numel)
            is_there_anyway = not node.is_view and any(self.time[reader] >= time for reader in self._readers(node))
            if is_small or is_there_anyway or isinstance(node.op, Input):
                continue
            if not (node.is_view or isinstance(node.op, Pointwise)):
                return False
            cost += node.op.primitive.cost if isinstance(node.op, Pointwise) else 0
            steps += [operand for operand in node.inputs if operand not in steps]
            if cost > _MOST_COST:
                return False
        return True

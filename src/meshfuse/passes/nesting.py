"""Lets a total share a kernel with the row reductions before it, as a loss does with its softmax."""

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.combiners import Simple
from meshfuse.graph.ir import Graph, Node, Pointwise, Reduce


def reduce_rows_first(graph: Graph) -> Graph:
    """Such a reduction becomes two: one along those same rows, and a small one over what is left."""
    latest: dict[Node, Node] = {}  # the last reduction that each node is computed from, element by element
    rows: dict[Node, tuple[int, ...]] = {}
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        sources = [latest[operand] for operand in node.inputs if operand in latest]
        before = max(sources, key=order.__getitem__, default=None)
        if isinstance(node.op, Reduce):
            latest[node] = node
            if before and isinstance(node.op.combiner, Simple) and _has_rows_within(before, node):
                rows[node] = _dims(before)
        elif before and (isinstance(node.op, Pointwise) or node.is_view):
            latest[node] = before

    def split(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node not in rows or not isinstance(node.op, Reduce):
            return None
        per_row = Tensor(builder, inputs[0]).reduce(node.op.combiner, rows[node])
        return per_row.reduce(node.op.combiner, node.op.dims).node

    return rewrite(graph, split) if rows else graph


def _dims(reduction: Node) -> tuple[int, ...]:
    assert isinstance(reduction.op, Reduce)
    return reduction.op.dims


def _has_rows_within(earlier: Node, later: Node) -> bool:
    return earlier.inputs[0].shape == later.inputs[0].shape and set(_dims(earlier)) < set(_dims(later))

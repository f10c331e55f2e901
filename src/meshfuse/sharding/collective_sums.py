"""all_reduce(a) + all_reduce(b) becomes all_reduce(a + b).

DTensor reduces the gradient that each of the q, k and v projections sends back, and only then adds the three.
"""

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.collectives import Collective, collective_of, on_group
from meshfuse.graph.ir import Graph, Node, Pointwise, Result, Store


def merge_all_reduces(graph: Graph) -> Graph:
    moved, dropped = _find_sums(graph)

    def merge(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node in dropped:
            return inputs[0]
        if node in moved:
            return on_group(moved[node], Tensor(builder, builder.add(node.op, inputs, node.type))).node
        return None

    return rewrite(graph, merge) if moved else graph


def _find_sums(graph: Graph) -> tuple[dict[Node, Collective], set[Node]]:
    """The nodes that get an all-reduce, and the calls and results that are no longer needed."""
    users, kept = graph.users(), {*graph.results, *(update.value for update in graph.updates)}
    # The values that could be computed before an all-reduce instead of after it.
    early: dict[Node, Collective] = {}
    for node in graph.nodes:
        if isinstance(node.op, Result):
            collective = collective_of(node.inputs[0])
            if collective and (collective.kind, collective.reduction) == ("all_reduce", "sum"):
                early[node] = collective
        elif _is_linear(node) and all(x in early and len(users[x]) == 1 and x not in kept for x in node.inputs):
            first, *others = (early[operand] for operand in node.inputs)
            if all(other == first for other in others):
                early[node] = first

    moved: dict[Node, Collective] = {}
    inside: set[Node] = set()  # of a sum whose all-reduce has moved to its end
    for node in reversed(early):
        if node not in inside and _ends_a_sum(node):
            moved[node] = early[node]
        if node in inside or node in moved:
            inside.update(node.inputs)
    results = {node for node in inside if isinstance(node.op, Result)}
    return moved, results | {result.inputs[0] for result in results}


def _is_linear(node: Node) -> bool:
    if node.is_view or isinstance(node.op, Store):
        return bool(node.inputs) and node.numel == node.inputs[0].numel
    is_float = node.type is not None and all(x.type and x.dtype.is_floating_point for x in (node, *node.inputs))
    return is_float and node.op in (Pointwise(P.add), Pointwise(P.sub), Pointwise(P.cast), Pointwise(P.copy))


def _ends_a_sum(node: Node) -> bool:
    """A 16-bit add computes in float32, and its cast back halves what is sent."""
    if node.op == Pointwise(P.cast) and node.dtype.itemsize < node.inputs[0].dtype.itemsize:
        node = node.inputs[0]
    return len(set(node.inputs)) == 2

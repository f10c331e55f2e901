"""A backward graph for a call in which some results got no gradient.

Eager skips the steps that only such a result reaches. Running them on zeros is not the same: 0 * inf is NaN, and an
optimizer treats a gradient of zeros differently from none.
"""

from collections.abc import Collection
from dataclasses import replace

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, rewrite
from meshfuse.graph.ir import Compound, Graph, InMemory, Input, Node, Output, Pointwise, Result, Store


def reached_only_by(graph: Graph, absent: Collection[Node], present: Collection[Node]) -> set[Node]:
    """The nodes that depend on one of the `absent` inputs, and on none of the `present` ones."""
    from_absent, from_present = set(absent), set(present)
    for node in graph.nodes:
        for reached in (from_absent, from_present):
            if not reached.isdisjoint(node.inputs):
                reached.add(node)
    return from_absent - from_present


def holds_gradient(node: Node) -> bool:
    return node.type is not None and (node.dtype.is_floating_point or node.dtype.is_complex)


def without_tangents(graph: Graph, tangents: Collection[int], absent: Collection[int]) -> Graph:
    """Takes None for the `absent` among its `tangents`, which are positions, and returns None where eager would."""
    inputs = graph.inputs
    skipped = reached_only_by(graph, [inputs[at] for at in absent], [inputs[at] for at in tangents if at not in absent])
    users = graph.users()

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node not in skipped:
            is_sum = node.op == Pointwise(P.add)
            terms = [new for old, new in zip(node.inputs, operands) if old not in skipped]
            return terms[0] if is_sum and len(terms) == 1 else None
        if isinstance(node.op, Input):
            builder.add(Input((), node.op.position), [], None)
        if isinstance(node.op, Compound):
            return node if _only_makes_gradients(node, users) else None  # which leaves it out of the new graph
        if node.type is None:
            return node if isinstance(node.op, Result) and _only_makes_gradients(node.inputs[0], users) else None
        return zeros_for_gradient(builder, node)

    outputs = tuple(Output(None) if isinstance(o.value, Node) and o.value in skipped else o for o in graph.outputs)
    updates = tuple(update for update in graph.updates if update.value not in skipped)
    return rewrite(replace(graph, outputs=outputs, updates=updates), rule)


def _only_makes_gradients(call: Node, users: dict[Node, list[Node]]) -> bool:
    assert isinstance(call.op, Compound)
    return not call.op.mutates and all(holds_gradient(x) or (x.type is None and not users[x]) for x in users[call])


def zeros_for_gradient(builder: Builder, node: Node) -> Node | None:
    """Zeros that can stand wherever `node` does. None if it is no gradient, or a view, whose base gets them."""
    if not holds_gradient(node) or node.is_view:
        return None
    zeros = builder.full(0, node.tensor_type)
    if not isinstance(node.op, InMemory):
        return zeros.node
    return builder.add(Store(node.op.strides, getattr(node.op, "distinct", False)), [zeros.node], node.type)

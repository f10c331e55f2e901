"""Has a whole step gather a fully sharded weight again for its backward, which is in the same graph as its forward."""

from dataclasses import replace

from meshfuse.graph.builder import Builder, rewrite
from meshfuse.graph.ir import Compound, Input, Node
from meshfuse.sharding.joint import Constraints, JointGraph, Saved, argument_behind

_MOST_CALLS_BETWEEN_USES = 8  # over which a gathered weight is kept


def gather_again(joint: JointGraph, constraints: Constraints) -> JointGraph:
    """A use that comes long after the last gets a `Saved` of the weight, which propagation gathers on its own."""
    if joint.backward or not constraints.gathered:
        return joint
    calls = 0
    latest: dict[Node, tuple[Node, int]] = {}  # by weight: what stands for it now, and when that was last used

    def is_fully_sharded(node: Node) -> bool:
        argument = argument_behind(node)
        return bool(argument and isinstance(argument.op, Input) and argument.op.position in constraints.gathered)

    def for_this_use(builder: Builder, node: Node) -> Node:
        if node.is_view:
            return builder.add(node.op, [for_this_use(builder, node.inputs[0])], node.type)
        current, used_at = latest.get(node, (node, calls))
        if calls - used_at > _MOST_CALLS_BETWEEN_USES:
            current = builder.add(Saved(), [current], node.type)
        latest[node] = current, calls
        return current

    def rebuilt(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        nonlocal calls
        calls += isinstance(node.op, Compound)
        if is_fully_sharded(node):
            return None
        is_a_use = [is_fully_sharded(x) and (x.is_view or isinstance(node.op, Compound)) for x in inputs]
        operands = [for_this_use(builder, x) if uses else x for x, uses in zip(inputs, is_a_use)]
        return builder.add(node.op, operands, node.type)

    return replace(joint, forward=rewrite(joint.forward, rebuilt))

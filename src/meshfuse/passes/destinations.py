"""Finds the values that can be made in another's memory, each of which saves an allocation and a copy."""

from collections.abc import Collection

from meshfuse.graph.ir import Graph, Node, Result, Store, Write, positions
from meshfuse.graph.layout import is_dense
from meshfuse.graph.ops.collective import collective_of
from meshfuse.graph.ops.matmul import Matmul


def find_destinations(graph: Graph, unfilled: Collection[Node], in_kernels: Collection[Node]) -> dict[Node, Node]:
    """Each such value with its destination. `unfilled` are inputs that the graph only writes: a loop's results.

    A product that is among the nodes `in_kernels` needs no destination, since its own epilogue makes the copy.
    """
    users, returned = graph.users(), set(graph.results)

    def is_sole_use(view: Node) -> bool:
        """Whether its one user is all that reads the tensor that it is a view of."""
        chain = [view]
        while chain[-1].is_view:
            chain.append(chain[-1].inputs[0])
        return all(len(users[node]) == 1 and node not in returned for node in chain)

    destinations: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Result) and (collective := collective_of(node.inputs[0])):
            # An all-reduce overwrites its operand.
            if collective.kind == "all_reduce" and collective.team.group and not collective.is_fused:
                (operand,) = node.inputs[0].inputs
                if _is_ours(operand.base) and is_all_of_its_base(operand) and is_sole_use(operand):
                    destinations[node] = operand.base
        elif isinstance(node.op, Write) and node.inputs[1].base in in_kernels:
            continue
        elif _adds_a_product_to_its_target(node) and len(users[node.inputs[0]]) == 2 and is_sole_use(node.inputs[1]):
            # A loop's sum of products grows where it is.
            target, value = node.inputs
            destinations[value] = destinations[node] = target
        elif isinstance(node.op, Write) and node.inputs[0] in unfilled and node.op.index == positions(node.shape):
            # A call's result needs no copy to become a chunk of a loop's result.
            target, value = node.inputs
            first = value.base
            while first in destinations:
                first = destinations[first]
            is_movable = isinstance(value.base.op, Result) and _is_ours(first) and is_all_of_its_base(value)
            # A matmul can also fill a chunk of columns, but other readers of its result would expect it dense.
            takes_any_strides = value is first and _is_made_by_matmul(value) and is_sole_use(value)
            if is_movable and (is_dense(target) or takes_any_strides):
                destinations[first] = destinations[node] = target
    return destinations


def is_all_of_its_base(view: Node) -> bool:
    """Whether it shows all of a dense tensor, in order."""
    return view.numel == view.base.numel and is_dense(view) and is_dense(view.base)


def _adds_a_product_to_its_target(node: Node) -> bool:
    if not isinstance(node.op, Write) or node.op.accumulation or node.op.index != positions(node.shape):
        return False
    target, value = node.inputs
    operands = value.inputs[0].inputs if _is_made_by_matmul(value) else ()
    is_addend = len(operands) == 3 and operands[0] is target and all(x.base is not target for x in operands[1:])
    return is_addend and value.type == target.type and is_dense(target)


def _is_ours(node: Node) -> bool:
    """Whether we choose its memory, and nobody else has a view of it."""
    if not isinstance(node.op, Result):
        return isinstance(node.op, Store)
    collective = collective_of(node.inputs[0])
    return not collective.is_fused if collective else _is_made_by_matmul(node)


def _is_made_by_matmul(node: Node) -> bool:
    op = node.inputs[0].op if isinstance(node.op, Result) else None
    return isinstance(op, Matmul) and len(node.shape) > 1

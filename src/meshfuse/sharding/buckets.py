"""Packs the operands of several collectives of one kind into one tensor, and takes their results out of one."""

from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Graph, Node, Store, Update
from meshfuse.graph.ops.collective import Collective, on_group
from meshfuse.graph.symbolic import Size, product

_ALIGNMENT = 16  # elements that each member starts at a multiple of, so that its vectors are aligned


def merge_buckets(graph: Graph, buckets: Sequence[Sequence[Node]]) -> Graph:
    """No member of a bucket needs another. Each bucket takes the place of its first."""
    if not buckets:
        return graph
    builder, users = Builder(), graph.users()
    bucket_of = {call: bucket for bucket in buckets for call in bucket}
    renamed: dict[Node, Node] = {}

    def rebuilt(node: Node) -> Node:
        if node not in renamed:
            inputs = [rebuilt(operand) for operand in node.inputs]
            builder.origin = node.origin
            renamed[node] = builder.add(node.op, inputs, node.type)
        return renamed[node]

    for node in graph.nodes:
        if node not in bucket_of:
            rebuilt(node)
        elif node is bucket_of[node][0]:
            calls = bucket_of[node]
            operands = [Tensor(builder, rebuilt(call.inputs[0])) for call in calls]
            builder.origin = node.origin
            assert isinstance(node.op, Collective)
            for call, part in zip(calls, _as_one(node.op, operands)):
                renamed[users[call][0]] = part.reshape(users[call][0].shape).node
    outputs = [replace(o, value=renamed[o.value]) if isinstance(o.value, Node) else o for o in graph.outputs]
    return builder.finish(outputs, [Update(renamed[each.target], renamed[each.value]) for each in graph.updates])


def _as_one(collective: Collective, operands: Sequence[Tensor]) -> list[Tensor]:
    """Each result, flattened apart from the dim that counts ranks."""
    ranks = 1 if collective.kind == "reduce_scatter" else 0
    flat = [_unstored(x).reshape((*x.shape[:ranks], product(x.shape[ranks:]))) for x in operands]
    padded = [x.padded(ranks, 0, -x.shape[-1] % _ALIGNMENT, 0) for x in flat]
    result = on_group(collective, operands[0].builder.cat(padded, ranks))
    start: Size = 0
    parts = []
    for x, with_padding in zip(flat, padded):
        parts.append(result.slice(result.rank - 1, start, x.shape[-1]))
        start += with_padding.shape[-1]
    return parts


def _unstored(x: Tensor) -> Tensor:
    """Packing copies it anyway."""
    return Tensor(x.builder, x.node.inputs[0]) if isinstance(x.node.op, Store) and x.node.inputs else x

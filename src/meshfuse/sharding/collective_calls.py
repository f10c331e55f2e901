"""Adopts the functional collectives that torch.compile leaves in a graph, so that our passes can move and fuse them."""

import math
from dataclasses import replace

from meshfuse.collectives.call import OPS
from meshfuse.collectives.channel import find_group
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import Graph, Node, Result
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.ops.call import Call
from meshfuse.graph.ops.collective import Collective, Team, communicate, on_group
from meshfuse.sharding.collective_sums import merge_all_reduces


def adopt_functional_collectives(graph: Graph) -> Graph:
    if not any(map(_functional_name, graph.nodes)):
        return graph
    users = graph.users()
    adopted: set[Node] = set()

    def adopt(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        """An adopted call is renamed to its value."""
        if isinstance(node.op, Result) and node.inputs[0] in adopted:
            value, strides = Tensor(builder, inputs[0]), node.op.strides
            return value.node if strides == dense_strides(node.shape) else value.stored(strides, distinct=True).node
        name = _functional_name(node)
        if not name or len(inputs) != 1 or not inputs[0].type:
            return None
        if name == "wait_tensor" and adopted.isdisjoint(node.inputs[0].base.inputs):
            return None
        result = _translate(node, Tensor(builder, inputs[0]), users[node][0])
        if result is None:
            return None
        adopted.add(node)
        return result.node

    return merge_all_reduces(rewrite(graph, adopt))


def _functional_name(node: Node) -> str | None:
    if isinstance(node.op, Call) and getattr(node.op.target, "namespace", None) == "_c10d_functional":
        return node.op.target.__name__.removesuffix(".default")
    return None


def _translate(call: Node, x: Tensor, result: Node) -> Tensor | None:
    """None leaves the call to PyTorch, with its wait."""
    assert isinstance(call.op, Call)
    match _functional_name(call), call.op.args[1:]:
        case "wait_tensor", ():
            return x
        case "all_reduce", (reduction, str(group)) if reduction in OPS:
            return on_group(Collective("all_reduce", _team(group), reduction), x)
        case "all_gather_into_tensor", (_, str(group)):
            return on_group(Collective("all_gather", _team(group)), x).reshape(result.shape)
        case "reduce_scatter_tensor", (reduction, size, str(group)) if reduction in OPS:
            return on_group(Collective("reduce_scatter", _team(group), reduction), x.reshape((size, *result.shape)))
        case "broadcast", (int(root), str(group)):
            team = _team(group)
            return on_group(Collective("broadcast", team, root=team.group_ranks[root]), x)
        case "all_to_all_single", (arriving, leaving, str(group)) if all(
            isinstance(size, int) for size in (*arriving, *leaving, *x.shape[1:])
        ):
            row = math.prod(x.shape[1:])
            counts = tuple(tuple(rows * row for rows in splits) for splits in (arriving, leaving))
            collective = Collective("all_to_all", _team(group), counts=counts)
            return communicate(x.builder, collective, [x], [replace(x.type, shape=result.shape)])[0]
    return None


def _team(group: str) -> Team:
    return Team.of(find_group(group))

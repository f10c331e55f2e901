"""`argmax` as two plain reductions, which collectives can finish, so picking a token gathers no logits."""

import torch

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.combiners import MAX, MIN, ArgExtreme
from meshfuse.graph.ir import Graph, Node, Reduce


def expand_arg_reductions(graph: Graph) -> Graph:
    return rewrite(graph, _expanded)


def _expanded(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
    if not isinstance(node.op, Reduce) or not isinstance(node.op.combiner, ArgExtreme):
        return None
    values, positions = (Tensor(builder, operand) for operand in inputs)
    extreme = values.reduce(MAX if node.op.combiner.largest else MIN, node.op.dims)
    if node.op.part == 0:
        return extreme.node
    is_extreme = values.equals(extreme) | values.is_nan()  # a NaN beats every number
    return positions.where(is_extreme, torch.iinfo(positions.dtype).max).reduce(MIN, node.op.dims).node

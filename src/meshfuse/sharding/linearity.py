"""Which ops can be applied to the terms of a reduction that is still to be made: f(a) + f(b) = f(a + b)."""

import math

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.combiners import MAX, MIN, SUM, Combiner, Simple
from meshfuse.graph.factors import Operation, Share, Split
from meshfuse.graph.ir import Cat, Full, Node, Pointwise, Reduce, Reshape, Store, Stream, View
from meshfuse.sharding.placement import AVERAGE


def split_on_terms(operation: Operation, combiner: Combiner) -> Split | None:
    """How each rank can run an op on its own terms, and have a term of the result."""
    operands = _operand_shares(operation, combiner)
    return None if operands is None else Split(operands, (combiner,))


def _operand_shares(operation: Operation, combiner: Combiner) -> tuple[Share, ...] | None:
    node, all_terms = operation.node, (combiner,) * len(operation.operands)
    assert isinstance(combiner, Simple)
    match operation.op:
        case _ if only_moves(node):
            return all_terms
        case _ if combiner is AVERAGE:
            return None
        case Reduce(ours) if ours is combiner:
            return all_terms
        case Pointwise(primitive) if primitive is combiner.primitive:
            return all_terms
        case _ if combiner is not SUM:
            return None
        case Pointwise(P.sub | P.neg):
            return all_terms
        case Pointwise(P.cast) if {node.dtype, node.inputs[0].dtype} == {torch.bfloat16, torch.float32}:
            return all_terms
        case Pointwise(P.mul | P.div) if node.dtype.is_floating_point and _is_a_scale(node.inputs[1]):
            return SUM, None
        case Pointwise(P.mul) if _is_a_scale(node.inputs[0]):
            return None, SUM
    return None


def only_moves(node: Node) -> bool:
    return isinstance(node.op, View | Reshape | Store | Stream | Cat) or node.op == Pointwise(P.copy)


def rounds_terms(node: Node, combiner: Combiner) -> bool:
    """Whether, on terms, it would round each one to 16 bits where eager rounds the complete value."""
    is_16_bit = any(x.dtype in HALF_DTYPES for x in (node, *node.inputs))
    return is_16_bit and combiner not in (MAX, MIN) and not only_moves(node)


def _is_a_scale(node: Node) -> bool:
    """Any other factor may be infinite, and then terms of both signs would sum to NaN."""
    return isinstance(node.op, Full) and math.isfinite(node.op.value) and node.op.value != 0

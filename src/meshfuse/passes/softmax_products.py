"""Finds attention that is written out by hand: a matmul, a softmax of what that gives, and another matmul."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import ATTEND, ATTEND_OR_ZERO, MAX, SUM, Combiner
from meshfuse.graph.ir import Full, Node, Pointwise, Reduce, Reshape, Result, Store, View, positions
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.symbolic import flatten


@dataclass(frozen=True)
class Softmax:
    """A matrix whose rows are the softmax of `scores` along its last dim."""

    scores: Node  # float32; it may have other leading dims than the matrix
    combiner: Combiner


def softmax_behind(matrix: Node, users: Mapping[Node, Sequence[Node]], kept: Collection[Node]) -> Softmax | None:
    """The softmax that `matrix` is a cast and a reshape of, if nothing else needs it."""
    node = matrix
    while _keeps_rows(node, matrix.dtype) and len(users[node]) == 1 and node not in kept:
        node = node.inputs[0]
    if len(users[node]) > 1 or node in kept or node.dtype != torch.float32:
        return None
    combiner, empty_rows = ATTEND, None
    if node.op == Pointwise(P.where) and node.inputs[1].op == Full(0.0):
        combiner, (empty_rows, _, node) = ATTEND_OR_ZERO, node.inputs
    peak = _peak_of_softmax(node)
    if peak is None or (empty_rows and not _is_minus_infinity(empty_rows.base, peak)):
        return None
    return Softmax(peak.inputs[0], combiner)


def _keeps_rows(node: Node, dtype: torch.dtype) -> bool:
    """Whether it has its operand's elements in order, at most rounded to `dtype`, in rows of the same length."""
    if not node.inputs or node.inputs[0].type is None or node.inputs[0].shape[-1:] != node.shape[-1:]:
        return False
    match node.op:
        case Store() | Reshape() | Pointwise(P.copy):
            return True
        case Pointwise(P.cast):
            return node.dtype in (dtype, torch.float32) and node.inputs[0].dtype in (dtype, torch.float32)
        case View(index):
            return flatten(index, node.inputs[0].shape) == flatten(positions(node.shape), node.shape)
    return False


def _peak_of_softmax(node: Node) -> Node | None:
    """The maximum in exp(x - max(x)) * (1 / sum(exp(x - max(x)))) along the last dim, if the node is that."""
    if node.op != Pointwise(P.mul):
        return None
    weights, inverse = node.inputs[0], _per_row(node.inputs[1])
    if weights.op not in (Pointwise(P.exp), Pointwise(P.rough_exp)) or weights.inputs[0].op != Pointwise(P.sub):
        return None
    if inverse is None or inverse.op != Pointwise(P.div) or inverse.inputs[0].op != Full(1.0):
        return None
    scores, peak = weights.inputs[0].inputs[0], _per_row(weights.inputs[0].inputs[1])
    total, last = inverse.inputs[1], (len(node.shape) - 1,)
    is_total = total.op == Reduce(SUM, last) and total.inputs == (weights,)
    return peak if is_total and peak and peak.op == Reduce(MAX, last) and peak.inputs == (scores,) else None


def _per_row(node: Node) -> Node | None:
    """What the node repeats along its last dim."""
    return node.inputs[0] if node.op == View((*positions(node.shape)[:-1], 0)) else None


def _is_minus_infinity(condition: Node, peak: Node) -> bool:
    is_comparison = condition.op == Pointwise(P.eq) and condition.inputs[0] is peak
    return is_comparison and condition.inputs[1].op == Full(-math.inf)


def product_behind(scores: Node) -> Node | None:
    """The result of the one matmul that the scores are computed from, element by element."""
    found, seen, pending = [], {scores}, [scores]
    while pending:
        node = pending.pop()
        if isinstance(node.op, Result) and isinstance(node.inputs[0].op, Matmul) and node.numel == scores.numel:
            found.append(node)
        elif node.is_view or isinstance(node.op, Pointwise | Store):
            pending += [operand for operand in node.inputs if operand not in seen]
            seen.update(node.inputs)
    return found[0] if len(found) == 1 else None

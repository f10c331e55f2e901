"""Finds the tokens that the mask in attention's scores hides."""

import functools
import math
from dataclasses import replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import DOT, MAX
from meshfuse.graph.ir import Cat, Full, Node, Pointwise, Reduce, Reshape, View, positions
from meshfuse.graph.symbolic import leaves_of

# A score whose mask puts it this far below its row's best has a weight of exactly 0. The least float16 is further.
_HIDING_GAP = 60_000.0


def with_hidden_tokens_marked(scores: Tensor) -> Tensor:
    """`where(visible, scores, -inf)`, with a condition that needs no key, so that a schedule can skip the rest."""
    mask = _MaskFinder(scores.builder).mask_in(scores.node)
    if mask is None:
        return scores
    for dim in set(range(mask.rank - 1)) - _varying_dims(mask.node):
        mask = mask.slice(dim, 0, 1)
    is_hidden = mask.equals(-math.inf)
    if not _is_zero_or_minus_infinity(mask.node):
        is_hidden |= mask < mask.reduce(MAX, [mask.rank - 1]) - _HIDING_GAP
    return scores.where(~is_hidden, -math.inf)


class _MaskFinder:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.needs_a_key = functools.cache(self._needs_a_key)

    def _needs_a_key(self, node: Node) -> bool:
        if isinstance(node.op, Reduce):
            return node.op.combiner is DOT
        return (node.is_view or isinstance(node.op, Pointwise)) and any(map(self.needs_a_key, node.inputs))

    def mask_in(self, node: Node) -> Tensor | None:
        """What has been added to the scores, or put in their place, in float32. None stands for 0."""
        if not self.needs_a_key(node):
            return Tensor(self.builder, node).to(torch.float32)
        keyed = [self.needs_a_key(operand) for operand in node.inputs]
        match node.op:
            case Pointwise(P.cast | P.copy):
                return self.mask_in(node.inputs[0])
            case View(index) if mask := self.mask_in(node.inputs[0]):
                return mask.view(node.shape, index)
            case Reshape() if mask := self.mask_in(node.inputs[0]):
                return mask.reshape(node.shape)
            case Pointwise(P.add) if not all(keyed):
                left, right = map(self.mask_in, node.inputs)
                return left + right if left and right else left or right
            case Pointwise(P.where) if not keyed[0]:
                zeros = self.builder.full(0, replace(node.tensor_type, dtype=torch.float32))
                chosen, otherwise = (self.mask_in(operand) or zeros for operand in node.inputs[1:])
                return chosen.where(Tensor(self.builder, node.inputs[0]), otherwise)
        return None


def _is_zero_or_minus_infinity(mask: Node) -> bool:
    """Whether it only chooses between those two, as a mask of bools does."""
    match mask.op:
        case Full(value):
            return value in (0, -math.inf)
        case Pointwise(P.where):
            return all(map(_is_zero_or_minus_infinity, mask.inputs[1:]))
        case Pointwise(P.cast | P.copy | P.add) | View() | Reshape() | Cat():
            return all(map(_is_zero_or_minus_infinity, mask.inputs))
    return False


def _varying_dims(node: Node) -> set[int]:
    """It is the same all along any other dim."""
    match node.op:
        case Full():
            return set()
        case Pointwise(P.cast | P.copy | P.add | P.where):
            return set().union(*map(_varying_dims, dict.fromkeys(node.inputs)))
        case View(index):
            used = {leaf for dim in _varying_dims(node.inputs[0]) for leaf in leaves_of(index[dim])}
            return {dim for dim, at in enumerate(positions(node.shape)) if at in used}
    return set(range(len(node.shape)))

"""Tells the partitioner what our own fusion costs, so that it saves the values that move the fewest bytes.

Left alone, it takes many of our ops for calls, whose operands must be in memory. It also prefers, by a tenth for each
op, a value that is nearer to the backward. So it saves a float32 intermediate where a 16-bit input would do.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import device_of, example_of, has_rule, may_alias, mutates
from meshfuse.frontend.aten.indexing import is_not_empty
from meshfuse.frontend.aten.rules import RULES, aten
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.torch_internals import OpOverload
from meshfuse.frontend.tracing.joint import add_call
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.targets import generates_for

#: Like pointwise ops, these cost next to nothing in a kernel that is bound by memory.
_ALSO_CHEAP = (aten.cat, aten.stack, aten.constant_pad_nd, aten.flip, aten.roll, aten.repeat, aten.tril, aten._softmax)
_DISTANCE_OF_AN_OP = 0.03  # so that twenty ops weigh as much as 6% more bytes


class OurOps:
    """Stands in for the partitioner's own lists of ops."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._is_generated = stock, functools.cache(_is_generated)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def is_fusible(self, node: fx.Node) -> bool:
        return self._stock.is_fusible(node) or self._is_generated(node)

    def is_recomputable(self, node: fx.Node) -> bool:
        return self._stock.is_recomputable(node) or (self._is_generated(node) and _is_cheap(node))


def shorten_distances(joint: fx.Graph) -> None:
    """The partitioner notes on each node how many ops lie between it and the backward."""
    node: Any
    for node in joint.nodes:
        if 1 < node.dist_from_bw < 100:
            node.dist_from_bw = 1 + _DISTANCE_OF_AN_OP * node.dist_from_bw


def _is_generated(node: fx.Node) -> bool:
    is_atens = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_atens and has_rule(node) and generates_for(device_of(node)) and not mutates(node)


def _is_cheap(node: fx.Node) -> bool:
    op: Any = node.target
    is_a_view = RULES[op].is_view and may_alias(node)
    return not is_random(op) and (is_a_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _ALSO_CHEAP)


def expose_statistics(joint: fx.Graph) -> None:
    """Writes a softmax or a layer norm as a map of its input and two numbers a row, which may be saved instead."""
    for node in joint.find_nodes(op="call_function", target=aten._softmax.default):
        is_wide = example_of(node).dtype == compute_dtype(example_of(node).dtype)  # a narrow one has a cheaper `exp`
        if is_wide and _can_rewrite(node, node):
            with joint.inserting_before(node):
                node.replace_all_uses_with(_softmax(node))
    for norm in joint.find_nodes(op="call_function", target=aten.native_layer_norm.default):
        result = next((user for user in norm.users if user.args[1] == 0), None)
        has_wide_statistics = example_of(norm)[1].dtype == compute_dtype(example_of(norm)[0].dtype)
        if result and has_wide_statistics and _can_rewrite(norm, result) and any(map(_computes, result.users)):
            with joint.inserting_before(result):
                result.replace_all_uses_with(_normalized(norm))


def _can_rewrite(call: fx.Node, result: fx.Node) -> bool:
    x = example_of(call.args[0])
    return is_not_empty(x) and _is_generated(call) and str(x.stride()) == str(example_of(result).stride())


def _computes(node: fx.Node) -> bool:
    return _is_generated(node) and not may_alias(node)


def _as(like: fx.Node, x: Any, dtype: torch.dtype) -> Any:
    return x if example_of(x).dtype == dtype else add_call(like, aten._to_copy.default, x, dtype=dtype)


def _softmax(node: fx.Node) -> fx.Node:
    call = functools.partial(add_call, node)
    x, dims = _as(node, node.args[0], example_of(node).dtype), [node.args[1]]
    weights = call(aten.exp.default, call(aten.sub.Tensor, x, call(aten.amax.default, x, dims, True)))
    return call(
        aten.mul.Tensor, weights, call(aten.reciprocal.default, call(aten.sum.dim_IntList, weights, dims, True))
    )


def _normalized(norm: fx.Node) -> fx.Node:
    call, (result, statistic, _) = functools.partial(add_call, norm), example_of(norm)
    mean, rstd = (call(operator.getitem, norm, place) for place in (1, 2))
    x, weight, bias = (each and _as(norm, each, statistic.dtype) for each in (norm.args[0], *norm.args[2:4]))
    wide = call(aten.mul.Tensor, call(aten.sub.Tensor, x, mean), rstd)
    if weight and bias:
        wide = call(aten.addcmul.default, bias, wide, weight)
    elif weight or bias:
        wide = call(aten.mul.Tensor if weight else aten.add.Tensor, wide, weight or bias)
    return _as(norm, wide, result.dtype)

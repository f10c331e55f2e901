"""Gives attention each head of keys and values once, where the program repeats it for a group of query heads.

Hugging Face's models do that whenever they pass a mask. The copies would be written, and then saved for backward.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import example_of
from meshfuse.frontend.aten.compounds import ATTENTION_OPS
from meshfuse.frontend.aten.rules import aten, known_equal
from meshfuse.frontend.tracing.joint import add_call

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_NEED_ALL_HEADS = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)
_COPIES = 2  # the dim that numbers them, in (batch, heads, copies, tokens, features)


def share_repeated_heads(joint: fx.Graph) -> None:
    calls: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)  # a forward with its backward
    for call in joint.nodes:
        if call.target in ATTENTION_OPS:
            calls[call.args[_place_of_keys(call) :][:2]].append(call)
    for operands, together in calls.items():
        key, value = map(_before_repeating, operands)
        if not key or not value or not known_equal(example_of(key).shape[:-1], example_of(value).shape[:-1]):
            continue
        if all(_can_take(call, example_of(key).shape[1]) for call in together):
            with joint.inserting_before(together[0]):
                shared = [_dense(add_call(x, aten.squeeze.dim, x, _COPIES)) for x in (key, value)]
            for call in together:
                _give(call, shared)
    joint.eliminate_dead_code()


def _place_of_keys(call: fx.Node) -> int:
    return 2 if ATTENTION_OPS[call.target] else 1


def _before_repeating(operand: Any) -> fx.Node | None:
    """What it holds copies of, as (batch, heads, 1, tokens, features)."""
    source = operand
    for targets in (_RESHAPES, [aten.clone.default], [aten.expand.default]):
        if source.target not in targets:
            return None
        source = source.args[0]
    before, expanded, after = (example_of(x).shape for x in (source, operand.args[0], operand))
    if len(before) != 5 or len(expanded) != 5 or len(after) != 4:
        return None
    return source if known_equal(before, (after[0], expanded[1], 1, *after[2:])) else None


def _gradients_of_heads(call: fx.Node) -> list[fx.Node]:
    """Of a backward's keys and values."""
    results = (user for user in call.users if user.target is operator.getitem and user.args[1] in (1, 2))
    return list(results) if ATTENTION_OPS[call.target] else []


def _sum_of_copies(gradient: fx.Node, heads: Any) -> fx.Node | None:
    """The sum over each head's copies, if the gradient has no other use."""
    total = gradient
    while len(total.users) == 1 and total.target in (operator.getitem, aten.clone.default, *_RESHAPES):
        total = next(iter(total.users))
    if total.target is not aten.sum.dim_IntList or total.args[1:] != ([_COPIES], True) or total.kwargs:
        return None
    batch, _, tokens, features = example_of(gradient).shape
    return total if known_equal(example_of(total).shape, (batch, heads, 1, tokens, features)) else None


def _can_take(call: fx.Node, heads: Any) -> bool:
    sums = [_sum_of_copies(gradient, heads) for gradient in _gradients_of_heads(call)]
    return call.target not in _NEED_ALL_HEADS and all(sums)


def _dense(node: fx.Node) -> fx.Node:
    return add_call(node, aten.clone.default, node, memory_format=torch.contiguous_format)


def _give(call: fx.Node, shared: list[fx.Node]) -> None:
    sums = {each: _sum_of_copies(each, example_of(shared[0]).shape[1]) for each in _gradients_of_heads(call)}
    for place, operand in enumerate(shared, _place_of_keys(call)):
        call.update_arg(place, operand)
    if not sums:
        return
    with example_of(shared[0]).fake_mode:
        call.meta["val"] = call.target(*example_of(call.args), **example_of(call.kwargs))  # type: ignore[operator]
    for gradient, total in sums.items():
        assert total
        gradient.meta["val"] = call.meta["val"][gradient.args[1]]
        with call.graph.inserting_before(total):
            total.replace_all_uses_with(_dense(add_call(total, aten.unsqueeze.default, gradient, _COPIES)))

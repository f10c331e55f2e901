"""Gives attention `is_causal=True`, or no mask at all, in place of a constant mask that says the same.

Many models build a causal mask from `arange` or `tril`, and Hugging Face's do whenever they are compiled. Given a
mask, PyTorch's kernels read it and compute every score. Told that attention is causal, they skip half of them.
"""

import functools
from collections import Counter
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import tensors_in
from meshfuse.frontend.aten.compounds import ATTENTION_OPS
from meshfuse.frontend.aten.rules import aten
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.torch_internals import OpOverload, outside_tracing
from meshfuse.frontend.tracing.joint import reached

_MOST_BYTES = 256 << 20  # of any tensor on the way to a mask, since they are computed while compiling
_HIDDEN_FOR_CUDNN = -65504.0  # what PyTorch makes of a False, where other kernels get -inf
_NAMES_OF_THE_MASK = ("attn_mask", "attn_bias")
_LIKE_ANOTHER = (aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)  # in dtype and device alone


class _Hidden(Enum):
    NOTHING = auto()
    THE_FUTURE = auto()


def drop_constant_masks(module: fx.GraphModule) -> None:
    """A backward call has its forward's mask, so the two change together."""
    hidden_by = functools.cache(_hidden_by)
    changed = False
    for call in (node for node in module.graph.nodes if node.target in ATTENTION_OPS):
        schema: Any = call.target._schema
        given = dict(zip((argument.name for argument in schema.arguments), call.args)) | dict(call.kwargs)
        name = next((name for name in _NAMES_OF_THE_MASK if given.get(name) is not None), None)
        if name is None or given.get("is_causal"):
            continue
        queries, tokens = (given[each].meta["val"].shape[-2] for each in ("query", "key"))
        is_fixed = isinstance(queries, int) and isinstance(tokens, int)
        if is_fixed and queries == tokens and (hidden := hidden_by(given[name], tokens)):
            given |= {name: None, "is_causal": hidden is _Hidden.THE_FUTURE}
            arguments = [(argument, given.get(argument.name, argument.default_value)) for argument in schema.arguments]
            call.args = tuple(value for argument, value in arguments if not argument.kwarg_only)
            call.kwargs = {argument.name: value for argument, value in arguments if argument.kwarg_only}
            changed = True
    if changed:
        module.graph.eliminate_dead_code()
        module.recompile()


def _hidden_by(mask: fx.Node, tokens: int) -> _Hidden | None:
    steps = reached([mask], _read_by)
    if not all(map(_is_fixed, steps)):
        return None
    with outside_tracing(), torch.no_grad(), torch.autocast(mask.meta["val"].device.type, enabled=False):
        added = _value_of(mask, steps)
        added = added[tuple(slice(None if stride else 1) for stride in added.stride())]  # once, if it is broadcast
        if not added.any():
            return _Hidden.NOTHING
        is_future = torch.ones(tokens, tokens, dtype=torch.bool, device=added.device).triu(1)
        is_hidden = (added <= torch.finfo(added.dtype).min) | (added == added.new_tensor(_HIDDEN_FOR_CUDNN))
        return _Hidden.THE_FUTURE if torch.where(is_future, is_hidden, added == 0).all() else None


def _read_by(node: fx.Node) -> list[fx.Node]:
    return [
        operand for operand in node.all_input_nodes if node.target not in _LIKE_ANOTHER or operand is not node.args[0]
    ]


def _is_fixed(node: fx.Node) -> bool:
    """Whether it gives the same small tensors in every call, if its operands do."""
    op, tensors = node.target, list(tensors_in(node.meta.get("val")))
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims") or not tensors:
        return False
    if is_random(op) or op._schema.is_mutable or "empty" in op.name():
        return False
    sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
    return all(isinstance(size, int) and size <= _MOST_BYTES for size in sizes)


def _value_of(result: fx.Node, steps: set[fx.Node]) -> torch.Tensor:
    values: dict[fx.Node, Any] = {}
    unread = Counter(operand for node in steps for operand in _read_by(node))

    def value(node: fx.Node) -> Any:
        example = node.meta["val"]
        return values[node] if node in values else torch.empty(0, dtype=example.dtype, device=example.device)

    for node in filter(steps.__contains__, result.graph.nodes):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
        values[node] = node.target(*args, **kwargs)
        for operand in _read_by(node):
            unread[operand] -= 1
            if not unread[operand]:
                del values[operand]
    return values[result]

"""Keeping the strides of a tensor that is updated in place.

AOTAutograd traces `x.op_()` as `x = x.op()`, and some ops return a contiguous result whatever they are given. Later
ops would then see other strides than eager's, and if `x` is a view, writing it back to its base may fail to trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshfuse.frontend.torch_internals import OpOverload

aten = torch.ops.aten

_LOSE_STRIDES = {
    *(aten.addmm_, aten.addbmm_, aten.baddbmm_),
    *(aten.copysign_, aten.div_, aten.floor_divide_, aten.xlogy_),
    *(aten.cumsum_, aten.cumprod_, aten.mvlgamma_, aten.renorm_, aten.tril_, aten.triu_),
    *(aten.index_add_, aten.index_copy_, aten.index_fill_, aten.index_reduce_),
    *(aten.masked_fill_, aten.masked_scatter_),
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
}


def trace(functionalize: Callable[..., Any], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket not in _LOSE_STRIDES or args[0].is_contiguous():
        return functionalize(op, args, kwargs)
    target, *operands = args
    updated = functionalize(aten.clone.default, (target,), {})
    functionalize(op, (updated, *operands), kwargs)
    return functionalize(aten.copy_.default, (target, updated), {})

"""`batch_norm`, which the older `nvfuser` module had, written in terms of other ops."""

import functools
from typing import Any

from meshfuse.nvfuser.dtypes import widened
from meshfuse.nvfuser.enums import DATA_TYPES
from meshfuse.nvfuser.fusion import current
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.registry import OPS, op
from meshfuse.nvfuser.values import TensorView


@op("batch_norm")
def batch_norm(
    arg: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    momentum: Any,
    eps: Any,
    training: bool,
    channels_last: bool = False,
) -> tuple[TensorView, TensorView, TensorView]:
    """The result, the mean and the inverse standard deviation. Training updates the running statistics in place."""
    x = operands.tensor("batch_norm", arg)
    if x.ndim < 2:
        raise RuntimeError(f"batch_norm() needs a batch axis and a channel axis, but {x.name} has rank {x.ndim}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise RuntimeError(f"batch_norm() of {x.name} needs both running statistics, or in training neither")
    channel = x.ndim - 1 if channels_last else 1
    others = [dim for dim in range(x.ndim) if dim != channel]
    spread = functools.partial(OPS["broadcast"], is_broadcast_dim=[dim != channel for dim in range(x.ndim)])

    wide = OPS["cast"](x, DATA_TYPES[widened(x.torch_dtype)])
    variance, mean = OPS["var_mean"](wide, others, correction=0) if training else (running_var, running_mean)
    if training and running_mean is not None:
        count: Any = functools.reduce(OPS["mul"], [x.size(dim) for dim in others])
        unbiased = variance * count / (count - 1)
        for running, latest in ((running_mean, mean), (running_var, unbiased)):
            current().add_output(OPS["lerp"](running, latest, momentum), alias_input=running)

    inverse_deviation = OPS["rsqrt"](variance + eps)
    result = (wide - spread(mean)) * spread(inverse_deviation)
    result = result if weight is None else result * spread(weight)
    result = result if bias is None else result + spread(bias)
    return result, mean, inverse_deviation

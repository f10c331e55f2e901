"""Random tensors. They follow `torch.manual_seed`, or replay the draw that a seed and an offset name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser.axes import sized
from meshfuse.nvfuser.dtypes import torch_dtype, widened
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.ops import operands, philox
from meshfuse.nvfuser.ops.factories import new_shape
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.values import Step, TensorView

# From two parameters, a shape, a key, and a dtype.
Distribution = Callable[[Tensor, Tensor, Sequence[int], Tensor, torch.dtype], Tensor]


def _uniform(low: Tensor, high: Tensor, shape: Sequence[int], key: Tensor, dtype: torch.dtype) -> Tensor:
    drawn = (philox.uniform(key, shape, low.dtype) * (high - low) + low).to(dtype)
    return torch.where(drawn == high.to(dtype), low.to(dtype), drawn)  # rounding may have reached the open end


def _normal(mean: Tensor, std: Tensor, shape: Sequence[int], key: Tensor, dtype: torch.dtype) -> Tensor:
    return (philox.normal(key, shape, mean.dtype) * std + mean).to(dtype)


def _draw(
    name: str, distribution: Distribution, parameters: list[Any], shape: Any, seed: Any, offset: Any, dtype: DataType
) -> TensorView:
    extents, result = new_shape(name, shape), torch_dtype(dtype)
    if not result.is_floating_point:
        raise RuntimeError(f"Random distributions only create floating point types, but {name}() was given {dtype}")
    if (seed is None) != (offset is None):
        raise RuntimeError(f"rng_seed and rng_offset must be provided together, but {name}() was given only one")

    def compute(a: Operand, b: Operand, shape: Sequence[int], seed: Any, offset: Any, dtype: torch.dtype) -> Tensor:
        if seed is None:
            key = philox.next_key()
        else:
            key = philox.replayed_key(as_tensor(seed, torch.int64), as_tensor(offset, torch.int64))
        return distribution(as_tensor(a, widened(dtype)), as_tensor(b, widened(dtype)), shape, key, dtype)

    keywords = {
        "shape": extents,
        "rng_seed": operands.optional_scalar(name, seed),
        "rng_offset": operands.optional_scalar(name, offset),
        "dtype": result,
    }
    step = Step(name, [operands.scalar(name, x) for x in parameters], keywords, compute, numbers=extents)
    return operands.record(step, result, [sized(operands.known(extent)) for extent in extents])


@op("uniform")
def uniform(
    minval: Any,
    maxval: Any,
    shape: Any,
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
) -> TensorView:
    return _draw("uniform", _uniform, [minval, maxval], shape, rng_seed, rng_offset, dtype)


@op("normal")
def normal(
    mean: Any, std: Any, shape: Any, dtype: DataType = DataType.Float, *, rng_seed: Any = None, rng_offset: Any = None
) -> TensorView:
    return _draw("normal", _normal, [mean, std], shape, rng_seed, rng_offset, dtype)


@op("rand_like")
def rand_like(arg: Any, rng_seed: Any = None, rng_offset: Any = None) -> TensorView:
    x = operands.tensor("rand_like", arg)
    return uniform(0.0, 1.0, x.shape(), x.dtype(), rng_seed=rng_seed, rng_offset=rng_offset)


@op("randn_like")
def randn_like(arg: Any, rng_seed: Any = None, rng_offset: Any = None) -> TensorView:
    x = operands.tensor("randn_like", arg)
    return normal(0.0, 1.0, x.shape(), x.dtype(), rng_seed=rng_seed, rng_offset=rng_offset)

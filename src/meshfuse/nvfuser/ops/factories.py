"""Tensors made from scalars."""

import cmath
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import sized
from meshfuse.nvfuser.dtypes import Category, category, torch_dtype, widened
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import known, record
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.values import Scalar, Step, TensorView


def new_shape(name: str, shape: Any) -> list[Scalar]:
    extents = operands.sizes(name, shape)
    arguments.require_extents(name, map(known, extents))
    if -1 in map(known, extents):
        raise RuntimeError(f"{name}() has no operand from which to take the extent -1 in {extents}")
    return extents


@op("full", size="shape", arg="fill_value")
def full(shape: Any, fill_value: Any, dtype: DataType) -> TensorView:
    extents, fill = new_shape("full", shape), operands.scalar("full", fill_value)

    def compute(shape: Sequence[int], fill: Operand, dtype: torch.dtype) -> Tensor:
        return as_tensor(fill, dtype).expand(shape).clone(memory_format=torch.contiguous_format)

    keywords = {"shape": extents, "fill_value": fill, "dtype": torch_dtype(dtype)}
    step = Step("full", [], keywords, compute, numbers=extents)
    return record(step, torch_dtype(dtype), [sized(known(extent)) for extent in extents])


@op("iota")
def iota(length: Any, start: Any = None, step: Any = None, dtype: DataType = DataType.Int) -> TensorView:
    count, result = operands.scalar("iota", length), torch_dtype(dtype)
    if category(count.torch_dtype) is not Category.INTEGER:
        raise RuntimeError(f"iota: length must be integer, but {count} is {count.dtype()}")
    if category(result) not in (Category.INTEGER, Category.FLOAT):
        raise RuntimeError(f"iota: dtype must be an integer or a floating point type, not {dtype}")
    first = operands.scalar("iota", 0 if start is None else start)
    stride = operands.scalar("iota", 1 if step is None else step)
    for parameter, scalar in (("start", first), ("step", stride)):
        if category(scalar.torch_dtype) > category(result):
            raise RuntimeError(f"iota: {parameter} dtype does not match specified dtype argument: {scalar} for {dtype}")
        if scalar.known is not None and not cmath.isfinite(scalar.known):
            raise RuntimeError(f"iota: length, start, step must be finite numbers. {parameter} is {scalar}.")
    if stride.known == 0:
        raise RuntimeError("iota: step value must not equal zero.")

    def compute(length: int, start: Operand, step: Operand, dtype: torch.dtype) -> Tensor:
        wide = widened(dtype)
        return (torch.arange(length).to(wide) * as_tensor(step, wide) + as_tensor(start, wide)).to(dtype)

    keywords = {"start": first, "step": stride, "dtype": result}
    return record(Step("iota", [count], keywords, compute, numbers=[count]), result, [sized(known(count))])

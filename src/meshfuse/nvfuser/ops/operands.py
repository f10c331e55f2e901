"""Checks of the operands of ops, which also turn Python numbers into constants."""

from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.dtypes import Category, category, promoted
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.fusion import as_number, current
from meshfuse.nvfuser.registry import OPS
from meshfuse.nvfuser.values import Scalar, Step, TensorView, Val


def value(op: str, operand: Any) -> Val:
    if isinstance(operand, Val):
        return operand
    if (number := as_number(operand)) is None:
        raise arguments.incompatible(op, f"An operand is a value of the definition or a number, not a {_kind(operand)}")
    return current().constant(number)


def tensor(op: str, operand: Any) -> TensorView:
    if not isinstance(operand, TensorView):
        raise arguments.incompatible(op, f"It takes a tensor of the definition where it was given a {_kind(operand)}")
    return operand


def scalar(op: str, operand: Any) -> Scalar:
    if not isinstance(result := value(op, operand), Scalar):
        raise arguments.incompatible(op, f"It takes a scalar where it was given the tensor {result.name}")
    return result


def optional_scalar(op: str, operand: Any) -> Scalar | None:
    return None if operand is None else scalar(op, operand)


def size(op: str, operand: Any) -> Scalar:
    """Sizes that were computed in floating point are truncated."""
    result = scalar(op, operand if isinstance(operand, Val) else arguments.integer(op, "a size", operand))
    return result if category(result.torch_dtype) is Category.INTEGER else OPS["cast"](result, DataType.Int)


def sizes(op: str, operands: Any) -> list[Scalar]:
    return [size(op, operand) for operand in arguments.listed(op, "a shape", operands)]


def known(size: Scalar) -> int | None:
    return size.known if isinstance(size.known, int) else None


def indices(op: str, operand: Any) -> TensorView:
    index = tensor(op, operand)
    if category(index.torch_dtype) is not Category.INTEGER:
        raise RuntimeError(f"{op}(): index tensor can only be int or long dtype, but {index.name} is {index.dtype()}")
    return index


def common_dtype(operands: Sequence[Val]) -> torch.dtype:
    tensors = [operand for operand in operands if isinstance(operand, TensorView)]
    with_axes = [x.torch_dtype for x in tensors if x.ndim]
    without_axes = [x.torch_dtype for x in tensors if not x.ndim]
    return promoted([with_axes, without_axes, [x.torch_dtype for x in operands if x.is_scalar()]])


def require_one_dtype(op: str, *operands: TensorView | None) -> None:
    given = [operand for operand in operands if operand is not None]
    if len({operand.torch_dtype for operand in given}) > 1:
        dtypes = ", ".join(f"{operand.name} is {operand.dtype()}" for operand in given)
        raise RuntimeError(f"{op}(): expected the operands to have the same dtype, but {dtypes}")


def record(step: Step, dtype: torch.dtype, domain: Sequence[IterDomain]) -> TensorView:
    return current().record(step, new_tensor(dtype, domain))


def new_tensor(dtype: torch.dtype, domain: Sequence[IterDomain]) -> TensorView:
    return TensorView(current(), dtype, domain)


def _kind(operand: Any) -> str:
    return f"scalar, {operand.name}" if isinstance(operand, Scalar) else type(operand).__name__

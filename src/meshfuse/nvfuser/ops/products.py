"""Matrix products, which stay calls into PyTorch's libraries."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.nvfuser.axes import IterDomain, broadcast_together, reduced, sized
from meshfuse.nvfuser.dtypes import torch_dtype
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.left_out import needs_blackwell
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import record
from meshfuse.nvfuser.registry import OPS, op
from meshfuse.nvfuser.values import Step, TensorView

aten = torch.ops.aten


def _contracted(name: str, a: IterDomain, b: IterDomain) -> IterDomain:
    if None not in (a.size, b.size) and a.size != b.size:
        raise RuntimeError(
            f"{name}() sums over an axis of extent {a.size} in {a.owner.name}, but {b.size} in {b.owner.name}"
        )
    return reduced(a)


@op("matmul")
def matmul(arg1: Any, arg2: Any) -> TensorView:
    a, b = operands.tensor("matmul", arg1), operands.tensor("matmul", arg2)
    operands.require_one_dtype("matmul", a, b)
    if not (a.ndim and b.ndim):
        raise RuntimeError(f"Expected inputs to be at least 1D, but {a.name} has rank {a.ndim}, {b.name} {b.ndim}")
    batch, rows = broadcast_together([a.axes[:-2], b.axes[:-2]]), a.axes[-2:-1]
    inner, *columns = b.axes[-2:]
    domain = [*batch, *rows, *columns, _contracted("matmul", a.axes[-1], inner)]
    return record(Step("matmul", [a, b], {}, torch.matmul, summed=[-1]), a.torch_dtype, domain)


@op("linear")
def linear(arg1: Any, arg2: Any, bias: Any = None) -> TensorView:
    """A weight may have one more axis in front, for the devices, and then the bias and the result have it too."""
    x, weight = operands.tensor("linear", arg1), operands.tensor("linear", arg2)
    shift = None if bias is None else operands.tensor("linear", bias)
    operands.require_one_dtype("linear", x, weight, shift)
    if x.ndim < 1 or weight.ndim not in (1, 2, 3):
        raise RuntimeError(f"linear() cannot take {x.name} of rank {x.ndim} with {weight.name} of rank {weight.ndim}")
    if shift is not None and shift.ndim != weight.ndim - 1:
        raise RuntimeError(f"linear() needs a bias of rank {weight.ndim - 1}, but {shift.name} has rank {shift.ndim}")
    domain = [*weight.axes[:-2], *x.axes[:-1], *weight.axes[-2:-1], _contracted("linear", x.axes[-1], weight.axes[-1])]
    return record(Step("linear", [x, weight], {"bias": shift}, _linear, summed=[-1]), x.torch_dtype, domain)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and any(ours not in (1, theirs) for ours, theirs in zip(bias.shape, weight.shape)):
        raise RuntimeError(f"a bias of shape {list(bias.shape)} does not fit a weight of shape {list(weight.shape)}")
    if weight.dim() < 3:
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.size(-1)).expand(weight.size(0), -1, -1)
    product = torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)
    return product.unflatten(1, x.shape[:-1]) if x.dim() > 1 else product.squeeze(1)


def _column_major(x: Tensor) -> Tensor:
    """As the kernels for 8-bit floats need their second operand."""
    return x.mT.contiguous().mT


@op("grouped_mm")
def grouped_mm(
    mat1: Any, mat2: Any, offsets: Any, scale1: Any = None, scale2: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`offsets` holds where each group ends, along the one axis that is ragged."""
    a, b = operands.tensor("grouped_mm", mat1), operands.tensor("grouped_mm", mat2)
    ends = operands.indices("grouped_mm", offsets)
    operands.require_one_dtype("grouped_mm", a, b)
    if (a.ndim, b.ndim) not in ((2, 2), (2, 3), (3, 2)) or ends.ndim != 1:
        ranks = f"{a.name}, {b.name} and {ends.name} have ranks {a.ndim}, {b.ndim} and {ends.ndim}"
        raise RuntimeError(f"grouped_mm() takes ranks 2 and 2, 2 and 3, or 3 and 2, and offsets of rank 1: {ranks}")
    groups = [sized(ends.axes[0].size)] if a.ndim == b.ndim else []
    domain = [*groups, a.axes[-2], b.axes[-1], _contracted("grouped_mm", a.axes[-1], b.axes[-2])]
    if scale1 is None and scale2 is None and not args and not kwargs:
        step = Step("grouped_mm", [a, b, ends], {}, lambda a, b, ends: aten._grouped_mm(a, b, ends.int()), summed=[-1])
        return record(step, a.torch_dtype, domain)

    def multiply(a: Tensor, b: Tensor, ends: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        # torch takes scales without the summed axis, and those of two matrices as one run of all the groups.
        rows, columns = (rows.flatten(), columns.flatten()) if groups else (rows.squeeze(-1), columns.squeeze(-2))
        return aten._scaled_grouped_mm(a.contiguous(), _column_major(b), rows, columns, ends.int(), out_dtype=dtype)

    return _scaled("grouped_mm", [a, b, ends, scale1, scale2], multiply, domain, *args, **kwargs)


@op("scaled_mm")
def scaled_mm(mat1: Any, mat2: Any, scale1: Any, scale2: Any, *args: Any, **kwargs: Any) -> Any:
    """With one scale for each matrix, or for each row of the first and column of the second."""
    a, b = operands.tensor("scaled_mm", mat1), operands.tensor("scaled_mm", mat2)
    if (a.ndim, b.ndim) != (2, 2):
        raise RuntimeError(f"scaled_mm() takes matrices, but {a.name} has rank {a.ndim} and {b.name} {b.ndim}")

    def multiply(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        return aten._scaled_mm(a.contiguous(), _column_major(b), rows, columns, out_dtype=dtype)

    domain = [a.axes[0], b.axes[1], _contracted("scaled_mm", a.axes[1], b.axes[0])]
    return _scaled("scaled_mm", [a, b, scale1, scale2], multiply, domain, *args, **kwargs)


def _scaled(
    name: str,
    given: list[Any],
    multiply: Callable[..., Tensor],
    domain: list[IterDomain],
    alpha: Any = None,
    bias: Any = None,
    beta: Any = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> tuple[TensorView, None, None]:
    """`alpha * product + beta * bias`. The other two results are the block scales of an output that has none."""
    tensors = [operands.tensor(name, x) for x in given]
    if output_block_scale_size or output_gamma or any(x.torch_dtype != torch.float32 for x in tensors[-2:]):
        raise needs_blackwell(f"{name}() of {tensors[0].name} with block scales")
    step = Step(name, tensors, {"dtype": torch_dtype(dtype)}, multiply, summed=[-1], absent_results=2)
    result = product = record(step, torch_dtype(dtype), domain)
    if alpha is not None:
        result = OPS["mul"](result, alpha)
    if bias is not None:
        result = OPS["add"](result, bias if beta is None else OPS["mul"](bias, beta))
    return result if result is product else OPS["cast"](result, dtype), None, None


def _define_left_out(name: str) -> None:
    @op(name)
    def left_out(*args: Any, **kwargs: Any) -> NoReturn:
        raise needs_blackwell(f"{name}()")


for _name in (
    "cutlass_nvfp4_grouped_mm",
    "nv_block_quantize",
    "nv_grouped_block_quantize",
    "preprocess_grouped_matmul_input_sf",
):
    _define_left_out(_name)

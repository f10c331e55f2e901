"""Reductions, scans and sorts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, reduced, sized
from meshfuse.nvfuser.dtypes import accumulated, torch_dtype, widened
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.fusion import current
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import known, new_tensor, record
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.scheduling import stages
from meshfuse.nvfuser.values import Step, TensorView

_OLD_KEYWORDS = {"axes": "dims", "axis": "dims", "dim": "dims", "keep_dim": "keepdim"}


def _reduced_dims(name: str, x: TensorView, dims: Any) -> list[int]:
    """None, or none, means all. A tensor of rank 0 has nothing to reduce."""
    listed = [] if dims is None else arguments.integers(name, "dims", [dims] if isinstance(dims, int) else dims)
    if x.ndim == 0 and listed in ([0], [-1]):
        return []
    if not all(-x.ndim <= dim < x.ndim for dim in listed):
        raise RuntimeError(f"Reduction on invalid axis: {name}() of {x.name}, which has {x.ndim}, was given {listed}")
    if len({dim % x.ndim for dim in listed}) < len(listed):
        raise RuntimeError(f"Reduction axes are not unique: {name}() of {x.name} was given {listed}")
    return sorted(dim % x.ndim for dim in listed or range(x.ndim))


def _reduced_domain(x: TensorView, dims: Sequence[int], keepdim: bool) -> list[IterDomain]:
    return [axis if dim not in dims else sized(1) if keepdim else reduced(axis) for dim, axis in enumerate(x.axes)]


def _record_reduction(
    step: Step, dtypes: Sequence[torch.dtype], dims: Sequence[int], keepdim: bool
) -> tuple[TensorView, ...]:
    x = step.operands[0]
    results = current().record(step, tuple(new_tensor(dtype, _reduced_domain(x, dims, keepdim)) for dtype in dtypes))
    for result in results if keepdim else ():
        stages.reduce_then_broadcast(result, _reduced_domain(x, dims, keepdim=False))
    return results


def _product(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    wide = x.to(widened(x.dtype))
    for dim in reversed(dims):  # torch takes one axis at a time
        wide = wide.prod(dim, keepdim)
    return wide


def _define_reduction(name: str, reduce: Callable[..., Tensor], accumulates: bool) -> None:
    @op(name, **_OLD_KEYWORDS)
    def reduction(arg: Any, dims: Any = None, keepdim: bool = False, dtype: DataType = DataType.Null) -> TensorView:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        x = operands.tensor(name, arg)
        chosen = _reduced_dims(name, x, dims)
        if dtype is not DataType.Null:
            result = torch_dtype(dtype)
        else:
            result = accumulated(x.torch_dtype) if accumulates else x.torch_dtype
        if result.is_complex and not accumulates:
            raise RuntimeError(f"{name}() is not defined for complex numbers, which {x.name} holds")

        def compute(x: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
            return reduce(x.to(dtype), dims, keepdim).to(dtype)

        keywords = {"dims": chosen, "keepdim": bool(keepdim), "dtype": result}
        step = Step(name, [x], keywords, compute, summed=chosen if accumulates else ())
        return _record_reduction(step, [result], chosen, keepdim)[0]


_define_reduction("sum", torch.sum, accumulates=True)
_define_reduction("prod", _product, accumulates=True)
_define_reduction("max", torch.amax, accumulates=False)
_define_reduction("min", torch.amin, accumulates=False)


def _statistics_step(name: str, arg: Any, dims: Any, correction: int, keepdim: bool) -> tuple[Step, TensorView]:
    x = operands.tensor(name, arg)
    chosen = _reduced_dims(name, x, dims)
    if x.torch_dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise RuntimeError(f"{name}() is not supported for {x.dtype()}, the dtype of {x.name}; cast it to Float")
    if arguments.integer(name, "correction", correction) < 0:
        raise RuntimeError(f"correction must be non-negative, but {name}() of {x.name} was given {correction}")

    def compute(x: Tensor, dims: Sequence[int], correction: int, keepdim: bool) -> Any:
        return getattr(torch, name)(x, dims, correction=correction, keepdim=keepdim)

    keywords = {"dims": chosen, "correction": correction, "keepdim": bool(keepdim)}
    return Step(name, [x], keywords, compute, summed=chosen), x


@op("var", **_OLD_KEYWORDS)
def var(arg: Any, dims: Any, correction: int = 1, keepdim: bool = False) -> TensorView:
    step, x = _statistics_step("var", arg, dims, correction, keepdim)
    return _record_reduction(step, [x.torch_dtype.to_real()], step.summed, keepdim)[0]


@op("var_mean", **_OLD_KEYWORDS)
def var_mean(arg: Any, dims: Any, correction: int = 1, keepdim: bool = False) -> tuple[TensorView, ...]:
    step, x = _statistics_step("var_mean", arg, dims, correction, keepdim)
    return _record_reduction(step, [x.torch_dtype.to_real(), x.torch_dtype], step.summed, keepdim)


@op("welford", **_OLD_KEYWORDS)
def welford(arg: Any, dims: Any) -> tuple[TensorView, ...]:
    """The mean, the sum of squared distances from it, and the count."""
    x = operands.tensor("welford", arg)
    chosen = _reduced_dims("welford", x, dims)
    if not x.torch_dtype.is_floating_point:
        raise RuntimeError(f"welford() is not supported for {x.dtype()}, the dtype of {x.name}; cast it to Float")

    def compute(x: Tensor, dims: list[int]) -> tuple[Tensor, ...]:
        variance, mean = torch.var_mean(x.to(widened(x.dtype)), dims, correction=0)
        count = math.prod(x.size(dim) for dim in dims)
        return mean.to(x.dtype), (variance * count).to(x.dtype), torch.full_like(mean, count, dtype=torch.int64)

    step = Step("welford", [x], {"dims": chosen}, compute, summed=chosen)
    return _record_reduction(step, [x.torch_dtype, x.torch_dtype, torch.int64], chosen, keepdim=False)


@torch.library.custom_op("meshfuse::scan_in_pytorch", mutates_args=())
def _scan_in_pytorch(x: Tensor, name: str, dim: int) -> Tensor:
    """Hides a scan from the compiler, which would keep its running value in float32."""
    return getattr(torch, name)(x, dim).contiguous()


_scan_in_pytorch.register_fake(lambda x, name, dim: x.new_empty(x.shape))


def _define_scan(name: str, combine: Callable[[Tensor, Tensor], Tensor], accumulates: bool) -> None:
    @op(name)
    def scan(arg: Any, dim: int, init: Any = None) -> TensorView:
        x = operands.tensor(name, arg)
        dim = arguments.axis(name, x.name, dim, x.ndim)
        dtype = accumulated(x.torch_dtype) if accumulates else x.torch_dtype

        def compute(x: Tensor, dim: int, init: Operand | None) -> Tensor:
            if not accumulates:
                values = getattr(torch, name)(x.to(widened(dtype)), dim).values
            elif dtype in (torch.float16, torch.bfloat16):  # nvFuser rounds these along the way, as PyTorch does
                values = _scan_in_pytorch(x, name, dim).float()
            else:
                values = getattr(torch, name)(x.to(widened(dtype)), dim)
            return (values if init is None else combine(values, as_tensor(init, values.dtype))).to(dtype)

        keywords = {"dim": dim, "init": operands.optional_scalar(name, init)}
        return record(Step(name, [x], keywords, compute, summed=[dim]), dtype, x.axes)


_define_scan("cumsum", torch.add, accumulates=True)
_define_scan("cumprod", torch.mul, accumulates=True)
_define_scan("cummax", torch.maximum, accumulates=False)
_define_scan("cummin", torch.minimum, accumulates=False)


@op("argsort")
def argsort(arg: Any, dim: int, descending: bool = False, stable: bool = False) -> TensorView:
    x = operands.tensor("argsort", arg)
    dim = arguments.axis("argsort", x.name, dim, max(x.ndim, 1))

    def compute(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
        return torch.argsort(x, dim=dim, descending=descending, stable=stable)

    keywords = {"dim": dim, "descending": bool(descending), "stable": bool(stable)}
    return record(Step("argsort", [x], keywords, compute), torch.int64, x.axes)


@op("topk")
def topk(arg: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = False) -> tuple[TensorView, ...]:
    x, count = operands.tensor("topk", arg), operands.size("topk", k)
    dim = arguments.axis("topk", x.name, dim, x.ndim)

    def compute(data: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, ...]:
        if k < 0:
            raise RuntimeError(f"Invalid TopK K parameter: {k}")
        if k > data.size(dim):
            raise RuntimeError(f"selected index k out of range: {k} of the {data.size(dim)} elements of {x.name}")
        return tuple(torch.topk(data, k, dim, largest, sorted))

    def domain() -> list[IterDomain]:
        return [*x.axes[:dim], sized(known(count)), *x.axes[dim + 1 :]]

    keywords = {"dim": dim, "largest": bool(largest), "sorted": bool(sorted)}
    step = Step("topk", [x, count], keywords, compute, numbers=[count])
    return current().record(step, (new_tensor(x.torch_dtype, domain()), new_tensor(torch.int64, domain())))

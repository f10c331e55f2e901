"""Ops whose positions come from a tensor or a scalar."""

from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import broadcast_together, sized
from meshfuse.nvfuser.dtypes import widened
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import record
from meshfuse.nvfuser.registry import OPS, op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.values import Step, TensorView


@op("select")
def select(arg: Any, index: Any, dim: int) -> TensorView:
    x, position = operands.tensor("select", arg), operands.size("select", index)
    dim = arguments.axis("select", x.name, dim, x.ndim)

    def compute(data: Tensor, index: int, dim: int) -> Tensor:
        if not -data.size(dim) <= index < data.size(dim):
            raise RuntimeError(f"index {int(index)} is out of range for axis {dim} of {x.name}")
        return data.select(dim, index)

    step = Step("select", [x, position], {"dim": dim}, compute, numbers=[position])
    return record(step, x.torch_dtype, x.axes[:dim] + x.axes[dim + 1 :])


@op("index_select")
def index_select(arg: Any, index: Any, dim: int) -> TensorView:
    x, positions = operands.tensor("index_select", arg), operands.indices("index_select", index)
    dim = arguments.axis("index_select", x.name, dim, x.ndim)
    if positions.ndim > 1:
        raise RuntimeError(f"index array must be 1d tensor, but {positions.name} has {positions.ndim} axes")
    step = Step("index_select", [x, positions], {"dim": dim}, lambda x, index, dim: x.index_select(dim, index))
    return record(step, x.torch_dtype, [*x.axes[:dim], *(positions.axes or [sized(1)]), *x.axes[dim + 1 :]])


def _of_equal_rank(name: str, arg: Any, index: Any, dim: int) -> tuple[TensorView, TensorView, int]:
    x, positions = operands.tensor(name, arg), operands.indices(name, index)
    if x.ndim != positions.ndim:
        raise RuntimeError(
            f"Tensor arguments have different dimensions: {x.name} has {x.ndim} and {positions.name} {positions.ndim}"
        )
    if not -x.ndim <= arguments.integer(name, "dim", dim) < x.ndim:
        raise RuntimeError(f"Tensor arguments have dimension {x.ndim}, so {name}() of {x.name} cannot take dim {dim}")
    return x, positions, dim % x.ndim


@op("gather")
def gather(arg: Any, index: Any, dim: int) -> TensorView:
    x, positions, dim = _of_equal_rank("gather", arg, index, dim)
    step = Step("gather", [x, positions], {"dim": dim}, lambda x, index, dim: x.gather(dim, index.long()))
    return record(step, x.torch_dtype, positions.axes)


@op("take_along_axis")
def take_along_axis(arg: Any, index: Any, dim: int) -> TensorView:
    """A gather whose other axes broadcast. The index may hold floats, as in Thunder's cross-entropy."""
    if operands.tensor("take_along_axis", index).torch_dtype.is_floating_point:
        index = OPS["cast"](index, DataType.Int)
    x, positions, dim = _of_equal_rank("take_along_axis", arg, index, dim)

    def compute(x: Tensor, index: Tensor, dim: int) -> Tensor:
        shape = [ours if theirs == 1 else theirs for ours, theirs in zip(x.shape, index.shape)]
        shape[dim] = -1
        return x.expand(shape).gather(dim, index.long().expand(shape))

    domain = broadcast_together([each.axes[:dim] + each.axes[dim + 1 :] for each in (x, positions)])
    domain.insert(dim, positions.axes[dim])
    return record(Step("take_along_axis", [x, positions], {"dim": dim}, compute), x.torch_dtype, domain)


@op("scatter")
def scatter(arg: Any, index: Any, src: Any, dim: int) -> TensorView:
    x, positions, dim = _of_equal_rank("scatter", arg, index, dim)
    source = operands.value("scatter", src)
    if isinstance(source, TensorView):
        operands.require_one_dtype("scatter", x, source)

    def compute(x: Tensor, index: Tensor, src: Operand, dim: int) -> Tensor:
        values = as_tensor(src, x.dtype)
        return x.scatter(dim, index.long(), values if values.dim() else values.expand(index.shape))

    return record(Step("scatter", [x, positions, source], {"dim": dim}, compute), x.torch_dtype, x.axes)


@op("index_put_accumulate")
def index_put_accumulate(acc: Any, index: Any, value: Any) -> TensorView:
    name = "index_put_accumulate"
    x, positions, rows = operands.tensor(name, acc), operands.indices(name, index), operands.tensor(name, value)
    operands.require_one_dtype(name, x, rows)
    step = Step(name, [x, positions, rows], {}, lambda x, index, rows: x.index_put((index,), rows, accumulate=True))
    return record(step, x.torch_dtype, x.axes)


@op("embedding_fwd")
def embedding_fwd(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    sparse: Any = None,
) -> TensorView:
    """`padding_idx`, `scale_grad_by_freq` and `sparse` concern only the gradient."""
    tokens, table = operands.indices("embedding_fwd", input), operands.tensor("embedding_fwd", weight)
    if table.ndim != 2:
        raise RuntimeError(f"embedding_fwd() takes a weight of rank 2, but {table.name} has rank {table.ndim}")
    keywords = {
        "max_norm": operands.optional_scalar("embedding_fwd", max_norm),
        "norm_type": operands.optional_scalar("embedding_fwd", norm_type),
    }
    step = Step("embedding_fwd", [tokens, table], keywords, _embed, numbers=[keywords["norm_type"]])
    return record(step, table.torch_dtype, [*tokens.axes, table.axes[1]])


def _embed(tokens: Tensor, table: Tensor, max_norm: Operand | None, norm_type: float | None) -> Tensor:
    rows = torch.embedding(table, tokens)
    if max_norm is None:
        return rows
    wide = rows.to(widened(rows.dtype))
    limit = as_tensor(max_norm, wide.dtype)
    norms = torch.linalg.vector_norm(wide, 2 if norm_type is None else float(norm_type), dim=-1, keepdim=True)
    return torch.where(norms > limit, wide * (limit / (norms + 1e-7)), wide).to(rows.dtype)  # torch's own margin

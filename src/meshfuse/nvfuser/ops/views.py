"""Ops that rearrange axes, and that ask about them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, Kind, count_elements, sized
from meshfuse.nvfuser.inputs import memory_order
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.ops.operands import known, record
from meshfuse.nvfuser.registry import op
from meshfuse.nvfuser.scheduling import stages
from meshfuse.nvfuser.values import Scalar, Step, TensorView


@op("size")
def size(arg: Any, dim: int) -> Scalar:
    return operands.tensor("size", arg).size(dim)


@op("tensor_sizes")
@op("shape")
def shape(arg: Any) -> list[Scalar]:
    return operands.tensor("shape", arg).shape()


@op("at")
def at(arg: Sequence[Scalar], index: int) -> Scalar:
    return arg[arguments.axis("at", "the vector", index, len(arguments.listed("at", "arg", arg)))]


@op("broadcast")
def broadcast(arg: Any, is_broadcast_dim: Sequence[bool]) -> TensorView:
    x = operands.tensor("broadcast", arg)
    flags = [bool(flag) for flag in arguments.listed("broadcast", "is_broadcast_dim", is_broadcast_dim)]
    if flags.count(False) != x.ndim:
        raise RuntimeError(
            f"Invalid broadcast, number of false entries in is_broadcast_dim expected to be {x.ndim}, "
            f"the rank of {x.name}, but received {flags}"
        )
    old_axes = iter(x.axes)
    domain = [sized(1) if is_new else next(old_axes) for is_new in flags]
    return record(Step("broadcast", [x], {"is_broadcast_dim": flags}, _unsqueeze), x.torch_dtype, domain)


def _unsqueeze(x: Tensor, is_new: Sequence[bool]) -> Tensor:
    for dim in (dim for dim, flag in enumerate(is_new) if flag):
        x = x.unsqueeze(dim)
    return x


@op("broadcast_in_dim", output_shape="shape")
def broadcast_in_dim(arg: Any, shape: Any, broadcast_dims: Sequence[int]) -> TensorView:
    x, extents = operands.tensor("broadcast_in_dim", arg), operands.sizes("broadcast_in_dim", shape)
    dims, rank = arguments.integers("broadcast_in_dim", "broadcast_dims", broadcast_dims), len(extents)
    given = f"{x.name} has {x.ndim} axes, the shape has {rank}, and broadcast_dims is {dims}."
    if rank < x.ndim:
        raise RuntimeError(f"The new shape is expected to be greater-then-or-equal to the input: {given}")
    if len(dims) != x.ndim:
        raise RuntimeError(f"The broadcast dimensions should match the input dimensions. {given}")
    if not all(-rank <= dim < rank for dim in dims):
        raise RuntimeError(f"Invalid broadcast_dims value. {given}")
    dims = [dim % rank for dim in dims]
    if dims != sorted(set(dims)):
        raise RuntimeError(f"Broadcast dimension is not greater than the previous value. {given}")

    def compute(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
        return _unsqueeze(x, [dim not in dims for dim in range(rank)]).expand(shape)

    old_axes = dict(zip(dims, x.axes))
    domain = _expanded("broadcast_in_dim", x, [old_axes.get(dim) or sized(1) for dim in range(rank)], extents)
    step = Step("broadcast_in_dim", [x], {"shape": extents, "broadcast_dims": dims}, compute, numbers=extents)
    return record(step, x.torch_dtype, domain)


@op("expand")
def expand(arg: Any, shape: Any) -> TensorView:
    x, extents = operands.tensor("expand", arg), operands.sizes("expand", shape)
    if len(extents) < x.ndim:
        raise RuntimeError(f"Invalid expand, number of sizes provided is expected to be at least {x.ndim} for {x.name}")
    domain = _expanded("expand", x, [*(sized(1) for _ in range(len(extents) - x.ndim)), *x.axes], extents)
    return record(Step("expand", [x], {"shape": extents}, Tensor.expand, numbers=extents), x.torch_dtype, domain)


def _expanded(name: str, x: TensorView, axes: list[IterDomain], extents: list[Scalar]) -> list[IterDomain]:
    arguments.require_extents(name, map(known, extents))
    domain = []
    for axis, extent in zip(axes, map(known, extents)):
        if extent == -1 or (extent is not None and extent == axis.size):
            domain.append(axis)
        elif axis.kind is Kind.BROADCAST:
            domain.append(sized(None) if extent is None else IterDomain(extent, Kind.EXPANDED))
        elif extent is None:
            domain.append(axis)
        elif axis.size is None:
            domain.append(IterDomain(extent, Kind.BROADCAST if extent == 1 else axis.kind, (axis,)))
        else:
            raise RuntimeError(f"{name}() cannot expand an axis of {x.name} from {axis.size} to {extent}")
    return domain


@op("reshape")
def reshape(arg: Any, *shapes: Any, new_shape: Any = None, original_shape: Any = None) -> TensorView:
    """Older releases took the original shape before the new one."""
    x = operands.tensor("reshape", arg)
    extents = operands.sizes("reshape", shapes[-1] if shapes and new_shape is None else new_shape)
    sizes = [known(extent) for extent in extents]
    arguments.require_extents("reshape", sizes)
    if sizes.count(-1) > 1:
        raise RuntimeError(f"A maximum of one value of -1 can be provided to reshape, but {x.name} was given {extents}")
    count = count_elements(x.axes)
    if count is not None and None not in sizes:
        rest = math.prod(size for size in sizes if size is not None and size != -1)
        sizes = [count // rest if size == -1 and rest else size for size in sizes]
        if -1 in sizes or count_elements([*map(sized, sizes)]) != count:
            raise RuntimeError(
                f"Total element counts across view operation must match: {x.name} has {count}, which is not {extents}"
            )
    step = Step("reshape", [x], {"new_shape": extents}, torch.reshape, numbers=extents)
    result = record(step, x.torch_dtype, [sized(None if size == -1 else size) for size in sizes])
    stages.spell_out_reshape(result)
    return result


@op("permute")
def permute(arg: Any, dims: Sequence[int]) -> TensorView:
    x = operands.tensor("permute", arg)
    order = arguments.permutation("permute", "dims", dims, x.name, x.ndim)
    return record(Step("permute", [x], {"dims": order}, torch.permute), x.torch_dtype, [x.axes[dim] for dim in order])


@op("squeeze")
def squeeze(arg: Any, dims: Sequence[int], squeeze_expanded: bool = False, *, original_shape: Any = None) -> TensorView:
    if isinstance(squeeze_expanded, Sequence):  # older releases took the original shape before the axes
        dims, squeeze_expanded = squeeze_expanded, False
    x, listed = operands.tensor("squeeze", arg), arguments.integers("squeeze", "dims", dims)
    given = f"{x.name} has {x.ndim} axes, and dims is {listed}."
    if len(listed) > x.ndim:
        raise RuntimeError(f"The dims to squeeze must be <= the number of dims of the input tensor. {given}")
    if not all(-x.ndim <= dim < x.ndim for dim in listed):
        raise RuntimeError(f"Squeeze dim is outside of Tensor size! {given}")
    dropped = sorted({dim % x.ndim for dim in listed})
    for dim in dropped:
        if x.axes[dim].kind is Kind.ITERATION:
            raise RuntimeError(f"Can not squeeze non-broadcasting dimension(s): axis {dim} of {x.name}")
        if x.axes[dim].kind is Kind.EXPANDED and not squeeze_expanded:
            raise RuntimeError(f"Refusing to squeeze expanded axis {dim} of {x.name}; pass squeeze_expanded=True")

    def compute(value: Tensor, dims: Sequence[int], squeeze_expanded: bool) -> Tensor:
        for dim in reversed(dims):
            if value.size(dim) != 1 and not (squeeze_expanded and value.stride(dim) == 0):
                raise RuntimeError(f"axis {dim} of {x.name} has extent {value.size(dim)}, and cannot be squeezed")
            value = value.select(dim, 0)
        return value

    step = Step("squeeze", [x], {"dims": dropped, "squeeze_expanded": bool(squeeze_expanded)}, compute)
    return record(step, x.torch_dtype, [axis for dim, axis in enumerate(x.axes) if dim not in dropped])


@op("stride_order")
def stride_order(arg: Any, stride_order: Sequence[int]) -> TensorView:
    x = operands.tensor("stride_order", arg)
    if not arguments.listed("stride_order", "stride_order", stride_order):
        return x
    order = arguments.permutation("stride_order", "stride_order", stride_order, x.name, x.ndim)
    step = Step("stride_order", [x], {"stride_order": order}, lambda x, order: laid_out(x, memory_order(order)))
    return record(step, x.torch_dtype, x.axes)


def laid_out(x: Tensor, outermost_first: list[int]) -> Tensor:
    dense = x.permute(outermost_first).clone(memory_format=torch.contiguous_format)
    return dense.permute([outermost_first.index(dim) for dim in range(x.dim())])

"""Defining the inputs of a fusion, and its constants."""

from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, Kind
from meshfuse.nvfuser.dtypes import torch_dtype
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.fusion import as_number, current
from meshfuse.nvfuser.values import Scalar, TensorView

Contiguity = list[bool | None]

_OLD_KEYWORDS = {"symbolic_sizes": "shape", "contiguous": "contiguity"}


def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    """Takes a shape and its contiguity, or the sizes and strides of an example."""
    second = args[1] if len(args) > 1 and isinstance(args[1], Sequence) else ()
    if "strides" in kwargs or any(type(entry) is int for entry in second):
        return _from_example(*args, **kwargs)
    return _from_shape(*args, **{_OLD_KEYWORDS.get(keyword, keyword): value for keyword, value in kwargs.items()})


def _from_example(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> TensorView:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    tensor = _from_shape(shape, contiguity, dtype, is_cpu, stride_order)
    tensor.fusion.examples[tensor] = list(sizes)
    return tensor


def _from_shape(
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None] = False,
    dtype: DataType = DataType.Float,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
) -> TensorView:
    """Kernels are made for the strides that arrive, so the layout given here only says which axes are expanded."""
    shape = arguments.integers("define_tensor", "shape", shape)
    arguments.require_extents("define_tensor", shape)
    rank = len(shape)
    if is_cpu and rank:
        raise RuntimeError(f"is_cpu=True is only for a tensor of rank 0, but the shape is {shape}")
    row_major = list(reversed(range(rank)))
    order = arguments.permutation("define_tensor", "stride_order", stride_order or row_major, "the input", rank)
    contiguity = _contiguity_list(contiguity, [shape[dim] for dim in memory_order(order)])

    fusion = current()
    domain = [_input_axis(extent, contiguity[rank - 1 - place]) for extent, place in zip(shape, order)]
    tensor = TensorView(fusion, torch_dtype(dtype), domain)
    fusion.parameters[tensor] = {"shape": shape, "contiguity": contiguity, "dtype": dtype, "is_cpu": bool(is_cpu)}
    if order != row_major:
        fusion.parameters[tensor]["stride_order"] = order
    return tensor


def memory_order(stride_order: Sequence[int]) -> list[int]:
    """The axes, outermost first. A stride order gives each axis's place instead, counted from the innermost."""
    return sorted(range(len(stride_order)), key=lambda dim: -stride_order[dim])


def _contiguity_list(contiguity: bool | Sequence[bool | None], extents_in_memory: list[int]) -> Contiguity:
    if isinstance(contiguity, bool):
        return [None if extent == 1 else contiguity for extent in extents_in_memory]
    flags = arguments.listed("define_tensor", "contiguity", contiguity)
    if not all(flag is None or isinstance(flag, bool) for flag in flags):
        raise arguments.incompatible("define_tensor", f"`contiguity` takes True, False and None, not {flags}")
    if len(flags) != len(extents_in_memory):
        raise RuntimeError(
            f"Length of contiguity argument ({len(flags)}) must match that of shape argument ({len(extents_in_memory)})"
        )
    return flags


def _input_axis(extent: int, is_contiguous: bool | None) -> IterDomain:
    if extent == 1:
        return IterDomain(1, Kind.BROADCAST)
    return IterDomain(None if extent == -1 else extent, Kind.EXPANDED if is_contiguous is None else Kind.ITERATION)


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[Contiguity, list[int]]:
    """The contiguity, in memory order, and the stride order of a layout."""
    sizes, strides = _layout("compute_tensor_descriptor", sizes, strides)
    dims = range(len(sizes))
    by_stride = iter(sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]))
    in_memory = [next(by_stride) if strides[dim] else dim for dim in dims]  # an expanded axis keeps its place
    return _contiguity_in(in_memory, sizes, strides), [len(sizes) - 1 - in_memory.index(dim) for dim in dims]


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> Contiguity:
    """For a tensor whose axes are taken to be in row-major order, whatever their strides."""
    sizes, strides = _layout("compute_contiguity", sizes, strides)
    return _contiguity_in(range(len(sizes)), sizes, strides)


def _layout(function: str, sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[int], list[int]]:
    sizes, strides = arguments.integers(function, "sizes", sizes), arguments.integers(function, "strides", strides)
    if len(sizes) != len(strides):
        raise RuntimeError(f"The number of sizes does not match the number of strides: {sizes} and {strides}")
    return sizes, strides


def _contiguity_in(in_memory: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Contiguity:
    contiguity: Contiguity = []
    span = 1
    for dim in reversed(in_memory):
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.insert(0, None)
        else:
            contiguity.insert(0, strides[dim] == span)
            span = strides[dim] * sizes[dim]
    return contiguity


def define_scalar(value: Any = None, dtype: DataType | None = None) -> Scalar:
    """A constant if it has a value, and otherwise an input."""
    if isinstance(value, DataType):
        value, dtype = None, value
    given = None if dtype in (None, DataType.Null) else torch_dtype(dtype)
    fusion = current()
    if value is None:
        scalar = Scalar(fusion, given or torch.float64)
        fusion.parameters[scalar] = {"value": None, "dtype": scalar.dtype()}
        return scalar
    if (number := as_number(value)) is None:
        raise arguments.incompatible("define_scalar", f"`value` takes a number or None, not {value!r}")
    return fusion.constant(number, given)


def define_vector(
    values: int | Sequence[int | Scalar] = (), dtype: DataType = DataType.Int, *, size: int | None = None
) -> list[Scalar]:
    """So many integer inputs, or a shape made of constants and scalars."""
    values = values if size is None else size
    if isinstance(values, int):
        return [define_scalar(None, dtype) for _ in range(values)]
    vector = [
        value if isinstance(value, Scalar) else define_scalar(arguments.integer("define_vector", "values", value))
        for value in arguments.listed("define_vector", "values", values)
    ]
    arguments.require_extents("define_vector", [scalar.known for scalar in vector])
    return vector

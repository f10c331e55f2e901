"""nvFuser's rules for dtypes. Inside the front end a dtype is always torch's."""

import enum
import functools
from collections.abc import Iterable

import torch

from meshfuse.graph.arithmetic import compute_dtype, representable
from meshfuse.nvfuser.enums import TORCH_DTYPES, DataType
from meshfuse.nvfuser.left_out import needs_blackwell

Number = bool | int | float | complex

# A Python float is a true double here, where torch gives it the default dtype.
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_CPP_NAMES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "__half",
    torch.bfloat16: "__bfloat",
    torch.int64: "int64_t",
    torch.int32: "int",
    torch.complex64: "std::complex<float>",
    torch.complex128: "std::complex<double>",
}


class Category(enum.IntEnum):
    BOOL = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()


def category(dtype: torch.dtype) -> Category:
    if dtype.is_complex:
        return Category.COMPLEX
    if dtype.is_floating_point:
        return Category.FLOAT
    return Category.BOOL if dtype == torch.bool else Category.INTEGER


def torch_dtype(data_type: DataType) -> torch.dtype:
    if not isinstance(data_type, DataType):
        raise TypeError(f"dtype must be a DataType, such as DataType.Float, but it is {data_type!r}")
    if data_type in (DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2):
        raise needs_blackwell(str(data_type))
    if data_type is DataType.Null:
        raise RuntimeError("a dtype is needed here, but DataType.Null means that none is given")
    return TORCH_DTYPES[data_type]


def cpp_name(dtype: torch.dtype) -> str:
    """As nvFuser's messages spell it."""
    return _CPP_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def promoted(tiers: Iterable[list[torch.dtype]]) -> torch.dtype:
    """The dtypes of a later tier count only if they are of a higher category."""
    result, *later = (functools.reduce(_common, tier) for tier in tiers if tier)
    for dtype in later:
        if dtype.is_complex and result.is_floating_point:
            result = compute_dtype(result).to_complex()
        elif category(dtype) > category(result):
            result = dtype
    return result


def _common(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """torch does not promote 8-bit floats."""
    return a if a == b else torch.promote_types(*(compute_dtype(x) if x.itemsize == 1 else x for x in (a, b)))


def widened(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic on floats narrower than Float gives Float."""
    return compute_dtype(dtype)


def inexact(dtype: torch.dtype) -> torch.dtype:
    """What transcendental functions and true division give."""
    return widened(dtype) if category(dtype) >= Category.FLOAT else torch.float32


def accumulated(dtype: torch.dtype) -> torch.dtype:
    """What sums and products give."""
    return dtype if category(dtype) >= Category.FLOAT else torch.int64


def converted(number: Number, dtype: torch.dtype) -> Number:
    if dtype.is_complex:
        return complex(representable(number.real, dtype.to_real()), representable(number.imag, dtype.to_real()))
    return bool(number) if dtype == torch.bool else representable(number.real, dtype)

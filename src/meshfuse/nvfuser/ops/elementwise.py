"""Ops on corresponding elements, of tensors and scalars alike."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.nvfuser.arguments import incompatible
from meshfuse.nvfuser.axes import Kind, broadcast_together
from meshfuse.nvfuser.dtypes import Category, category, inexact, torch_dtype, widened
from meshfuse.nvfuser.enums import DATA_TYPES, DataType
from meshfuse.nvfuser.fusion import current
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.registry import OPS, op
from meshfuse.nvfuser.scalars import Operand, as_tensor
from meshfuse.nvfuser.values import Scalar, Step, TensorView, Val

DtypeRule = Callable[[torch.dtype], torch.dtype]

ANY = frozenset(Category)
ORDERED = ANY - {Category.COMPLEX}
NUMBERS = ANY - {Category.BOOL}
BITS = frozenset({Category.BOOL, Category.INTEGER})
INTEGERS = frozenset({Category.INTEGER})


def _kept(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _boolean(dtype: torch.dtype) -> torch.dtype:
    return torch.bool


def _kept_if_float(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else inexact(dtype)


def _record(step: Step, dtype: torch.dtype) -> Val:
    """The result is a scalar if every operand is."""
    tensors = {place: x for place, x in enumerate(step.arguments) if isinstance(x, TensorView)}
    if not tensors:
        return current().record(step, Scalar(current(), dtype))
    compute = step.compute

    def checked(*given: Any) -> Tensor:
        result = compute(*given)
        for place, tensor in tensors.items():
            _require_unstretched(tensor, given[place].shape, result.shape)
        return result

    step.compute = checked
    return operands.record(step, dtype, broadcast_together([tensor.axes for tensor in tensors.values()]))


def _require_unstretched(tensor: TensorView, shape: Sequence[int], result_shape: Sequence[int]) -> None:
    """torch stretches any axis of extent 1. nvFuser stretches only those that were defined as broadcast axes."""
    for dim in range(-tensor.ndim, 0):
        if tensor.axes[dim].kind is Kind.ITERATION and shape[dim] != result_shape[dim]:
            raise RuntimeError(
                f"axis {dim + tensor.ndim} of {tensor.name} has extent {shape[dim]} where {result_shape[dim]} is "
                "needed, and was not defined as a broadcast axis (of extent 1)"
            )


def _working_dtype(dtype: torch.dtype, given: Sequence[Val]) -> torch.dtype:
    """Scalars alone are computed in double precision, as nvFuser's host does, so that sizes come out whole."""
    if all(x.is_scalar() for x in given) and category(dtype) >= Category.FLOAT:
        return torch.promote_types(widened(dtype), torch.float64)
    return widened(dtype)


def _define(
    name: str,
    parameters: str,
    function: Callable[..., Tensor],
    promotion: DtypeRule,
    result: DtypeRule = _kept,
    categories: Container[Category] = ANY,
) -> None:
    """`promotion` turns the operands' common dtype into the one they are cast to, and `result` that into the op's."""
    keywords = parameters.split()

    @op(name)
    def elementwise(*args: Any, **kwargs: Any) -> Val:
        if len(args) > len(keywords) or set(kwargs) != set(keywords[len(args) :]):
            raise incompatible(name, f"It takes {', '.join(keywords)}.")
        given = [operands.value(name, x) for x in (*args, *(kwargs[keyword] for keyword in keywords[len(args) :]))]
        common = operands.common_dtype(given)
        if category(common) not in categories:
            raise RuntimeError(f"{name}() is not defined for {DATA_TYPES[common]}, the dtype of {_names(given)}")
        dtype, working = result(promotion(common)), _working_dtype(promotion(common), given)
        stored = dtype if any(x.is_tensor() for x in given) else result(working)

        def compute(*values: Operand) -> Tensor:
            return function(*(_as_operand(name, place, x, working) for place, x in enumerate(values))).to(stored)

        return _record(Step(name, given, {}, compute), dtype)


def _as_operand(name: str, place: int, value: Operand, dtype: torch.dtype) -> Any:
    """A constant exponent stays a number, for which a power becomes a few multiplications."""
    if (name, place) == ("pow", 1) and type(value) in (int, float) and (dtype.is_floating_point or value >= 0):  # type: ignore[operator]
        return value
    return as_tensor(value, dtype)


def _names(given: Sequence[Val]) -> str:
    return " and ".join(x.name for x in given)


# One operand

for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"):
    _define(_name, "arg", getattr(torch, _name), inexact)
for _name in ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sigmoid", "sqrt"):
    _define(_name, "arg", getattr(torch, _name), inexact)
for _name in ("erf", "erfc", "erfinv", "lgamma"):
    _define(_name, "arg", getattr(torch, _name), inexact, categories=ORDERED)
for _name in ("ceil", "floor", "round", "trunc", "relu"):
    _define(_name, "arg", getattr(torch, _name), _kept, categories=ORDERED & NUMBERS)
for _name in ("isfinite", "isinf", "isnan", "isreal", "logical_not"):
    _define(_name, "arg", getattr(torch, _name), _kept, _boolean)
for _name in ("isneginf", "isposinf", "signbit"):
    _define(_name, "arg", getattr(torch, _name), _kept, _boolean, ORDERED)

_define("abs", "arg", lambda x: x if x.dtype == torch.bool else x.abs(), _kept, torch.dtype.to_real)
_define("bitwise_not", "arg", torch.bitwise_not, _kept, categories=BITS)
# Not erfinv(1 - x), which loses a small x altogether.
_define("erfcinv", "arg", lambda x: torch.special.ndtri(x / 2) * -math.sqrt(0.5), inexact, categories=ORDERED)
_define("frac", "arg", lambda x: x.frac() if x.is_floating_point() else torch.zeros_like(x), _kept, categories=ORDERED)
_define("imag", "arg", lambda x: x.imag.clone(), _kept, torch.dtype.to_real, {Category.COMPLEX})
_define("neg", "arg", torch.neg, widened, categories=NUMBERS)
_define("real", "arg", lambda x: x.real.clone(), _kept, torch.dtype.to_real)
_define("sign", "arg", torch.sign, _kept, categories=ORDERED)
_define("silu", "arg", torch.nn.functional.silu, _kept_if_float, categories=ORDERED)


# Two operands


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """As in C, integers round toward zero."""
    return torch.div(a, b, rounding_mode="trunc" if category(a.dtype) is Category.INTEGER else None)


def _shift_in_zeros(x: Tensor, amount: Tensor) -> Tensor:
    """Clearing the sign bit after the first step leaves an arithmetic shift nothing to copy."""
    halved = (x >> 1) & torch.iinfo(x.dtype).max
    return torch.where(amount == 0, x, halved >> (amount - 1))


for _name in ("add", "mul"):
    _define(_name, "lhs rhs", getattr(torch, _name), widened)
for _name in ("sub", "pow"):
    _define(_name, "lhs rhs", getattr(torch, _name), widened, categories=NUMBERS)
for _name in ("fmod", "remainder"):
    _define(_name, "lhs rhs", getattr(torch, _name), widened, categories=ORDERED & NUMBERS)
for _name in ("maximum", "minimum"):
    _define(_name, "lhs rhs", getattr(torch, _name), widened, categories=ORDERED)
for _name in ("atan2", "nextafter"):
    _define(_name, "lhs rhs", getattr(torch, _name), inexact, categories=ORDERED)
for _name in ("eq", "ne", "logical_and", "logical_or"):
    _define(_name, "lhs rhs", getattr(torch, _name), _kept, _boolean)
for _name in ("ge", "gt", "le", "lt"):
    _define(_name, "lhs rhs", getattr(torch, _name), _kept, _boolean, ORDERED)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    _define(_name, "lhs rhs", getattr(torch, _name), _kept, categories=BITS)
for _name in ("bitwise_left_shift", "bitwise_right_shift", "gcd"):
    _define(_name, "lhs rhs", getattr(torch, _name), _kept, categories=INTEGERS)

_define("ceildiv", "lhs rhs", lambda a, b: _divide(a + b - 1, b), _kept, categories=INTEGERS)
_define("complex", "real imag", torch.complex, inexact, torch.dtype.to_complex, ORDERED)
_define("div", "lhs rhs", _divide, widened, categories=NUMBERS)
_define("logical_right_shift", "lhs rhs", _shift_in_zeros, _kept, categories=INTEGERS)
_define("mod", "lhs rhs", torch.fmod, widened, categories=ORDERED & NUMBERS)
_define("truediv", "lhs rhs", torch.div, inexact)


# More operands

_define("add_alpha", "arg1 arg2 alpha", lambda a, b, alpha: a + b * alpha, widened, categories=NUMBERS)
_define("sub_alpha", "arg1 arg2 alpha", lambda a, b, alpha: a - b * alpha, widened, categories=NUMBERS)
_define("addcmul", "arg1 arg2 arg3 alpha", lambda a, b, c, alpha: a + b * (c * alpha), widened, categories=NUMBERS)
_define("lerp", "start end weight", torch.lerp, inexact)


@op("where")
def where(condition: Any, true_value: Any, false_value: Any) -> Val:
    given = [operands.value("where", x) for x in (condition, true_value, false_value)]
    if given[0].torch_dtype != torch.bool:
        raise RuntimeError(f"Condition should be of DataType Bool, but {given[0].name} is {given[0].dtype()}")
    dtype = operands.common_dtype(given[1:])

    def compute(condition: Operand, a: Operand, b: Operand) -> Tensor:
        return torch.where(as_tensor(condition, torch.bool), as_tensor(a, dtype), as_tensor(b, dtype))

    return _record(Step("where", given, {}, compute), dtype)


def _bounded(name: str, arg: Any, bounds: Sequence[Any], function: Callable[..., Tensor]) -> Val:
    """The bounds take the operand's dtype, whatever their own."""
    x = operands.value(name, arg)
    if x.torch_dtype.is_complex:
        raise RuntimeError(f"{name}() is not defined for {x.dtype()}, the dtype of {x.name}")

    def compute(*values: Operand | None) -> Tensor:
        return function(*(None if value is None else as_tensor(value, x.torch_dtype) for value in values))

    given = [None if bound is None else operands.value(name, bound) for bound in bounds]
    return _record(Step(name, [x, *given], {}, compute), x.torch_dtype)


@op("clamp")
def clamp(arg: Any, min_val: Any = None, max_val: Any = None) -> Val:
    if min_val is None and max_val is None:
        return OPS["set"](arg)
    return _bounded("clamp", arg, [min_val, max_val], torch.clamp)


@op("threshold")
def threshold(arg: Any, min_val: Any, max_val: Any) -> Val:
    """`max_val` wherever `arg` is at most `min_val`."""
    bounds = [operands.value("threshold", x) for x in (min_val, max_val)]
    return _bounded("threshold", arg, bounds, lambda x, least, replacement: torch.where(x <= least, replacement, x))


@op("cast")
def cast(arg: Any, dtype: DataType) -> Val:
    x, target = operands.value("cast", arg), torch_dtype(dtype)
    drops_imaginary = x.torch_dtype.is_complex and category(target) in (Category.INTEGER, Category.FLOAT)

    def compute(value: Any, dtype: torch.dtype) -> Tensor:
        return as_tensor(value.real if drops_imaginary else value, dtype)

    return _record(Step("cast", [x], {"dtype": target}, compute), target)


def _define_copy(name: str) -> None:
    @op(name)
    def copy(arg: Any) -> Val:
        """The same value under another name, which can be given another mesh."""
        x = operands.value(name, arg)
        return _record(Step(name, [x], {}, lambda value: as_tensor(value, x.torch_dtype)), x.torch_dtype)


_define_copy("set")
_define_copy("segment_set")

"""Scalars while a definition runs.

A scalar is a Python number if it is constant, a symbolic integer if it follows from sizes, and otherwise a tensor of
rank 0. The last two let a compiled program serve every value.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshfuse.frontend.torch_internals import function_modes_disabled, outside_tracing
from meshfuse.nvfuser.dtypes import Number, converted
from meshfuse.nvfuser.values import Step

Operand = torch.Tensor | torch.SymInt | Number


def as_tensor(operand: Operand, dtype: torch.dtype) -> torch.Tensor:
    """On the default device, which the interpreter has set."""
    if isinstance(operand, torch.Tensor):
        return operand.to(dtype)
    if isinstance(operand, torch.SymInt):
        return torch.full((), operand, dtype=torch.int64).to(dtype)  # type: ignore[call-overload]
    return torch.full((), converted(operand, dtype), dtype=dtype)


def _toward_zero(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _rest(a: Any, b: Any) -> Any:
    return a - _toward_zero(a, b) * b


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _toward_zero,
    "ceildiv": lambda a, b: _toward_zero(a + b - 1, b),
    "mod": _rest,
    "fmod": _rest,
    "remainder": operator.mod,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a, dtype: a,
    "set": lambda a: a,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def compute_scalar(step: Step, arguments: Sequence[Any], must_be_number: bool) -> Operand:
    if any(isinstance(argument, torch.Tensor) for argument in arguments):
        return step.compute(*arguments)
    if any(isinstance(argument, torch.SymInt) for argument in arguments):
        has_fractions = any(isinstance(argument, float | complex) for argument in arguments)
        if step.results[0].torch_dtype == torch.int64 and step.name in _ON_SIZES and not has_fractions:
            return _ON_SIZES[step.name](*arguments)
        if not must_be_number:
            return step.compute(*arguments)
        if step.name in _COMPARISONS:
            return bool(_COMPARISONS[step.name](*arguments))
        arguments = [int(x) if isinstance(x, torch.SymInt) else x for x in arguments]  # so this trace is for one size
    with function_modes_disabled(), outside_tracing():
        return step.compute(*arguments).item()

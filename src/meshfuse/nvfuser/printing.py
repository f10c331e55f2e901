"""A definition as text: Python that defines it again, and a listing to read."""

from __future__ import annotations

import cmath
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.dtypes import NUMBER_DTYPES
from meshfuse.nvfuser.enums import DATA_TYPES, DataType, ParallelType
from meshfuse.nvfuser.exprs import Expr
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.registry import OPS
from meshfuse.nvfuser.values import Scalar, Step, TensorView, Val

if TYPE_CHECKING:
    from meshfuse.nvfuser.fusion import Fusion

Namer = Callable[[Val], str]


def source(fusion: Fusion) -> str:
    lines = list(_statements(fusion, lambda value: value.name)) or ["pass"]
    return "def nvfuser_fusion(fd : FusionDefinition) -> None :\n" + "".join(f"    {line}\n" for line in lines)


def fingerprint(fusion: Fusion) -> str:
    """The same for definitions that differ only in unused steps, or in the order of independent ones."""
    numbers: dict[Val, int] = {}
    return "\n".join(_statements(fusion, lambda value: f"v{numbers.setdefault(value, len(numbers))}"))


def math(fusion: Fusion) -> str:
    """With the schedule's tensors and axes."""
    ends = fusion.inputs(), fusion.scheduled_outputs()
    inputs, outputs = ("".join(f"  {value}\n" for value in values) for values in ends)
    body = "".join(
        f"{', '.join(map(repr, expr.results))}\n   = {expr.name}({_scheduled_arguments(expr)});\n"
        for expr in fusion.exprs()
    )
    return f"Inputs:\n{inputs}Outputs:\n{outputs}\n%kernel_math {{\n{body}}} // %kernel_math \n\n"


def _scheduled_arguments(expr: Expr) -> str:
    if expr.step is None:
        return ", ".join(map(repr, expr.operands))
    scheduled = dict(zip(expr.step.inputs(), expr.operands))
    return _arguments(expr.step, lambda value: repr(scheduled[value]))


def statement(step: Step, name: Namer = lambda value: value.name) -> str:
    targets = [*map(name, step.results), *["_"] * step.absent_results]
    return f"{', '.join(targets)} = fd.ops.{step.name}({_arguments(step, name)})"


def _statements(fusion: Fusion, name: Namer) -> Iterator[str]:
    for value, keywords in fusion.parameters.items():
        written = ", ".join(f"{keyword}={literal(given)}" for keyword, given in keywords.items())
        yield f"{name(value)} = fd.define_{'tensor' if value.is_tensor() else 'scalar'}({written})"
    yield from (statement(step, name) for step in fusion.steps())
    for output in fusion.results:
        target = "" if output.written_to is None else f", {name(output.written_to)}"
        yield f"fd.add_output({name(output.value)}{target})"

    tensors = [value for value in fusion.vals() if isinstance(value, TensorView)]
    if placing := [line for tensor in tensors for line in _placing(tensor, name(tensor))]:
        yield "from meshfuse.nvfuser import DeviceMesh, ParallelType"
        yield from placing


def _placing(tensor: TensorView, name: str) -> Iterator[str]:
    """The calls that say where a tensor's data lives. As in nvFuser, the schedule of a kernel is not printed."""
    if tensor.mesh is not None:
        yield f"{name}.set_device_mesh({literal(tensor.mesh)})"
    if tensor.memory_order is not None:
        axes = ", ".join(f"{name}.axis({tensor.positions[dim]})" for dim in tensor.memory_order)
        yield f"{name}.set_allocation_domain([{axes}], True)"
    for axis, position in reversed(list(zip(tensor.axes, tensor.positions))):  # a split shifts those that follow
        yield from _distributing(axis, position, name)


def _distributing(axis: IterDomain, position: int, name: str) -> Iterator[str]:
    if split := axis.distributing_split:
        yield f"{name}.{'inner' if split.is_inner else 'outer'}_split({position}, {split.factor})"
        yield from _distributing(split.inner(), position + 1, name)
        yield from _distributing(split.outer(), position, name)
    elif axis.is_distributed:
        yield f"{name}.axis({position}).parallelize({literal(axis.parallel_type)})"


def _arguments(step: Step, name: Namer) -> str:
    flags = _default_flags(step.name)
    keywords = {key: given for key, given in step.keywords.items() if given is not None and given is not flags.get(key)}
    positional = [_expression(operand, name) for operand in step.operands]
    return ", ".join(positional + [f"{keyword}={_expression(given, name)}" for keyword, given in keywords.items()])


@functools.cache
def _default_flags(op: str) -> dict[str, bool]:
    parameters = inspect.signature(OPS[op]).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, bool)}


def _expression(value: Any, name: Namer) -> str:
    match value:
        case Scalar() if value.is_constant() and value.torch_dtype in NUMBER_DTYPES.values():
            return literal(value.known)
        case Scalar() if value.is_constant():
            return f"fd.define_scalar({literal(value.known)}, dtype={value.dtype()})"
        case Val():
            return name(value)
        case list():
            return f"[{', '.join(_expression(element, name) for element in value)}]"
    return literal(value)


def literal(value: Any) -> str:
    """Python that gives exactly this value."""
    match value:
        case torch.dtype():
            return str(DATA_TYPES[value])
        case DataType() | ParallelType():
            return str(value)
        case DeviceMesh():
            return f"DeviceMesh({value.ranks.tolist()})"
        case complex():
            return f"complex({literal(value.real)}, {literal(value.imag)})"
        case float() if not cmath.isfinite(value):
            return f'float("{value}")'
        case float():
            six_digits = f"{value:#.6g}"  # nvFuser's spelling, where it loses nothing
            return six_digits if float(six_digits) == value else repr(value)
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
    return repr(value)

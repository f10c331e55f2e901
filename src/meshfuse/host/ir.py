"""The host IR: a list of statements on named Python values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.graph.ir import Origin, Shape, TensorType
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.ir import Kernel


@dataclass(frozen=True)
class Ref:
    """A named value, or the view of a named tensor that has this shape, these strides and this offset."""

    name: str
    view: tuple[Shape, Shape, Size] | None = None


@dataclass(frozen=True)
class Pointer:
    """Element `start` of a named tensor."""

    name: str
    start: Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Number:
    """A Python number, or element `start` of a tensor on the host, which a kernel takes by value."""

    name: str
    start: Size | None


@dataclass(frozen=True)
class Op:
    """An op of torch's registry, by its qualified name, since the op itself does not pickle."""

    path: tuple[str, str, str]  # namespace, name, overload

    def __str__(self) -> str:
        return ".".join(self.path)


class Statement:
    @property
    def reads(self) -> list[str]:
        return []

    @property
    def defines(self) -> list[str]:
        return []


@dataclass(frozen=True)
class BindSize(Statement):
    symbol: str
    source: str  # Python
    of: str | None = None  # the value that it is read from

    @property
    def reads(self) -> list[str]:
        return [self.of] if self.of else []


@dataclass(frozen=True)
class Allocate(Statement):
    name: str
    type: TensorType
    strides: Shape

    @property
    def defines(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Launch(Statement):
    kernel: int  # in `HostProgram.kernels`
    sizes: tuple[Size, ...]
    arguments: tuple[Pointer | Number, ...]
    origins: tuple[Origin, ...]
    cuts: tuple[tuple[int, str], ...]  # earlier launches that it reads from, counted from 0, and why they are apart

    @property
    def reads(self) -> list[str]:
        return [argument.name for argument in self.arguments]


@dataclass(frozen=True)
class Call(Statement):
    name: str
    target: Op | Any
    args: tuple[Any, ...]  # may hold `Ref`s and sizes at any depth
    kwargs: dict[str, Any]
    operands: tuple[Ref, ...]
    origin: Origin
    is_listed: bool

    @property
    def reads(self) -> list[str]:
        return [operand.name for operand in self.operands]

    @property
    def defines(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Take(Statement):
    """Names part of a call's value."""

    name: str
    source: str
    path: tuple[int, ...]

    @property
    def reads(self) -> list[str]:
        return [self.source]

    @property
    def defines(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Restride(Statement):
    """Copies a call's result if its strides are not the ones that tracing predicted, which kernels were built for."""

    name: str
    strides: Shape

    @property
    def reads(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Free(Statement):
    names: tuple[str, ...]


@dataclass(frozen=True)
class Return(Statement):
    values: tuple[Any, ...]

    @property
    def reads(self) -> list[str]:
        return [value.name for value in self.values if isinstance(value, Ref)]


@dataclass(frozen=True)
class NamedKernel:
    name: str
    kernel: Kernel
    device: torch.device


@dataclass(frozen=True)
class HostProgram:
    arguments: tuple[str, ...]
    constants: dict[str, Any]
    kernels: tuple[NamedKernel, ...]
    statements: tuple[Statement, ...]


def verify(program: HostProgram) -> HostProgram:
    live = {*program.arguments, *program.constants}
    for statement in program.statements:
        if missing := set(statement.reads) - live:
            raise AssertionError(f"{statement} uses {sorted(missing)}, which are freed or not yet defined")
        live.update(statement.defines)
        live.difference_update(statement.names if isinstance(statement, Free) else ())
    return program

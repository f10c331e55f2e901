"""The host IR: a list of statements on named Python values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshfuse.graph.ir import Origin, Role, Shape, TensorType
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.ops.loop import Chunks
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.ir import Launchable
from meshfuse.kernel.scalars import Buffer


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


WAIT_TENSOR = Op(("_c10d_functional", "wait_tensor", "default"))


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
class Reuse(Allocate):
    """Takes the memory of `source`."""

    source: str
    may_be_shared: bool  # then each call checks, and allocates if someone else has that memory too

    @property
    def reads(self) -> list[str]:
        return [self.source]


@dataclass(frozen=True)
class Launch(Statement):
    kernel: int  # in `HostProgram.kernels`
    sizes: tuple[Size, ...]
    arguments: tuple[Pointer | Number, ...]
    origins: tuple[Origin, ...]
    # Earlier launches that it reads from, counted from 0, and why they are apart.
    boundaries: tuple[tuple[int, str], ...]
    overwrites: bool = False  # it writes to a tensor that had a value before

    @property
    def reads(self) -> list[str]:
        return [argument.name for argument in self.arguments]


@dataclass(frozen=True)
class Call(Statement):
    name: str
    target: Op | Any
    args: tuple[Any, ...]  # may hold `Ref`s and sizes at any depth
    kwargs: Mapping[str, Any]
    operands: tuple[Ref, ...]
    origin: Origin
    role: Role
    overwrites: bool = False
    fresh: TensorType | None = None  # of its result, if that is one dense tensor in new memory
    new_results: tuple[tuple[tuple[int, ...], TensorType], ...] = ()  # all that it allocates, each with its path

    @property
    def reads(self) -> list[str]:
        return [operand.name for operand in self.operands]

    @property
    def defines(self) -> list[str]:
        return [self.name]

    @property
    def is_wait(self) -> bool:
        return self.target == WAIT_TENSOR

    @property
    def starts_a_collective(self) -> bool:
        """Whether it is a functional collective that PyTorch runs. Its results are in flight until a `wait_tensor`."""
        return isinstance(self.target, Op) and "c10d_functional" in self.target.path[0] and not self.is_wait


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
    waits: bool = False  # the result is in flight, so a copy must wait for it first

    @property
    def reads(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Communicate(Statement):
    """Starts a collective, or with no `work` to wait for runs it to its end.

    It fills `results`, which exist already. Those of a fused all-reduce are new: they are views of the transport's
    memory, or copies if they must outlast the next collective.
    """

    collective: Collective
    operands: tuple[Ref, ...]
    results: tuple[str, ...]
    work: str | None
    nbytes: Size
    origin: Origin
    copies: bool = False

    @property
    def reads(self) -> list[str]:
        return [*(operand.name for operand in self.operands), *(() if self.collective.is_fused else self.results)]

    @property
    def defines(self) -> list[str]:
        return list(self.results) if self.collective.is_fused else [self.work] if self.work else []


@dataclass(frozen=True)
class Wait(Statement):
    """Until here a collective may use its tensors, so they count as read."""

    work: str
    operands: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return [self.work, *self.operands, *self.results]


@dataclass(frozen=True)
class Loop(Statement):
    """Runs `body` for each chunk. With two workers on a GPU it forks their streams first, and joins them last."""

    body: HostProgram  # it launches the outer program's kernels, and sees its sizes
    arguments: tuple[Ref, ...]  # the body's, as one chunk's views
    chunks: Chunks
    device: torch.device
    origin: Origin

    @property
    def reads(self) -> list[str]:
        return [argument.name for argument in self.arguments]


@dataclass(frozen=True)
class Function(Statement):
    """Defines a body of control flow, for the call that follows to run."""

    name: str
    body: HostProgram  # it launches the outer program's kernels, and sees its sizes

    @property
    def defines(self) -> list[str]:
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
    kernel: Launchable
    device: torch.device
    members: tuple[tuple[int, ...], ...] = ()  # the sizes of each, if one launch serves a batch of argument lists
    settled: frozenset[Buffer] = frozenset()  # it may load these before the launch ahead of it has ended


@dataclass(frozen=True)
class HostProgram:
    arguments: tuple[str, ...]
    constants: Mapping[str, Any]
    kernels: tuple[NamedKernel, ...]
    statements: tuple[Statement, ...]
    donated: frozenset[str] = frozenset()  # arguments that were made only to be saved for this backward pass


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, those inside loops and functions included."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop | Function):
            yield from walk(statement.body.statements)


def in_every_block(transform: Callable[[HostProgram], HostProgram], program: HostProgram) -> HostProgram:
    """Applies a pass to the body of each loop and function, and to the program around them."""
    statements = (
        replace(s, body=in_every_block(transform, s.body)) if isinstance(s, Loop | Function) else s
        for s in program.statements
    )
    return transform(replace(program, statements=tuple(statements)))


def with_each_launch(change: Callable[[Launch], Launch], program: HostProgram) -> HostProgram:
    def in_block(block: HostProgram) -> HostProgram:
        return replace(block, statements=tuple(change(s) if isinstance(s, Launch) else s for s in block.statements))

    return in_every_block(in_block, program)


def without_unused_kernels(program: HostProgram) -> HostProgram:
    used = dict.fromkeys(statement.kernel for statement in walk(program.statements) if isinstance(statement, Launch))
    numbers = {old: new for new, old in enumerate(used)}
    renumbered = with_each_launch(lambda launch: replace(launch, kernel=numbers[launch.kernel]), program)
    return replace(renumbered, kernels=tuple(program.kernels[old] for old in used))


class InFlight:
    """Follows a block's statements, and knows which values a collective is still to fill."""

    def __init__(self) -> None:
        self._ours: set[str] = set()
        self._pytorchs: set[str] = set()

    def follow(self, statement: Statement) -> None:
        match statement:
            case Communicate(work=str(), results=results):
                self._ours.update(results)
            case Wait(results=results):
                self._ours.difference_update(results)
            case Call(is_wait=True):
                self._pytorchs.difference_update(statement.reads)
            case Call(name, starts_a_collective=True):
                self._pytorchs.add(name)
            case Take(name, source) if source in self._pytorchs:
                self._pytorchs.add(name)

    def read_by(self, statement: Statement) -> list[str]:
        """Those whose elements it would read too early. PyTorch's may be handed on, as the traced program does."""
        if isinstance(statement, Wait | BindSize):
            return []
        hands_on = isinstance(statement, Call | Take | Return) or (isinstance(statement, Restride) and statement.waits)
        return sorted((self._ours if hands_on else self._ours | self._pytorchs).intersection(statement.reads))


def verify(program: HostProgram) -> HostProgram:
    live, in_flight = {*program.arguments, *program.constants}, InFlight()
    for statement in program.statements:
        if missing := set(statement.reads) - live:
            raise AssertionError(f"{statement} uses {sorted(missing)}, which are freed or not yet defined")
        if early := in_flight.read_by(statement):
            raise AssertionError(f"{statement} uses {early}, which a collective is still to fill")
        if isinstance(statement, Loop | Function):
            verify(statement.body)
        in_flight.follow(statement)
        live.update(statement.defines)
        live.difference_update(statement.names if isinstance(statement, Free) else ())
    return program

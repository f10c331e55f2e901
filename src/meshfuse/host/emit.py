"""A host program as Python source."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.collectives.channel import channel_for
from meshfuse.graph.ir import Shape
from meshfuse.graph.symbolic import Expr, hint, product
from meshfuse.host.ir import (
    WAIT_TENSOR,
    Allocate,
    BindSize,
    Call,
    Communicate,
    Free,
    Function,
    HostProgram,
    Launch,
    Loop,
    Number,
    Op,
    Pointer,
    Ref,
    Restride,
    Return,
    Reuse,
    Statement,
    Take,
    Wait,
    walk,
)
from meshfuse.runtime import namespace

# torch's own bindings take `out=`, and half the time of a call through the op registry.
_BINDINGS = {
    f"aten.{name}.{overload}": f"torch.{name}"
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("default", "dtype")
}


@dataclass(frozen=True)
class Emitted:
    source: str  # defines run(arguments)
    names: dict[str, Any]  # its globals, but for the kernels


def kernel_variable(program: HostProgram, number: int) -> str:
    return f"{program.kernels[number].name}_{number}"


def emit(program: HostProgram) -> Emitted:
    return _Emitter(program).emit()


def _tuple(sizes: Shape) -> str:
    return repr(tuple(sizes))


class _Emitter:
    def __init__(self, program: HostProgram) -> None:
        self.program = program
        self.names: dict[str, Any] = {**namespace.NAMES, **program.constants}
        self.ops: dict[Op, str] = {}
        devices = (statement.type.device for statement in walk(program.statements) if isinstance(statement, Allocate))
        self.gpu = next((device.index for device in devices if device.type == "cuda"), None)

    def emit(self) -> Emitted:
        body = []
        if self.gpu is not None and torch.cuda.device_count() > 1:
            body += [f"if current_device() != {self.gpu}:", f"    return on_device({self.gpu}, run, arguments)"]
        if self.program.arguments:
            body += [f"{', '.join(self.program.arguments)}, = arguments", "arguments.clear()"]
        body += [line for statement in self.program.statements for line in self.lines(statement)]
        return Emitted("def run(arguments):\n" + "".join(f"    {line}\n" for line in body), self.names)

    def lines(self, statement: Statement) -> Iterator[str]:
        match statement:
            case BindSize(symbol, source):
                yield f"{symbol} = {source}"
            case Reuse(name, type, strides, source, may_be_shared=False):
                yield f"{name} = view({source}, {_tuple(type.shape)}, {_tuple(strides)}, 0)"
            case Reuse(name, type, strides, source):
                yield f"{source} = {source}.detach()"  # whoever has the first object now counts as a user of its memory
                reused = f"view({source}, {_tuple(type.shape)}, {_tuple(strides)}, 0)"
                yield f"{name} = {reused} if is_spare({source}) else {self.allocation(statement)}"
            case Allocate(name):
                yield f"{name} = {self.allocation(statement)}"
            case Launch(kernel, sizes, arguments):
                launcher = f"{kernel_variable(self.program, kernel)}[{_tuple(sizes)}]"
                yield f"{launcher}({', '.join(map(self.value, arguments))})"
            case Call(name, target, args, kwargs):
                listed = [*map(self.value, args), *(self.keyword(key, value) for key, value in kwargs.items())]
                yield f"{name} = {self.function(target)}({', '.join(listed)})"
            case Take(name, source, path):
                yield f"{name} = {source}" + "".join(f"[{step}]" for step in path)
            case Restride(name, strides, waits):
                source = f"{self.function(WAIT_TENSOR)}({name})" if waits else name
                yield f"if {name}.stride() != {_tuple(strides)}: {name} = restrided({source}, {_tuple(strides)})"
            case Communicate():
                yield self.communication(statement)
            case Wait(work):
                yield f"{work}.wait()"
            case Loop():
                yield from self.loop(statement)
            case Function(name, body):
                self.names.update(body.constants)
                yield f"def {name}({', '.join(body.arguments)}):"
                yield from (f"    {line}" for inner in body.statements for line in self.lines(inner))
            case Free(names):
                yield f"del {', '.join(names)}"
            case Return(values):
                yield f"return [{', '.join(self.results(values))}]"

    def results(self, values: Sequence[Any]) -> Iterator[str]:
        """A view of memory that the caller can also reach another way must count the writes made that way."""
        names = [value.name for value in values if isinstance(value, Ref)]
        for value in values:
            match value:
                case Ref(name, (shape, strides, offset)) if name in self.program.arguments or names.count(name) > 1:
                    yield f"alias({name}, {_tuple(shape)}, {_tuple(strides)}, {offset})"
                case _:
                    yield self.value(value)

    def communication(self, statement: Communicate) -> str:
        channel = self.constant(channel_for(statement.collective), statement.collective.kind)
        operands = [self.value(operand) for operand in statement.operands]
        if statement.collective.is_fused:
            method = "show_copies" if statement.copies else "show"
            return f"{', '.join(statement.results)} = {channel}.{method}({operands[0]})"
        tensors = ", ".join([*statement.results, *operands])
        return f"{statement.work} = {channel}.start({tensors})" if statement.work else f"{channel}.run({tensors})"

    def loop(self, loop: Loop) -> Iterator[str]:
        """The body is a generator: see `runtime/workers.py`."""
        body = [f"{name} = {self.value(view)}" for name, view in zip(loop.body.arguments, loop.arguments)]
        *statements, _ = loop.body.statements  # it returns nothing
        chunks = loop.chunks
        pauses = (
            _pauses_of_a_stage(statements)
            if chunks.lag
            else [n for n, s in enumerate(statements) if isinstance(s, Wait)]
        )
        for number, statement in enumerate(statements):
            body += ["yield"] * pauses.count(number) + list(self.lines(statement))
        function = f"chunk{chunks.depth or ''}"
        yield f"def {function}({', '.join(map(str, chunks.symbols))}):"
        yield from (f"    {line}" for line in body + ["yield"] * ("yield" not in body))
        if chunks.depth:
            yield f"yield from in_turn({function}, {chunks.extent}, {chunks.most})"
        elif chunks.lag:
            yield f"one_forward_one_backward({function}, {chunks.extent}, {chunks.most}, {chunks.lag})"
        elif chunks.workers == 1:
            yield f"for_chunks({function}, {chunks.extent}, {chunks.most})"
        else:
            gpu = f", gpu={loop.device.index}" if loop.device.type == "cuda" else ""
            yield f"overlap_chunks({function}, {chunks.extent}, {chunks.most}{gpu})"

    def allocation(self, statement: Allocate) -> str:
        type = statement.type
        layout = f"{_tuple(type.shape)}, {_tuple(statement.strides)}"
        if type.device.type == "cuda" and type.device.index == self.gpu:
            return f"empty_cuda({layout}, {type.dtype})"
        if type.device.type != "cpu":
            return f"torch.empty_strided({layout}, dtype={type.dtype}, device={self.value(type.device)})"
        elements = product(type.shape)
        is_small = (
            hint(elements) * type.dtype.itemsize * (1 if isinstance(elements, int) else 64) < namespace.LARGE_ALLOCATION
        )
        return f"{'empty_cpu' if is_small else 'empty_in_huge_pages'}({layout}, {type.dtype})"

    def keyword(self, key: str, value: Any) -> str:
        return (
            f"{key}={self.value(value)}"
            if key.isidentifier() and key != "from"
            else f"**{{{key!r}: {self.value(value)}}}"
        )

    def function(self, target: Any) -> str:
        if not isinstance(target, Op):
            return self.constant(target)
        if target not in self.ops:
            op = functools.reduce(getattr, target.path, torch.ops)
            label = target.path[1] if target.path[1].isidentifier() else "op"
            self.ops[target] = _BINDINGS.get(str(target)) or self.constant(op, label)
        return self.ops[target]

    def constant(self, value: Any, label: str = "constant") -> str:
        name = f"{label}_{len(self.names)}"
        self.names[name] = value
        return name

    def value(self, value: Any) -> str:
        match value:
            case Ref(name, None) | Number(name, None):
                return name
            case Ref(name, (shape, strides, offset)):
                return f"view({name}, {_tuple(shape)}, {_tuple(strides)}, {offset})"
            case Number(name, start):
                return f"view({name}, (), (), {start}).item()"
            case Pointer(name, start, dtype):
                return f"{name}.data_ptr()" + (f" + {start * dtype.itemsize}" if start != 0 else "")
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case tuple():
                return f"({''.join(self.value(element) + ', ' for element in value)})"
            case dict():
                return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value)
        is_literal = value is None or type(value) in (bool, int, float, str) or isinstance(value, Expr)
        return repr(value) if is_literal else self.constant(value)


def _pauses_of_a_stage(statements: Sequence[Statement]) -> list[int]:
    """Before its first send to the next stage, before its first receive from that stage, and after the last."""
    sends, receives = [], []
    for number, statement in enumerate(statements):
        if isinstance(statement, Communicate) and (how := statement.collective.microbatched):
            sends += [number] * (how.is_forward and bool(statement.collective.receivers))
            receives += [number] * (not how.is_forward and bool(statement.collective.senders))
    return [sends[0], receives[0], receives[-1] + 1]

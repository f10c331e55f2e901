"""Traces a function once for all the targets that it is checked on, and compiles that trace anew for each."""

import contextlib
import functools
import types
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten

import meshfuse
from meshfuse.frontend.calling import compiled_graph


class _Recompilable:
    """Stands in for a program."""

    def __init__(self, *args, **options):
        self._compile = functools.partial(_compile_graph, *args, **options)
        self.recompile()

    def recompile(self):
        self._program = self._compile()

    def run(self, arguments):
        return self._program.run(arguments)

    def __getattr__(self, name):
        return getattr(self._program, name)


@dataclass
class Trace:
    jitted: object
    compilation: object = None
    programs: list = field(default_factory=list)


_compile_graph = compiled_graph.compile_graph
_traces = {}


@contextlib.contextmanager
def trace_of(function, arguments, device):
    """The trace of an equal function on arguments of the same kinds, compiled for today's target. Or else a new one."""
    leaves, structure = tree_flatten(arguments)
    key = _identity(function), device, str(structure), *map(_kind, leaves)
    trace = _traces.pop(key, None) or Trace(meshfuse.jit(function))
    for program in trace.programs:
        program.recompile()

    def recompilable(*args, **options):
        trace.programs.append(_Recompilable(*args, **options))
        return trace.programs[-1]

    with mock.patch.object(compiled_graph, "compile_graph", recompilable):
        yield trace
    _traces[key] = trace


def forget_traces():
    _traces.clear()


def _kind(argument):
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.storage_offset(), argument.dtype, argument.requires_grad
    return _identity(argument)


def _identity(value):
    """Equal for a function that a test defines again with the same constants."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, *(_identity(x) for x in [*cells, *(value.__defaults__ or ())] if x is not value)
    if isinstance(value, bool | int | float | str | torch.dtype | None):
        return repr(value)
    return tuple(map(_identity, value)) if type(value) is tuple else _Same(value)


class _Same:
    def __init__(self, value):
        self.value = value

    def __hash__(self):
        return id(self.value)

    def __eq__(self, other):
        return isinstance(other, _Same) and self.value is other.value

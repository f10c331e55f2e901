"""Pickling bytecode, guards and the globals that Dynamo installs.

An object of the user's is never written, only its number among those that the entry's checks have described.
"""

import enum
import functools
import io
import marshal
import operator
import pickle
import sys
import types
import weakref
from typing import Any

from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import DefaultsSource
from torch._dynamo.symbolic_convert import _import_module
from torch.distributed.device_mesh import DeviceMesh

from meshfuse.frontend.calling.code_facts import closure_of
from meshfuse.frontend.jit.kept.descriptions import LITERALS, Descriptions
from meshfuse.frontend.jit.kept.watching import NotKept, WatchedTrace
from meshfuse.frontend.torch_internals import root_mesh
from meshfuse.frontend.tracing.dynamo import never_trace

_PACKAGES = ("torch", "meshfuse")
_PACKAGES_OF_PLAIN_DATA = ("torch._dynamo", "torch._guards", "torch.distributed.tensor.placement_types", "meshfuse")
_PLAIN_DATA: tuple[Any, ...] = (*LITERALS, slice, functools.partial, enum.Enum)
_NEVER_NUMBERED = frozenset((tuple, bool, types.NoneType))


class Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, descriptions: Descriptions, trace: WatchedTrace) -> None:
        super().__init__(file)
        self._numbers, self._trace = descriptions.numbers, trace

    def persistent_id(self, value: Any) -> int | str | None:
        kind = type(value)
        if kind is str:  # each load gives Dynamo's globals new names, since this process has counters of its own
            return f"={value}" if value in self._trace.installed else None
        if kind is int and value in self._numbers:
            raise NotKept("it depends on an object's address")
        return None if kind in _NEVER_NUMBERED else self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DefaultsSource):  # torch 2.11 cannot load its own pickle of one
            return DefaultsSource, (value.base, value.idx_key, value.is_kw)
        if isinstance(value, types.CodeType):
            if id(value) in self._trace.resumes:
                return _resume_code, self._trace.resumes[id(value)]
            bare = marshal.dumps(value.replace(co_consts=(), co_names=()))
            return _code, (bare, value.co_consts, value.co_names)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return module_named, (value.__name__,)
        if isinstance(value, weakref.ref) and id(value()) in self._numbers:
            return _weak_reference, (value(),)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, type):  # a named tuple's `_make`
            return getattr, (value.__self__, value.__name__)
        if isinstance(value, DeviceMesh) and self._is_a_slice(value):
            return operator.getitem, (root_mesh(value), value.mesh_dim_names)
        if isinstance(value, types.FunctionType) and (reduced := self._resume_function(value)):
            return reduced
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            package = (value.__module__ or "").partition(".")[0]
            if package in _PACKAGES or package in sys.stdlib_module_names:
                return NotImplemented
        elif isinstance(value, _PLAIN_DATA) or type(value).__module__.startswith(_PACKAGES_OF_PLAIN_DATA):
            return NotImplemented
        raise NotKept(f"it holds a {type(value).__name__} that another process could not find")

    def _is_a_slice(self, mesh: DeviceMesh) -> bool:
        """Whether it is `whole["name"]`, of a whole that was read."""
        whole, names = root_mesh(mesh), mesh.mesh_dim_names
        return id(whole) in self._numbers and names is not None and whole[names] == mesh

    def _resume_function(self, function: types.FunctionType) -> Any:
        """What runs after a graph break. If that has a closure, Dynamo installs a function that makes it."""
        if id(function.__code__) in self._trace.resumes and id(function.__globals__) in self._numbers:
            return _function, (function.__code__, function.__globals__, function.__name__)
        if function.__qualname__.endswith("<locals>._make_fn") and function.__module__.startswith("torch._dynamo"):
            code, scope, name = operator.itemgetter("code", "f_globals", "name")(closure_of(function))
            if id(code) in self._trace.resumes and id(scope) in self._numbers:
                return _function_maker, (code, scope, name)
        return None


class Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, descriptions: Descriptions, suffix: str) -> None:
        """`suffix` goes on the name of each global that Dynamo installed."""
        super().__init__(file)
        self._objects, self._suffix = descriptions.objects, suffix

    def persistent_load(self, reference: int | str) -> Any:
        return self._objects[reference] if isinstance(reference, int) else reference[1:] + self._suffix


def module_named(name: str) -> types.ModuleType:
    module = _import_module(name)
    if sys.modules.get(name) is not module:
        raise NotKept(f"the module {name} has been replaced")
    return module


def _code(bare: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants, co_names=names)


def _resume_code(*arguments: Any) -> types.CodeType:
    """Dynamo makes it again, since it needs its own notes on that code to trace it."""
    return ContinueExecutionCache.lookup(*arguments)


def _weak_reference(target: Any) -> weakref.ref[Any]:
    return weakref.ref(target)


def _function(code: types.CodeType, scope: dict[str, Any], name: str, closure: Any = None) -> types.FunctionType:
    return types.FunctionType(code, scope, name, None, closure)


never_trace(_function.__code__)  # loaded bytecode calls it


def _function_maker(code: types.CodeType, scope: dict[str, Any], name: str) -> Any:
    return functools.partial(_function, code, scope, name)

"""Objects, in terms that are the same in every process.

Dynamo takes it that a class or a function stays as it is. Between processes it may be edited, so a description holds
all of a class's members, and all that a function carries with it.
"""

import abc
import builtins
import collections
import dataclasses
import enum
import functools
import re
import sys
import types
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from meshfuse.frontend.calling.code_facts import closure_of, code_facts, digest, names_in, with_inner_code
from meshfuse.frontend.jit.kept.watching import NotKept
from meshfuse.frontend.mesh.meshes import ranks_of
from meshfuse.frontend.torch_internals import HigherOrderOperator, OpOverload, OpOverloadPacket, root_mesh

LITERALS = frozenset(
    (
        *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, types.NotImplementedType),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    )
)
_NATIVE = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_NAMED = (OpOverload, OpOverloadPacket, HigherOrderOperator, Placement, torch.Stream, torch._C.DispatchKeySet)
_MODULES_OF_VALUES = ("typing", "typing_extensions", "datetime", "decimal", "fractions")
_CONTAINERS: tuple[Any, ...] = (tuple, list, set, frozenset, dict, types.MappingProxyType, type({}.keys()))
# Notes that are written when they are first asked for, or that hold an address or a count.
_PASSING_MEMBERS = frozenset(
    (
        *("__slotnames__", "__annotations__", "_abc_impl"),
        *("__dynamo_disable", "_torchdynamo_wrapper_id", "_autograd_function_id"),
    )
)
# A longer list or dictionary may be a whole data set. What a trace reads of one has guards of its own.
_MOST_HELD_ITEMS = 256
_IMMUTABLE_TYPE_FLAG = 1 << 8


class Descriptions:
    """Numbers objects as it meets them, so that descriptions also say which are the same object.

    Two processes that get equal descriptions, in the same order, have given the same numbers to their own objects.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by identity
        self.covered_code: set[int] = set()  # the identities of all code that a description holds
        self._described: set[int] = set()

    def number(self, value: Any) -> int:
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self.numbers[id(value)]

    def outline(self, value: Any) -> Any:
        """Of a value whose contents have guards of their own, where the trace read them."""
        kind = type(value)
        if kind in (tuple, list, dict):
            return kind.__name__, None if kind is tuple else self.number(value)
        if kind is collections.OrderedDict:  # Dynamo counts hooks without a guard
            return kind.__name__, self.number(value), len(value)
        if isinstance(value, _CONTAINERS):
            return self._once(kind), _attribute_names(value)
        if isinstance(value, torch.Tensor) or not _is_plain_object(value):
            return self.held(value)
        return self.held(value), _attribute_names(value)

    def whole(self, value: Any) -> Any:
        """Of a value that the trace may have taken for a constant."""
        if isinstance(value, _CONTAINERS):
            return self._container(value, self.whole)
        if not _is_plain_object(value) or isinstance(value, torch.Tensor | nn.Module) or type(value) is object:
            return self.outline(value)
        if not hasattr(value, "__dict__") or not _is_written_in_python(type(value)):
            raise NotKept(f"it depends on a {type(value).__name__}, whose contents cannot be compared")
        return self.outline(value), self._members(vars(value))

    def key(self, value: Any) -> Any:
        """Of a dictionary's key. A class among many is not looked into: one that was used has a guard of its own."""
        if isinstance(value, type):
            return self.number(value), value.__module__, value.__qualname__
        return self.whole(value)

    def held(self, value: Any) -> Any:
        """Of a value in a class or a function, where a trace may read it without a guard."""
        if type(value) in LITERALS:
            return value if type(value) is str else (repr(value),)
        if isinstance(value, _CONTAINERS):
            is_left_out = len(value) > _MOST_HELD_ITEMS and not isinstance(value, tuple | frozenset)
            return self._once(type(value)) if is_left_out else self._container(value, self.held)
        if isinstance(value, slice):
            return "slice", self.held((value.start, value.stop, value.step))
        if isinstance(value, types.MethodType):
            return "method", self.held(value.__func__), self.held(value.__self__)
        if isinstance(value, _NATIVE):
            return self._native(value)
        if isinstance(value, _NAMED) or _is_known_by_its_text(value):
            self.number(value)
            return type(value).__name__, str(value) if isinstance(value, OpOverloadPacket) else _text(value)
        return self._once(value)

    def _container(self, container: Any, describe: Any) -> Any:
        kind = self._once(type(container))
        if isinstance(container, set | frozenset):  # its order, and so the numbers, would differ between processes
            return kind, sorted(map(_name_of, container))
        if isinstance(container, tuple):
            return kind, [*map(describe, container)]
        if id(container) in self._described and describe == self.held:  # it may hold itself
            return self.number(container)
        self._described.add(id(container))
        if isinstance(container, dict | types.MappingProxyType):
            return self.number(container), kind, [(self.held(key), describe(x)) for key, x in container.items()]
        return self.number(container), kind, [*map(describe, container)]

    def _native(self, function: Any) -> Any:
        owner = getattr(function, "__self__", None)
        is_bound = owner is not None and not isinstance(owner, types.ModuleType) and type(owner).__name__ != "PyCapsule"
        module = getattr(function, "__module__", None)
        return module, _version_of(module), function.__name__, self.held(owner) if is_bound else function.__qualname__

    def _once(self, value: Any) -> Any:
        number = self.number(value)
        if id(value) in self._described:
            return number
        self._described.add(id(value))
        return number, digest(self._contents(value))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, types.ModuleType):
            return value.__name__, _version_of(value.__name__)
        return self._once(type(value)), self._state(value)

    def _state(self, value: Any) -> Any:
        """What a trace may read of an object without a guard. For most, that is nothing."""
        match value:
            case property():
                return self.held((value.fget, value.fset, value.fdel))
            case staticmethod() | classmethod():
                return self.held(value.__func__)
            case functools.partial():
                return self.held((value.func, value.args, value.keywords))
            case weakref.ref():
                return self.held(value())
            case enum.Enum():
                return value._name_, self.held(value._value_), self._members(vars(value))
            case int() | float() | str():
                return next(base.__repr__(value) for base in (int, float, str) if isinstance(value, base))
            case DeviceMesh():
                return self._mesh(value)
            case dist.ProcessGroup():
                return value.group_name, dist.get_process_group_ranks(value)
            case nn.Module() | torch.Tensor():
                return None
        if _is_frozen(value):
            return self._members({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if callable(value) or hasattr(type(value), "__get__"):
            return self._members(getattr(value, "__dict__", {}))
        return None

    def _class(self, kind: type) -> Any:
        name = kind.__module__, kind.__qualname__, _version_of(kind.__module__)
        if kind.__flags__ & _IMMUTABLE_TYPE_FLAG:
            return name
        bases = [*map(self._once, (type(kind), *kind.__mro__[1:]))]
        return name, bases, self._members(vars(kind)), _registered_with(kind)

    def _members(self, members: Any) -> Any:
        names = sorted(name for name in members if isinstance(name, str) and name not in _PASSING_MEMBERS)
        return [(name, self.held(members[name])) for name in names]

    def _function(self, function: types.FunctionType) -> Any:
        scope = function.__globals__
        module = scope.get("__name__")
        is_modules_own = getattr(sys.modules.get(module or ""), "__dict__", None) is scope
        return (
            (function.__name__, function.__qualname__, self._code(function.__code__)),
            (module, _version_of(module), is_modules_own, self.number(scope)),
            hidden_builtins(function.__code__, scope),
            self.held((function.__defaults__, function.__kwdefaults__)),
            [(name, self.held(value)) for name, value in closure_of(function).items()],
            self._members(vars(function)),
        )

    def _code(self, code: types.CodeType) -> Any:
        self.number(code)
        self.covered_code.update(map(id, with_inner_code(code)))
        return code_facts(code)

    def _mesh(self, mesh: DeviceMesh) -> Any:
        has_groups = mesh.get_coordinate() is not None
        groups = [group.group_name for group in mesh.get_all_groups()] if has_groups else None
        return mesh.device_type, mesh.shape, ranks_of(mesh), mesh.mesh_dim_names, groups, self._once(root_mesh(mesh))


def hidden_builtins(code: types.CodeType, scope: dict[str, Any]) -> list[str]:
    """Dynamo guards the builtin `abs`, but not that there is no global of that name."""
    return [name for name in names_in(code) if name in scope and name in vars(builtins)]


def _registered_with(kind: type) -> list[str]:
    """The user's classes that count as its subclasses without inheriting from it."""
    references = abc._get_dump(kind)[0] if isinstance(kind, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    registered = filter(None, (reference() for reference in references))
    return sorted(_name_of(each) for each in registered if not _is_a_library(each.__module__))


def _is_plain_object(value: Any) -> bool:
    """Whether `held` leaves out its attributes."""
    described = (*_NATIVE, *_NAMED, slice, type, enum.Enum, int, float, str, DeviceMesh, dist.ProcessGroup)
    wrappers = (types.FunctionType, types.MethodType, types.CodeType, types.ModuleType, functools.partial, weakref.ref)
    descriptors = (property, staticmethod, classmethod, functools._lru_cache_wrapper)
    if type(value) in LITERALS or isinstance(value, described + wrappers + descriptors):
        return False
    return not _is_known_by_its_text(value) and not _is_frozen(value)


def _is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen  # type: ignore[union-attr]


def _is_written_in_python(kind: type) -> bool:
    return kind is types.SimpleNamespace or not any(base.__flags__ & _IMMUTABLE_TYPE_FLAG for base in kind.__mro__[:-1])


def _is_known_by_its_text(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, re.Pattern | types.UnionType | types.GenericAlias):
        return True
    if kind.__module__.partition(".")[0] == "numpy":
        return kind.__name__ == "ufunc" or any(base.__name__ in ("generic", "dtype") for base in kind.__mro__)
    return kind.__module__ in _MODULES_OF_VALUES and not isinstance(value, type)


def _text(value: Any) -> Any:
    if isinstance(value, re.Pattern):  # its repr is cut short
        return value.pattern, value.flags
    return value.name() if isinstance(value, HigherOrderOperator) else repr(value)


def _name_of(member: Any) -> str:
    """Of a set's member. An object with only an address to its name matches in no other process."""
    if isinstance(member, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{member.__module__}.{member.__qualname__}"
    return object.__repr__(member) if isinstance(member, torch.Tensor) else repr(member)


def _attribute_names(value: Any) -> list[str] | None:
    """Dynamo does not always guard that an attribute is absent, or that none hides a method."""
    attributes = getattr(value, "__dict__", None)
    return None if attributes is None else sorted(map(str, attributes))


def _is_a_library(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or _version_of(module) is not None


def _version_of(module: Any) -> str | None:
    package = sys.modules.get(module.partition(".")[0]) if isinstance(module, str) else None
    version = getattr(package, "__version__", None)
    return str(version) if version else None

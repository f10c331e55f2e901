"""Finding the tensors of a call, and writing the code that checks and fetches them in later calls."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.jit.failures import reject_hidden_tensors
from meshfuse.frontend.jit.module import JitModule
from meshfuse.frontend.jit.source import Source
from meshfuse.frontend.mesh.meshes import Location
from meshfuse.frontend.torch_internals import FakeTensor, local_tensor, pytree_node

_KNOWN_TYPES = (torch.Tensor, nn.Parameter, FakeTensor, DTensor)


@dataclass(frozen=True)
class Input:
    tensor: torch.Tensor
    label: str  # as the user would write it
    variable: str  # in the generated code
    is_static: bool  # likely to be the same tensor in every call
    location: Location | None  # of a DTensor

    @property
    def local(self) -> torch.Tensor:
        """The tensor that has the memory."""
        return local_tensor(self.tensor) if isinstance(self.tensor, DTensor) else self.tensor


class Inputs:
    """Everything that one call depends on: its arguments, the state of its modules, and the tensors it captures."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.source = Source()
        self.tensors: list[Input] = []  # each once, however often it was passed
        self.modules: dict[int, nn.Module] = {}
        self.objects: dict[str, Any] = {}  # arguments that we cannot look inside
        self.facts: dict[str, str] = {}  # by label, to tell the user which argument forced a retrace
        self._by_identity: dict[int, Input] = {}
        self._captured: set[int] = set()
        self._gradients_read: set[int] = set()

        self.source.require(f"len(args) == {len(args)}")
        for value, label, variable in zip(args, _labels(function, len(args)), self.source.unpack("args", len(args))):
            self._read(value, label, variable)
        if kwargs:
            self._read_dict(kwargs, "kwargs", label_of=str)
        else:
            self.source.require("not kwargs")
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            self.add_module(owner, "self")

    def add_module(self, module: nn.Module, label: str) -> None:
        if id(module) in self.modules:
            return
        self.modules[id(module)] = module
        if isinstance(module, JitModule):
            self.add_module(module.__wrapped__, label)
            return
        source, state = self.source, vars(module)
        state_name = source.refer_to(state)
        source.require(f"{state_name}['training'] is {source.refer_to(module.training)}")
        for kind in ("_parameters", "_buffers"):
            for name, tensor in state[kind].items():
                variable = source.assign(f"{state_name}[{kind!r}].get({source.refer_to(name)})")
                self._read_optional(tensor, f"{label}.{name}", variable, is_static=True)
        source.require(f"len({state_name}['_modules']) == {len(state['_modules'])}")
        for name, child in state["_modules"].items():
            source.require(f"{state_name}['_modules'].get({source.refer_to(name)}) is {source.refer_to(child)}")
            if child is not None:
                self.add_module(child, f"{label}.{name}")

    def add_captured(self, tensor: torch.Tensor) -> None:
        """It may be an argument of this call as well, and then the trace holds only for calls where it is."""
        if id(tensor) in self._captured:
            return
        self._captured.add(id(tensor))
        label = f"captured tensor {len(self.tensors)}"
        self._read_tensor(tensor, label, self.source.refer_to(tensor), is_static=True)

    def add_gradient_of(self, tensor: torch.Tensor) -> None:
        owner = self._by_identity.get(id(tensor))
        if owner and id(tensor) not in self._gradients_read:
            self._gradients_read.add(id(tensor))
            variable = self.source.assign(f"getattr({owner.variable}, 'grad', None)")
            self._read_optional(tensor.grad, f"{owner.label}.grad", variable, is_static=False)

    def _read(self, value: Any, label: str, variable: str) -> None:
        source = self.source
        if isinstance(value, torch.Tensor):
            self._read_tensor(value, label, variable, is_static=isinstance(value, nn.Parameter))
            return
        source.require(f"type({variable}) is {source.refer_to(type(value))}")
        if isinstance(value, nn.Module):
            source.require(f"{variable} is {source.refer_to(value)}")
            self.add_module(value, label)
        elif type(value) is dict:
            self.facts[label] = repr(list(value))
            self._read_dict(value, variable, label_of=lambda key: f"{label}[{key!r}]")
        elif isinstance(value, (tuple, list)) and pytree_node(value):
            self._read_sequence(value, label, variable)
        elif node := pytree_node(value):
            children, context = node.flatten_fn(value)
            children_name, context_name = source.unpack(f"{source.refer_to(node.flatten_fn)}({variable})", 2)
            source.require(f"{context_name} == {source.refer_to(context)}")
            self._read_sequence(children, label, children_name)
        else:
            self._read_constant(value, label, variable)

    def _read_sequence(self, values: Any, label: str, variable: str) -> None:
        self.facts[label] = f"{len(values)} items"
        self.source.require(f"len({variable}) == {len(values)}")
        for index, (value, name) in enumerate(zip(values, self.source.unpack(variable, len(values)))):
            self._read(value, f"{label}[{index}]", name)

    def _read_dict(self, values: dict[Any, Any], variable: str, label_of: Callable[[Any], str]) -> None:
        self.source.require(f"tuple({variable}) == {self.source.refer_to(tuple(values))}")
        for (key, value), name in zip(values.items(), self.source.unpack(f"{variable}.values()", len(values))):
            self._read(value, label_of(key), name)

    def _read_optional(self, tensor: torch.Tensor | None, label: str, variable: str, is_static: bool) -> None:
        if tensor is None:
            self.source.require(f"{variable} is None")
        else:
            self._read_tensor(tensor, label, variable, is_static)

    def _read_tensor(self, tensor: torch.Tensor, label: str, variable: str, is_static: bool) -> None:
        """Sizes and types are left to one check of all the tensors together, which also finds them distinct."""
        if earlier := self._by_identity.get(id(tensor)):
            self.source.require(f"{variable} is {earlier.variable}")
            return
        _reject_unusual(tensor, label)
        self.facts[label] = f"{tensor.dtype}{list(tensor.shape)} with strides {tensor.stride()}"
        location = None
        if isinstance(tensor, DTensor):
            location = Location.checked(tensor, tensor.device_mesh, tensor.placements, f"`{label}`")
            self.facts[label] += f" and placements {list(tensor.placements)}"
        self._by_identity[id(tensor)] = Input(tensor, label, variable, is_static, location)
        self.tensors.append(self._by_identity[id(tensor)])

    def _read_constant(self, value: Any, label: str, variable: str) -> None:
        if isinstance(value, numpy.ndarray):
            raise MeshfuseError(f"argument `{label}` is a NumPy array; pass meshfuse.jit a tensor instead")
        reject_hidden_tensors(value, f"argument `{label}`")
        self.objects[label] = value
        self.facts[label] = repr(value)
        if isinstance(value, (float, complex, numpy.inexact)) and (value == 0 or value != value):
            # `==` would confuse the two zeros, and never match a NaN.
            self.source.require(f"repr({variable}) == {self.source.refer_to(repr(value))}")
        else:
            # What cannot be hashed can be changed, as a dataclass of options can, so it is compared with a copy.
            expected = value if _is_hashable(value) else copy.deepcopy(value)
            self.source.require(f"{variable} == {self.source.refer_to(expected)}")


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _labels(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # a builtin
        return [f"args[{index}]" for index in range(count)]
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def _reject_unusual(tensor: torch.Tensor, label: str) -> None:
    if type(tensor) not in _KNOWN_TYPES:
        kind = f"a {type(tensor).__name__}"
    elif tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "a sparse, nested or quantized tensor"
    elif tensor.is_conj() or tensor.is_neg():
        kind = "a lazily conjugated or negated view (see Tensor.resolve_conj)"
    else:
        return
    raise MeshfuseError(f"`{label}` is {kind}, which meshfuse.jit does not trace. Use torch.compile instead.")

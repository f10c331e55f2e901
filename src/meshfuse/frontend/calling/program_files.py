"""Compiled programs as bytes, for another process to load."""

import io
import pickle
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from meshfuse.frontend.torch_internals import OpOverload, outside_tracing
from meshfuse.graph.ops.collective import Team


@dataclass(frozen=True)
class Pickled:
    """Programs, with what they refer to outside themselves. Whoever loads them must check that."""

    payload: bytes
    meshes: Sequence[DeviceMesh] = ()
    groups: Iterable[str] = ()  # the names of process groups

    def load(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.payload))
        unpickler.meshes = self.meshes
        with outside_tracing():
            return unpickler.load()


def pickled(programs: Any) -> Pickled | None:
    """None if another process could not run them."""
    payload = io.BytesIO()
    pickler = _Pickler(payload)
    try:
        with outside_tracing():
            pickler.dump(programs)
    except (pickle.PicklingError, RecursionError):
        return None
    return Pickled(payload.getvalue(), pickler.meshes, sorted(pickler.groups))


def _mesh(number: int) -> DeviceMesh:
    """Stands in a pickle for one of its meshes."""
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.meshes: list[DeviceMesh] = []
        self.groups: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _op_named, (str(value),)
        if type(value) is DeviceMesh:
            self.meshes.append(value)
            return _mesh, (len(self.meshes) - 1,)
        if type(value) is Team and value.group is not None:
            self.groups.add(value.group)
        if isinstance(value, fx.GraphModule):
            raise pickle.PicklingError("the body of a higher-order op is still an FX graph")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    meshes: Sequence[DeviceMesh]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.meshes.__getitem__ if found is _mesh else found


def _op_named(name: str) -> Any:
    return pkgutil.resolve_name(f"{torch.__name__}:ops.{name}")

"""A jitted function with the off switch on.

A single-device function is called as it is. One that is on a mesh would then return other placements, or fail, so it is
still partitioned, and this rank's part runs op by op through PyTorch.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from meshfuse.errors import MeshfuseError
from meshfuse.frontend import aot
from meshfuse.frontend.jit.dispatcher import Dispatcher
from meshfuse.frontend.jit.entry import Entry
from meshfuse.frontend.jit.inputs import Inputs
from meshfuse.frontend.jit.sizes import History, StandIns
from meshfuse.frontend.jit.source import MISS
from meshfuse.frontend.jit.substitute import Substitution
from meshfuse.frontend.mesh.annotations import recording
from meshfuse.frontend.mesh.meshes import Location
from meshfuse.frontend.torch_internals import compile_lock, compiling, pytree

_MOST_CALLS_REMEMBERED = 16


class Unfused:
    def __init__(self, function: Callable[..., Any], settings: aot.Settings) -> None:
        self._function = function
        self._dispatcher = Dispatcher(function, replace(settings, cuda_graphs=False, interpret=True))
        self._single_device_calls: tuple[Entry, ...] = ()  # each recognises calls like one that reached no mesh

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not dist.is_initialized():
            return self._function(*args, **kwargs)
        entries = self._dispatcher.entries
        for entry in entries:
            if (result := entry(args, kwargs)) is not MISS:
                return result
        if self._is_on_a_mesh(args, kwargs):
            return self._dispatcher.trace_and_run(args, kwargs, entries)
        return self._function(*args, **kwargs)

    def _is_on_a_mesh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        owner = getattr(self._function, "__self__", self._function)
        if any(map(_has_dtensors, [owner, *pytree.tree_leaves((args, kwargs))])):
            return True
        if any(recognises(args, kwargs) is not MISS for recognises in self._single_device_calls):
            return False
        try:
            inputs = Inputs(self._function, args, kwargs)
        except MeshfuseError:  # jit refuses such arguments, on a mesh or not
            return False
        if _reaches_a_mesh(self._function, args, kwargs, inputs):
            return True
        self._single_device_calls = (inputs.source.finish("None"), *self._single_device_calls)[:_MOST_CALLS_REMEMBERED]
        return False


def _has_dtensors(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, nn.Module) else [value]
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def _reaches_a_mesh(function: Callable[..., Any], args: Any, kwargs: Any, inputs: Inputs) -> bool:
    """Whether it calls `shard` or captures a DTensor. It is run on stand-ins, so no tensor changes."""
    annotations: list[Location] = []
    # A function that cannot be traced is on no mesh, unless it has shown one by then.
    with compile_lock, contextlib.suppress(Exception):
        stand_ins = StandIns(inputs.tensors, History(), exact=False)
        substitution = Substitution(inputs, stand_ins.tensors, discover=True)
        with stand_ins.fake_mode, compiling(), substitution.active(), recording(annotations):
            args, kwargs = substitution.swap_arguments((args, kwargs))
            function(*args, **kwargs)
    return bool(annotations) or any(given.location for given in inputs.tensors)

"""A jitted function with the off switch on.

A single-device function is called as it is. One that is on a mesh would then return other placements, or fail, so it is
still partitioned, and this rank's part runs op by op through PyTorch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from meshfuse.frontend import aot
from meshfuse.frontend.jit.dispatcher import Dispatcher
from meshfuse.frontend.jit.source import MISS
from meshfuse.frontend.jit.tracer import Call, reaches_a_mesh
from meshfuse.frontend.torch_internals import pytree


class Unfused:
    def __init__(self, function: Callable[..., Any], settings: aot.Settings) -> None:
        self._function = function
        self._dispatcher = Dispatcher(function, replace(settings, cuda_graphs=False, interpret=True))
        self._reaches_a_mesh: bool | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not dist.is_initialized() or not self._is_on_a_mesh(args, kwargs):
            return self._function(*args, **kwargs)
        entries = self._dispatcher.entries
        for entry in entries:
            if (result := entry(args, kwargs)) is not MISS:
                return result
        return self._dispatcher.trace_and_run(args, kwargs, entries)

    def _is_on_a_mesh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        owner = getattr(self._function, "__self__", self._function)
        if any(map(_has_dtensors, [owner, *pytree.tree_leaves((args, kwargs))])):
            return True
        if self._reaches_a_mesh is None:
            self._reaches_a_mesh = reaches_a_mesh(Call(self._function, args, kwargs))
        return self._reaches_a_mesh


def _has_dtensors(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, nn.Module) else [value]
    return any(isinstance(tensor, DTensor) for tensor in tensors)

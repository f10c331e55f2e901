"""`plan`."""

import contextlib
import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from meshfuse.frontend.jit.module import JitModule
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.planning.problem import pose
from meshfuse.frontend.planning.result import ModulePlan
from meshfuse.frontend.torch_internals import pytree
from meshfuse.report.wording import size
from meshfuse.search.solve import solve


def plan(
    module: nn.Module,
    mesh: DeviceMesh,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | None = None,
) -> ModulePlan:
    """Search for the fastest placements of a module's parameters and of `args` that fit in `memory` bytes a rank.

    It plans the call `module(*args, **kwargs)`, with its backward and Adam's update if it needs gradients. It runs
    nothing and sends nothing, so the tensors may be on the meta device. `distribute` takes the result, whose `inputs`
    has the placements of `args`.
    """
    kwargs = {} if kwargs is None else kwargs
    _check_call(module, mesh, args, kwargs, memory)
    if isinstance(module, JitModule):
        module = type(module).__wrapped__
    _check_tensors(module, mesh, args)
    with _without_collecting_cycles():
        posed = pose(module, mesh, args, kwargs)
        solution = solve(posed.problem, math.inf if memory is None else memory)
    least = solution.forecast.memory
    if memory is not None and least > memory:
        raise sharding_error(
            f"meshfuse.plan found no plan that fits in {size(int(memory))} a rank. The least that would do is "
            f"{size(least)} (memory={least}); or use more ranks, a smaller batch or activation checkpointing"
        )
    return ModulePlan(module, args, posed, solution)


@contextlib.contextmanager
def _without_collecting_cycles() -> Iterator[None]:
    """A search makes many objects and few cycles, and looking for those would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_call(module: Any, mesh: Any, args: Any, kwargs: Any, memory: Any) -> None:
    if not isinstance(module, nn.Module):
        raise sharding_error(f"meshfuse.plan takes a module, not a {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise sharding_error(f"meshfuse.plan takes a DeviceMesh, not a {type(mesh).__name__}")
    if not isinstance(args, tuple | list):
        raise sharding_error(f"meshfuse.plan takes `args` as a tuple, such as (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise sharding_error(f"meshfuse.plan takes `kwargs` as a dict, not a {type(kwargs).__name__}")
    is_a_number = isinstance(memory, int | float) and not isinstance(memory, bool)
    if memory is not None and not (is_a_number and memory > 0):
        raise sharding_error(f"meshfuse.plan takes `memory` as a positive number of bytes, not {memory!r}")


def _check_tensors(module: nn.Module, mesh: DeviceMesh, args: Sequence[Any]) -> None:
    tensors: dict[torch.Tensor, str] = {x: f"the parameter `{name}`" for name, x in module.named_parameters()}
    for number, argument in enumerate(args):
        tensors |= {x: f"`args[{number}]`" for x in pytree.tree_leaves(argument) if isinstance(x, torch.Tensor)}
    for x, what in tensors.items():
        if isinstance(x, DTensor):
            raise sharding_error(f"{what} is already a DTensor; meshfuse.plan takes tensors that are not yet placed")
        if nn.parameter.is_lazy(x):
            raise sharding_error(f"{what} has no shape yet; call the module once before meshfuse.plan")
        if x.layout != torch.strided:
            raise sharding_error(f"{what} has the layout {x.layout}, which meshfuse cannot place on a mesh")
        Location.checked(x, mesh, [Replicate()] * mesh.ndim, what)

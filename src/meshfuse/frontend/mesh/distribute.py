"""`distribute`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from meshfuse.frontend.mesh.fully_sharded import FullyShard, note_gathered_axes
from meshfuse.frontend.mesh.meshes import Location, sharding_error

Module = TypeVar("Module", bound=nn.Module)
Plan = Mapping[str, Sequence[Placement | FullyShard]]


def distribute(module: Module, mesh: DeviceMesh, plan: Plan) -> Module:
    """Turn a module's parameters into DTensors, in place, with the values that the mesh's first rank has.

    `plan` maps `fnmatch` patterns of parameter names to placements. The first pattern that matches counts, and a
    parameter that none matches is replicated. Tied parameters stay tied. Buffers stay plain tensors, and get the first
    rank's values too.
    """
    if not isinstance(module, nn.Module):
        raise sharding_error(f"meshfuse.distribute takes a module, not a {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise sharding_error(f"meshfuse.distribute takes a DeviceMesh, not a {type(mesh).__name__}")
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in plan:
        if not any(fnmatchcase(name, pattern) for name in parameters):
            examples = ", ".join(list(parameters)[:4])
            raise sharding_error(f"the pattern {pattern!r} matches no parameter; their names are like {examples}")

    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in parameters.items():
        names.setdefault(parameter, []).append(name)
    # Everything is checked first, so that an error leaves the module as it was.
    locations = {parameter: _location(parameter, names[parameter], mesh, plan) for parameter in names}
    for parameter, location in locations.items():
        pieces = distribute_tensor(parameter.detach(), mesh, location.placements)
        distributed = nn.Parameter(pieces, parameter.requires_grad)
        for name in names[parameter]:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, distributed)
            note_gathered_axes(module.get_submodule(owner), attribute, location.gathered_axes)
    replicated: dict[torch.Tensor, torch.Tensor] = {}
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if buffer not in replicated:
            replicated[buffer] = _from_first_rank(buffer, mesh)
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, replicated[buffer])
    return module


def _from_first_rank(buffer: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """A plain tensor on the mesh's device. It travels as bytes, since Gloo and NCCL know few dtypes."""
    if isinstance(buffer, DTensor) or buffer.is_meta or not buffer.numel() or mesh.get_coordinate() is None:
        return buffer
    own = buffer.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    first = distribute_tensor(own, mesh, [Replicate()] * mesh.ndim).to_local()
    if first.device == buffer.device and torch.equal(first, buffer.contiguous().view(-1).view(torch.uint8)):
        return buffer  # which keeps its layout, and any other name that it has
    return first.view(buffer.dtype).view(buffer.shape).detach()


def _location(parameter: nn.Parameter, names: list[str], mesh: DeviceMesh, plan: Plan) -> Location:
    if isinstance(parameter, DTensor):
        raise sharding_error(f"the parameter `{names[0]}` is already a DTensor")
    asked: dict[str, Location] = {}
    for name in names:
        pattern = next((pattern for pattern in plan if fnmatchcase(name, pattern)), None)
        if pattern is not None:
            asked[name] = _asked(parameter, mesh, plan[pattern], f"the parameter `{name}`")
    if len(set(asked.values())) > 1:
        raise sharding_error(f"the plan gives different placements to {' and '.join(asked)}, which are one parameter")
    replicated = Location.checked(parameter, mesh, [Replicate()] * mesh.ndim, f"the parameter `{names[0]}`")
    location = next(iter(asked.values()), replicated)
    if any(placement.is_partial() for placement in location.placements):
        raise sharding_error(f"the parameter `{names[0]}` cannot be Partial")
    return location


def _asked(parameter: nn.Parameter, mesh: DeviceMesh, placements: Any, what: str) -> Location:
    """A parameter with no dims cannot be cut, so `FullyShard` leaves it replicated."""
    if not isinstance(placements, list | tuple):
        return Location.checked(parameter, mesh, placements, what)
    stored = [Shard(each.dim) if isinstance(each, FullyShard) else each for each in placements]
    axes = tuple(axis for axis, each in enumerate(placements) if isinstance(each, FullyShard))
    if parameter.dim() == 0:
        stored, axes = [Replicate() if axis in axes else each for axis, each in enumerate(stored)], ()
    return replace(Location.checked(parameter, mesh, stored, what), gathered_axes=axes)

"""`distribute`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor, full

from meshfuse.frontend.mesh.fully_sharded import FullyShard, note_gathered_axes
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.mesh.styles import placement_in_style
from meshfuse.frontend.torch_internals import as_parameter

Module = TypeVar("Module", bound=nn.Module)
Plan = Mapping[str, str | Sequence[Placement | FullyShard | str]]


def distribute(module: Module, mesh: DeviceMesh, plan: Plan) -> Module:
    """Turn a module's parameters into DTensors, in place, with the values that the mesh's first rank has.

    `plan` maps `fnmatch` patterns of parameter names to placements. The first pattern that matches counts, and a
    parameter that none matches is replicated. Tied parameters stay tied. Buffers stay plain tensors, and get the first
    rank's values too.

    A style such as "colwise" may stand for a placement, so a Hugging Face model's `tp_plan` is a plan. What is on the
    meta device gets memory for this rank's shard alone, filled with NaN until it is initialised or loaded.
    """
    if not isinstance(module, nn.Module):
        raise sharding_error(f"meshfuse.distribute takes a module, not a {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise sharding_error(f"meshfuse.distribute takes a DeviceMesh, not a {type(mesh).__name__}")
    if not isinstance(plan, Mapping):
        raise sharding_error(f"the plan of meshfuse.distribute must map patterns to placements, not be {plan!r}")
    parameters = dict(module.named_parameters(remove_duplicate=False))
    # A model's own plans cover every variant of its architecture, so they name layers that this one lacks.
    optional = {pattern for kind in ("tp_plan", "ep_plan") for pattern in getattr(module, kind, None) or ()}
    for pattern in plan:
        if pattern not in optional and not any(_matches(name, pattern, plan) for name in parameters):
            examples = ", ".join(list(parameters)[:4])
            raise sharding_error(f"the pattern {pattern!r} matches no parameter; their names are like {examples}")

    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in parameters.items():
        names.setdefault(parameter, []).append(name)
    # Everything is checked first, so that an error leaves the module as it was.
    locations = {parameter: _location(module, names[parameter], mesh, plan) for parameter in names}
    for parameter, location in locations.items():
        distributed = as_parameter(_pieces(parameter.detach(), location), parameter.requires_grad)
        for name in names[parameter]:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, distributed)
            note_gathered_axes(module.get_submodule(owner), attribute, location.gathered_axes)
    replicated: dict[torch.Tensor, torch.Tensor] = {}
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if buffer not in replicated:
            replicated[buffer] = _unset_buffer(buffer, mesh) if buffer.is_meta else from_first_rank(buffer, mesh)
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, replicated[buffer])
    return module


def _pieces(whole: torch.Tensor, location: Location) -> DTensor:
    mesh, placements = location.mesh, location.placements
    if whole.is_meta:
        return full(whole.shape, _unset(whole), dtype=whole.dtype, device_mesh=mesh, placements=placements)
    return distribute_tensor(whole, mesh, placements)


def _unset_buffer(buffer: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return torch.full_like(buffer, _unset(buffer), device=mesh.device_type)


def _unset(x: torch.Tensor) -> float:
    """With NaN, a tensor that is never initialised shows in the first loss."""
    return math.nan if x.is_floating_point() or x.is_complex() else 0


def from_first_rank(buffer: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """A plain tensor on the mesh's device. It travels as bytes, since Gloo and NCCL know few dtypes."""
    if isinstance(buffer, DTensor) or not buffer.numel() or mesh.get_coordinate() is None:
        return buffer
    own = buffer.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    first = distribute_tensor(own, mesh, [Replicate()] * mesh.ndim).to_local()
    if first.device == buffer.device and torch.equal(first, buffer.contiguous().view(-1).view(torch.uint8)):
        return buffer  # which keeps its layout, and any other name that it has
    return first.view(buffer.dtype).view(buffer.shape).detach()


def _matches(name: str, pattern: str, plan: Plan) -> bool:
    """A pattern that has a style may also name the parameter's module."""
    entry = plan[pattern]
    has_style = any(isinstance(each, str) for each in (entry if isinstance(entry, list | tuple) else [entry]))
    return fnmatchcase(name, pattern) or (has_style and fnmatchcase(name.rpartition(".")[0], pattern))


def _without_styles(entry: Any, module: nn.Module, name: str, mesh: DeviceMesh) -> Any:
    """A style alone is for the axis named "tp", or else the last."""
    if isinstance(entry, str):
        axes = mesh.mesh_dim_names or ()
        divided = axes.index("tp") if "tp" in axes else mesh.ndim - 1
        entry = [entry if axis == divided else Replicate() for axis in range(mesh.ndim)]
    if not isinstance(entry, list | tuple):
        return entry
    return [placement_in_style(each, module, name) if isinstance(each, str) else each for each in entry]


def _location(module: nn.Module, names: list[str], mesh: DeviceMesh, plan: Plan) -> Location:
    """For the one parameter that has all these names."""
    parameter = module.get_parameter(names[0])
    if isinstance(parameter, DTensor):
        raise sharding_error(f"the parameter `{names[0]}` is already a DTensor")
    asked: dict[str, Location] = {}
    for name in names:
        pattern = next((pattern for pattern in plan if _matches(name, pattern, plan)), None)
        if pattern is not None:
            placements = _without_styles(plan[pattern], module, name, mesh)
            asked[name] = _asked(parameter, mesh, placements, f"the parameter `{name}`")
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

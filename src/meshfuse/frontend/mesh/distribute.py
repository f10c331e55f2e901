"""`distribute`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from meshfuse.frontend.mesh.meshes import Location, sharding_error

Module = TypeVar("Module", bound=nn.Module)


def distribute(module: Module, mesh: DeviceMesh, plan: Mapping[str, Sequence[Placement]]) -> Module:
    """Turn a module's parameters into DTensors, in place, with the values that the mesh's first rank has.

    `plan` maps `fnmatch` patterns of parameter names to placements. The first pattern that matches counts, and a
    parameter that none matches is replicated. Tied parameters stay tied.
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
    return module


def _location(
    parameter: nn.Parameter, names: list[str], mesh: DeviceMesh, plan: Mapping[str, Sequence[Placement]]
) -> Location:
    if isinstance(parameter, DTensor):
        raise sharding_error(f"the parameter `{names[0]}` is already a DTensor")
    asked: dict[str, Location] = {}
    for name in names:
        pattern = next((pattern for pattern in plan if fnmatchcase(name, pattern)), None)
        if pattern is not None:
            asked[name] = Location.checked(parameter, mesh, plan[pattern], f"the parameter `{name}`")
    if len(set(asked.values())) > 1:
        raise sharding_error(f"the plan gives different placements to {' and '.join(asked)}, which are one parameter")
    replicated = Location.checked(parameter, mesh, [Replicate()] * mesh.ndim, f"the parameter `{names[0]}`")
    location = next(iter(asked.values()), replicated)
    if location != location.reduced():
        raise sharding_error(f"the parameter `{names[0]}` cannot be Partial")
    return location

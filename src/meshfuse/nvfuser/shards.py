"""`execute` takes and returns local shards, and `jit` takes and returns DTensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.tensor import DTensor, Placement, Shard

from meshfuse.frontend.torch_internals import dtensor_spec, local_tensor, wrap_local
from meshfuse.nvfuser.communicator import join_job
from meshfuse.nvfuser.enums import MESH_AXES, ParallelType
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.placement import Layout, Spread


@dataclass(frozen=True)
class Sharding:
    """Where an output lives."""

    torch_mesh: device_mesh.DeviceMesh
    placements: Sequence[Placement]  # of the factored tensor
    shape: Sequence[int]  # likewise
    layout: Spread | None  # None if each axis is one factor

    @property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh(self.torch_mesh.mesh)

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """Or -1, if the output is replicated over that axis of the mesh."""
        mesh_axis = MESH_AXES.get(parallel_type)
        if mesh_axis is None or -mesh_axis > len(self.placements):
            return -1
        if not isinstance(placement := self.placements[mesh_axis], Shard):
            return -1
        return self.layout.dims[placement.dim] if self.layout else placement.dim


class TorchMeshes:
    """Those of the default process group. Each is made once, since making one is a collective call."""

    def __init__(self) -> None:
        self._group: Any = None
        self._meshes: dict[tuple[DeviceMesh, str], device_mesh.DeviceMesh] = {}

    def of(self, meshes: Iterable[DeviceMesh], device_type: str) -> dict[DeviceMesh, device_mesh.DeviceMesh]:
        join_job()
        if self._group is not dist.group.WORLD:
            self._group, self._meshes = dist.group.WORLD, {}
        return {mesh: self._one(mesh, device_type) for mesh in meshes}

    def _one(self, mesh: DeviceMesh, device_type: str) -> device_mesh.DeviceMesh:
        if mesh.ranks.max() >= dist.get_world_size():
            raise RuntimeError(f"{mesh} names a rank that this job of {dist.get_world_size()} does not have")
        if (mesh, device_type) not in self._meshes:
            self._meshes[mesh, device_type] = device_mesh.DeviceMesh(device_type, torch.from_numpy(mesh.ranks))
        return self._meshes[mesh, device_type]


torch_meshes = TorchMeshes()


class Wrapper:
    """Makes DTensors of the shards that are passed for one input."""

    def __init__(self, layout: Layout, mesh: device_mesh.DeviceMesh, check: Callable[[Any], None]) -> None:
        self._layout = layout
        self._mesh = mesh
        self._check = check
        self._known: dict[Any, tuple[Any, list[int] | None]] = {}  # a DTensor's spec, and the shard's factored shape

    def wrap(self, local: Any) -> DTensor:
        try:
            spec, factored = self._known[local.shape, local.stride(), local.dtype]
        except (KeyError, AttributeError):  # a new layout, or not a tensor at all
            spec, factored = self._learn(local)
        local = local.detach() if local.requires_grad else local
        return wrap_local(local if factored is None else local.view(factored), spec)

    def _learn(self, local: torch.Tensor) -> tuple[Any, list[int] | None]:
        self._check(local)
        layout = self._layout
        shape = layout.factored(layout.global_shape(local.shape))
        factored = [factor // devices for factor, devices in zip(shape, layout.devices)]
        strides = _dense_like(local.view(factored), shape)
        spec = dtensor_spec(self._mesh, tuple(layout.placements), shape, strides, local.dtype)
        learnt = spec, None if layout.is_plain else factored
        self._known[local.shape, local.stride(), local.dtype] = learnt
        return learnt


def _dense_like(local: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Strides for the whole tensor that put its axes in the shard's order."""
    strides, span = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (local.stride(dim), -dim)):
        strides[dim] = span
        span *= max(shape[dim], 1)
    return tuple(strides)


def local_shape(shape: Sequence[int], mesh: device_mesh.DeviceMesh, placements: Sequence[Placement]) -> list[int]:
    local = list(shape)
    for placement, devices in zip(placements, mesh.shape):
        if isinstance(placement, Shard):
            local[placement.dim] //= devices
    return local


def to_local(whole: DTensor, layout: Spread | None) -> torch.Tensor:
    local = local_tensor(whole)
    if not local.numel() and whole.device_mesh.get_coordinate() is None:
        # nvFuser gives a rank outside the mesh memory of a shard's shape.
        local = local.new_empty(local_shape(whole.shape, whole.device_mesh, whole.placements))
    return local if layout is None or layout.is_plain else local.reshape(layout.merged(local.shape))

"""`execute` takes and returns local shards, and `jit` takes and returns DTensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.tensor import DTensor, Placement, Shard

from meshfuse.nvfuser.communicator import join_job
from meshfuse.nvfuser.enums import MESH_AXES, ParallelType
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.placement import Layout


@dataclass(frozen=True)
class Sharding:
    """Where an output lives."""

    torch_mesh: device_mesh.DeviceMesh
    placements: Sequence[Placement]  # of the factored tensor
    layout: Layout | None  # None if the compiler chose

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
            self._meshes[mesh, device_type] = device_mesh.DeviceMesh(device_type, mesh.ranks)
        return self._meshes[mesh, device_type]


torch_meshes = TorchMeshes()


def to_dtensor(local: torch.Tensor, layout: Layout, mesh: device_mesh.DeviceMesh) -> DTensor:
    shape = layout.factored(layout.global_shape(local.shape))
    if not layout.is_plain:
        local = local.view([factor // devices for factor, devices in zip(shape, layout.devices)])
    strides = _dense_like(local, shape)
    return DTensor.from_local(local, mesh, layout.placements, shape=torch.Size(shape), stride=strides)


def _dense_like(local: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Strides for the whole tensor that put its axes in the shard's order."""
    strides, span = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (local.stride(dim), -dim)):
        strides[dim] = span
        span *= max(shape[dim], 1)
    return tuple(strides)


def to_local(whole: DTensor, layout: Layout | None) -> torch.Tensor:
    local = whole.to_local()
    if whole.device_mesh.get_coordinate() is None:  # nvFuser gives such a rank memory of a shard's shape
        shape = list(whole.shape)
        for placement, devices in zip(whole.placements, whole.device_mesh.shape):
            if isinstance(placement, Shard):
                shape[placement.dim] //= devices
        local = local.new_empty(shape)
    return local if layout is None or layout.is_plain else local.reshape(layout.merged(local.shape))

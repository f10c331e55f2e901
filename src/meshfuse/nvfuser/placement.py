"""From nvFuser's splits and parallel types to `meshfuse.shard` and `meshfuse.stream`.

DTensor's `Shard` cuts an axis into consecutive blocks, so it can say only that the outermost part of a split is on the
mesh. For any other part the axis is reshaped into factors, each of which has at most one such part, outermost:

    [2, mesh_x(d), 3]  ->  [2, d * 3], with Shard(1)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

import meshfuse
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import MESH_AXES, ParallelType
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.values import TensorView


@dataclass(eq=False)
class Spread:
    """How one tensor is spread over a mesh."""

    mesh: DeviceMesh
    placements: list[Placement]  # of the factored tensor
    dims: list[int]  # for each factor, the logical axis that it is part of

    @property
    def is_plain(self) -> bool:
        """Whether each axis is one factor."""
        return not self.dims or self.dims[-1] == len(self.dims) - 1

    def merged(self, factors: Sequence[int]) -> list[int]:
        shape = [1] * len(set(self.dims))
        for dim, factor in zip(self.dims, factors):
            shape[dim] *= factor
        return shape


class Layout(Spread):
    """The spread that a tensor's annotations ask for, at any sizes."""

    def __init__(self, name: str, mesh: DeviceMesh, axes: Sequence[IterDomain]) -> None:
        super().__init__(mesh, [Replicate()] * len(mesh.shape), [])
        self.devices: list[int] = []  # for each factor, how many devices share it
        self._name = name
        self._axes = [axis if _mesh_parts(axis) else None for axis in axes]
        for dim, axis in enumerate(self._axes):
            for outermost in [None] if axis is None else _factor_starts(axis):
                self._add_factor(dim, ParallelType.serial if outermost is None else outermost.parallel_type)

    def _add_factor(self, dim: int, parallel_type: ParallelType) -> None:
        devices = 1
        if (mesh_axis := MESH_AXES.get(parallel_type)) is not None:
            if -mesh_axis > len(self.mesh.shape):
                raise RuntimeError(f"{self._name} is parallelized on {parallel_type}, which {self.mesh} does not have")
            if self.placements[mesh_axis].is_shard():
                raise RuntimeError(f"{self._name} has two axes that are parallelized on {parallel_type}")
            self.placements[mesh_axis], devices = Shard(len(self.dims)), self.mesh.shape[mesh_axis]
        self.dims.append(dim)
        self.devices.append(devices)

    def factored(self, shape: Sequence[int]) -> list[int]:
        """Both shapes are global."""
        factors = [
            factor
            for dim, (axis, extent) in enumerate(zip(self._axes, shape))
            for factor in ([extent] if axis is None else self._factors(dim, axis, extent))
        ]
        for dim, factor, devices in zip(self.dims, factors, self.devices):
            if factor % devices:
                raise RuntimeError(
                    f"axis {dim} of {self._name} has extent {shape[dim]}, which {devices} devices cannot share evenly"
                )
        return factors

    def _factors(self, dim: int, axis: IterDomain, extent: int) -> list[int]:
        if axis.distributing_split is None:
            return [extent]
        extents, starts = axis.leaf_extents(extent), _factor_starts(axis)
        if math.prod(extents) != extent:
            raise RuntimeError(f"axis {dim} of {self._name} has extent {extent}, which its splits do not divide evenly")
        factors: list[int] = []
        for part, size in zip(axis.leaves(), extents):
            if part.parallel_type in MESH_AXES and size != self.mesh.shape[MESH_AXES[part.parallel_type]]:
                raise RuntimeError(
                    f"axis {dim} of {self._name} is split into {size} parts for {part.parallel_type}, "
                    f"but its mesh has shape {self.mesh.shape}"
                )
            factors.append(size if part in starts else factors.pop() * size)
        return factors

    def global_shape(self, local_shape: Sequence[int]) -> list[int]:
        shape = list(local_shape)
        for dim, devices in zip(self.dims, self.devices):
            shape[dim] *= devices
        return shape

    def shard_of(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        part = whole.reshape(self.factored(whole.shape))
        for placement, devices, position in zip(self.placements, self.mesh.shape, self.mesh.coordinates(rank)):
            if isinstance(placement, Shard):
                part = part.tensor_split(devices, placement.dim)[position]
        return part.reshape(self.merged(part.shape)).contiguous()


def _mesh_parts(axis: IterDomain) -> list[IterDomain]:
    """Every device has a copy of an axis of extent 1, however it is annotated."""
    return [] if axis.size == 1 else [part for part in axis.leaves() if part.parallel_type in MESH_AXES]


def _factor_starts(axis: IterDomain) -> list[IterDomain]:
    return [part for place, part in enumerate(axis.leaves()) if place == 0 or part.parallel_type in MESH_AXES]


def layouts_of(fusion: Fusion) -> dict[TensorView, Layout]:
    """For the tensors that the definition places. For the other outputs, see propagation.py."""
    tensors = [value for value in fusion.vals() if isinstance(value, TensorView)]
    meshes = list({tensor.mesh: None for tensor in tensors if tensor.mesh is not None})
    layouts = {}
    for tensor in tensors:
        is_cut = any(map(_mesh_parts, tensor.axes))
        if tensor.mesh is None and is_cut and len(meshes) != 1:
            raise RuntimeError(f"{tensor.name} is parallelized on a mesh axis, but has no mesh; call set_device_mesh")
        if (tensor.mesh or is_cut) and not fusion.parameters.get(tensor, {}).get("is_cpu"):
            layouts[tensor] = Layout(tensor.name, tensor.mesh or meshes[0], tensor.axes)
    return layouts


def streamed(tensor: TensorView, data: torch.Tensor) -> torch.Tensor:
    for dim, axis in enumerate(tensor.axes):
        types = [part.parallel_type for part in axis.leaves()]
        if ParallelType.stream not in types or data.size(dim) == 0:
            continue
        place, extents = types.index(ParallelType.stream), axis.leaf_extents(data.size(dim))
        chunks, outside = int(extents[place]), math.prod(extents[:place])
        if place == 0 or data.size(dim) % outside:
            data = meshfuse.stream(data, dim, chunks)
        else:
            data = meshfuse.stream(data.unflatten(dim, (outside, -1)), dim + 1, chunks).flatten(dim, dim + 1)
    return data

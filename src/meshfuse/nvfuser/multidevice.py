"""nvFuser's `multidevice` module."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from meshfuse.nvfuser.communicator import Communicator
from meshfuse.nvfuser.enums import CommunicatorBackend
from meshfuse.nvfuser.executor import FusionExecutorCache
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.placement import Layout
from meshfuse.nvfuser.shards import Sharding, local_shape
from meshfuse.nvfuser.values import TensorView

if TYPE_CHECKING:
    from meshfuse.nvfuser.definition import FusionDefinition

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "execute_with_dtensors",
    "shard_tensor",
]


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of the whole `tensor`, as `tv` is annotated."""
    if tensor.dim() != tv.ndim:
        raise RuntimeError(f"shard_tensor() was given a tensor of rank {tensor.dim()} for {tv.name} of rank {tv.ndim}")
    if tv.mesh is None:
        return tensor
    return Layout(tv.name, tv.mesh, tv.axes).shard_of(tensor, Communicator.instance().rank())


def execute_with_dtensors(fd: "FusionDefinition", in_dtensors: Iterable[Any]) -> list[DTensor]:
    """The definition's annotations must say what the DTensors' placements do."""
    inputs, executor = list(in_dtensors), fd.executor()
    if not executor.layouts:
        raise RuntimeError("execute_with_dtensors() needs a definition whose inputs have meshes; call set_device_mesh")
    for parameter, given in zip(executor.fusion().inputs(), inputs):
        if isinstance(given, DTensor):
            _require_placed_as(parameter.name, given, executor.layouts.get(parameter))  # type: ignore[call-overload]
    results = executor.execute([given.to_local() if isinstance(given, DTensor) else given for given in inputs])

    # The caller's own mesh has the caller's names for its axes.
    meshes = {DeviceMesh(given.device_mesh.mesh): given.device_mesh for given in inputs if isinstance(given, DTensor)}
    dtensors = []
    for output, local, sharding in zip(executor.fusion().returned(), results, executor.get_output_shardings()):
        mesh, spread = meshes.get(sharding.mesh, sharding.torch_mesh), sharding.layout
        if spread is None or spread.is_plain:
            dtensors.append(DTensor.from_local(local, mesh, sharding.placements))
        elif isinstance(spread, Layout):
            raise RuntimeError(f"{output.name} has an inner or a nested split, which a DTensor cannot; use fd.execute")
        else:  # nobody asked for this split, so the result may as well be whole
            factored = local.reshape(local_shape(sharding.shape, mesh, sharding.placements))
            whole = DTensor.from_local(factored, mesh, sharding.placements).full_tensor()
            dtensors.append(DTensor.from_local(whole.reshape(spread.merged(whole.shape)), mesh))
    return dtensors


def _require_placed_as(name: str, given: DTensor, layout: Layout | None) -> None:
    expected = [Replicate()] * given.device_mesh.ndim if layout is None else layout.placements
    mesh = DeviceMesh(given.device_mesh.mesh)
    is_same = all(ours == theirs or size == 1 for ours, theirs, size in zip(expected, given.placements, mesh.shape))
    if not is_same or (layout and (layout.mesh != mesh or not layout.is_plain)):
        defined = "replicated" if layout is None else f"{expected} on {layout.mesh}"
        raise RuntimeError(f"{name} is defined as {defined}, but its DTensor is {list(given.placements)} on {mesh}")


@dataclass
class MultiDeviceExecutorParams:
    """Accepted, and without effect: the process group carries the collectives, and the compiler plans the streams."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    number_of_streams: int = 4
    use_allocation_cache: bool = False
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        self._executor = FusionExecutorCache(fusion)

    def run(self, args: Iterable[Any]) -> list[torch.Tensor]:
        return self._executor.execute(args)

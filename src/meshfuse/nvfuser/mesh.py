"""nvFuser's device mesh: only an arrangement of ranks, which needs no process group until something runs."""

from collections.abc import Iterable
from typing import Any

import numpy
import torch

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.communicator import Communicator


class DeviceMesh:
    def __init__(self, devices: torch.Tensor | Iterable[Any]) -> None:
        # Not a tensor, which `jit` would take for an input if the mesh were looked at while it traces.
        ranks = numpy.array(devices.tolist() if isinstance(devices, torch.Tensor) else list(devices))
        if ranks.size == 0 or ranks.ndim == 0 or ranks.dtype.kind != "i" or ranks.min() < 0:
            raise RuntimeError(f"a DeviceMesh takes a list or a tensor of ranks, not {ranks.tolist()}")
        if numpy.unique(ranks).size < ranks.size:
            raise RuntimeError(f"`devices` contains duplicates: {ranks.tolist()}")
        self.ranks = ranks

    def __repr__(self) -> str:
        return f"DeviceMesh({self.ranks.tolist()})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self.ranks.tolist() == other.ranks.tolist()

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def size(self) -> int:
        return self.ranks.size

    @property
    def shape(self) -> list[int]:
        return list(self.ranks.shape)

    def coordinates(self, rank: int) -> list[int]:
        """A rank outside the mesh passes placeholders shaped like the first rank's shards, so it gets those."""
        return next(iter(numpy.argwhere(self.ranks == rank).tolist()), [0] * self.ranks.ndim)

    def shard_tensor(self, tensor: torch.Tensor, axis: int, device_id: int | None = None) -> torch.Tensor:
        """This rank's part of `tensor`, cut along `axis` over the mesh's last axis."""
        axis, count = arguments.axis("shard_tensor", "the tensor", axis, tensor.dim()), self.shape[-1]
        if tensor.size(axis) % count:
            raise RuntimeError(f"cannot shard axis {axis} of extent {tensor.size(axis)} evenly over {count} devices")
        rank = Communicator.instance().rank() if device_id is None else device_id
        return tensor.tensor_split(count, axis)[self.coordinates(rank)[-1]].contiguous()

"""The boundary of a compiled program: DTensors outside, their local pieces inside."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from meshfuse.frontend.calling.layouts import Contiguous, Dense
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.torch_internals import dtensor_spec, local_tensor, wrap_local
from meshfuse.graph.ir import Shape, TensorType
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.symbolic import Size
from meshfuse.sharding.forms import dim_order
from meshfuse.sharding.placement import Sharding

_SHAPES_REMEMBERED = 64


class Crossing:
    """How one DTensor crosses the boundary, in either direction."""

    def __init__(
        self, label: str, type: TensorType, strides: Shape, location: Location, sharding: Sharding, rank: int
    ) -> None:
        self._label, self._type, self._location, self._sharding, self._rank = label, type, location, sharding, rank
        self._strides = strides
        self._is_here = rank in sharding.mesh.ranks
        self._order = dim_order(strides)
        self._layout = Contiguous() if self._order == sorted(self._order) else Dense(tuple(self._order))
        self._local_shape = functools.lru_cache(_SHAPES_REMEMBERED)(self._find_local_shape)
        self._spec = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_spec)
        is_static = all(isinstance(extent, int) for extent in type.shape)
        self._static_spec = self._spec(type.shape) if is_static else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Crossing, (self._label, self._type, self._strides, self._location, self._sharding, self._rank)

    def unwrap(self, x: DTensor) -> torch.Tensor | None:
        """The piece, in the layout that the program expects."""
        if not self._is_here:
            return None
        local = local_tensor(x)
        if local.shape != self._local_shape(x.shape):
            raise sharding_error(
                f"{self._label} has shape {list(x.shape)} and placements {list(x.placements)}, so on rank "
                f"{self._rank} its local shard must have shape {list(self._local_shape(x.shape))}, "
                f"not {list(local.shape)}"
            )
        return self._layout.impose(local)

    def unwrap_gradient(self, gradient: torch.Tensor | None, sizes: dict[Size, int]) -> torch.Tensor | None:
        """A gradient comes as autograd has it: placed in any way, or None if the result was not used."""
        if not self._is_here:
            return None
        if gradient is None:
            shape, type = self._local_shape(self._shape(sizes)), self._type
            return torch.empty_permuted(shape, self._order, dtype=type.dtype, device=type.device).zero_()  # type: ignore[arg-type]
        mesh, placements = self._location.mesh, self._location.placements
        if not isinstance(gradient, DTensor):
            gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
        elif gradient.device_mesh != mesh:
            raise sharding_error(f"{self._label} is on {gradient.device_mesh}, but the result is on {mesh}")
        elif gradient.placements != placements:
            gradient = gradient.redistribute(mesh, placements)
        return self.unwrap(gradient)

    def wrap(self, local: torch.Tensor | None, sizes: dict[Size, int]) -> DTensor:
        """`sizes` has the value of each symbolic extent."""
        if local is None:
            local = torch.empty(0, dtype=self._type.dtype, device=self._type.device)
        return wrap_local(local, self._static_spec or self._spec(self._shape(sizes)))

    def _shape(self, sizes: dict[Size, int]) -> Shape:
        return tuple(sizes.get(extent, extent) for extent in self._type.shape)

    def _find_local_shape(self, shape: Sequence[int]) -> Shape:
        return self._sharding.local_shape(tuple(shape), self._rank)

    def _make_spec(self, shape: Shape) -> Any:
        strides = dense_strides(shape, self._order)
        return dtensor_spec(self._location.mesh, self._location.placements, shape, strides, self._type.dtype)

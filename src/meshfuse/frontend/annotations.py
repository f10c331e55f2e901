"""`shard` and `stream`.

Dynamo traces the two public functions. It runs the helpers that are marked constant once, as it meets them, and puts
the others into its graph whole, where they run on fake tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfuse.frontend.aten import annotations as ops
from meshfuse.frontend.jit.api import jit
from meshfuse.frontend.lines import user_line
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.mesh.recording import Recording, current_recording
from meshfuse.frontend.torch_internals import is_traced, real_object
from meshfuse.targets import generates_for


def shard(x: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """Inside `jit`: this value lives on this mesh, with these placements. Its gradient goes back to where `x` is.

    Outside, a plain tensor is returned as it is, and a DTensor is redistributed.
    """
    if torch.compiler.is_dynamo_compiling():
        if not _is_under_jit():
            _refuse_under_torch_compile()
        return _shard_as_requested(x, _request(mesh, placements))
    return _shard(x, mesh, placements)


def stream(x: torch.Tensor, dim: int, chunks: int) -> torch.Tensor:
    """Inside `jit`: compute this value, and the ops around it that can be cut alike, in `chunks` pieces along `dim`.

    Anywhere else, `x` is returned as it is.
    """
    if torch.compiler.is_dynamo_compiling() and not _is_under_jit():
        return x
    return _stream(x, dim, chunks)


@torch.compiler.assume_constant_result
def _is_under_jit() -> bool:
    return current_recording() is not None


@torch.compiler.assume_constant_result
def _request(mesh: Any, placements: Any) -> int:
    """A number for these two, which a graph cannot hold."""
    recording = current_recording()
    assert recording is not None
    recording.requests.append((real_object(mesh), placements))
    return len(recording.requests) - 1


@torch.compiler.allow_in_graph
def _shard_as_requested(x: torch.Tensor, request: int) -> torch.Tensor:
    recording = current_recording()
    assert recording is not None
    return _shard(x, *recording.requests[request])


def _keeping_errors(annotate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(annotate)
    def call(*args: Any) -> torch.Tensor:
        recording = current_recording()
        if recording is None:
            return annotate(*args)
        with recording.keeping_errors():
            return annotate(*args)

    return call


@_keeping_errors
def _shard(x: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    location = Location.checked(_tensor(x, "shard"), mesh, placements, "the operand of meshfuse.shard")
    recording = current_recording()
    if recording is None:
        return _redistributed(x, location) if isinstance(x, DTensor) else x
    for dim in location.sharded_dims:
        int(x.shape[dim])  # each rank's share of it is fixed in the program, so the trace must guard on it
    recording.locations.append(location)
    return _recorded(recording, "shard", ops.shard(x, len(recording.locations) - 1))


@torch.compiler.allow_in_graph
@_keeping_errors
def _stream(x: torch.Tensor, dim: int, chunks: int) -> torch.Tensor:
    _tensor(x, "stream")
    dim, chunks = (int(number) if isinstance(number, torch.SymInt) else number for number in (dim, chunks))
    if type(dim) is not int or not -x.dim() <= dim < x.dim():
        raise sharding_error(f"cannot stream dim {dim!r} of a tensor of shape {list(x.shape)}")
    if type(chunks) is not int or chunks < 1:
        raise sharding_error(f"meshfuse.stream needs a whole number of chunks, at least 1, not {chunks!r}")
    recording = current_recording()
    if recording is None or not is_traced(x) or not generates_for(x.device):
        return x
    return _recorded(recording, "stream", ops.stream(x, dim % x.dim(), chunks))


def _tensor(x: Any, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise sharding_error(f"meshfuse.{name} takes a tensor, not a {type(x).__name__}")
    return x


def _recorded(recording: Recording, name: str, result: torch.Tensor) -> torch.Tensor:
    recording.annotated.append((name, result, user_line()))
    return result


def _redistributed(x: DTensor, location: Location) -> torch.Tensor:
    if x.device_mesh == location.mesh and location == location.reduced():
        return x.redistribute(location.mesh, location.placements)
    return _shard_under_jit(x, location.mesh, location.placements)  # DTensor cannot change mesh, nor become partial


_shard_under_jit = jit(shard)
_NOT_UNDER_TORCH_COMPILE = "meshfuse.shard works under meshfuse.jit, not under torch.compile: use DTensor.redistribute"


@torch.compiler.disable(reason=_NOT_UNDER_TORCH_COMPILE)
def _refuse_under_torch_compile() -> None:
    """If this raised while being traced, Dynamo would swallow the error and run the function eagerly."""
    raise sharding_error(_NOT_UNDER_TORCH_COMPILE)

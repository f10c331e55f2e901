"""`shard` and `stream`."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfuse.frontend.aten import annotations as ops
from meshfuse.frontend.lines import user_line
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.torch_internals import was_written
from meshfuse.targets import generates_for


@dataclass
class Recording:
    """The annotations of one pass over a function."""

    locations: list[Location] = field(default_factory=list)  # of each `shard`, by its number
    results: list[tuple[str, torch.Tensor, str]] = field(default_factory=list)  # with the name and the user's line


_recording: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("meshfuse.recording", default=None)


@contextlib.contextmanager
def recording(locations: list[Location]) -> Iterator[None]:
    """Within this, annotations are traced as ops, and the location of each `shard` is appended to `locations`."""
    current = Recording(locations)
    token = _recording.set(current)
    try:
        yield
    finally:
        _recording.reset(token)
    for name, result, line in current.results:
        if was_written(result):
            problem = f"the result of meshfuse.{name} is written to in place, which its operand would not see; clone it"
            raise sharding_error(problem, line)


def shard(x: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """Inside `jit`: this value lives on this mesh, with these placements. Its gradient goes back to where `x` is.

    Outside, a plain tensor is returned as it is, and a DTensor is redistributed.
    """
    if torch.compiler.is_dynamo_compiling():
        _refuse_under_torch_compile()
    location = Location.checked(_tensor(x, "shard"), mesh, placements, "the operand of meshfuse.shard")
    current = _recording.get()
    if current is None:
        return _redistributed(x, location) if isinstance(x, DTensor) else x
    for dim in location.sharded_dims:
        int(x.shape[dim])  # each rank's share of it is fixed in the program, so the trace must guard on it
    current.locations.append(location)
    return _recorded(current, "shard", ops.shard(x, len(current.locations) - 1))


def stream(x: torch.Tensor, dim: int, chunks: int) -> torch.Tensor:
    """Inside `jit`: compute this value, and the ops around it that can be cut alike, in `chunks` pieces along `dim`.

    Anywhere else, `x` is returned as it is.
    """
    if torch.compiler.is_dynamo_compiling():
        return x
    _tensor(x, "stream")
    if type(dim) is not int or not -x.dim() <= dim < x.dim():
        raise sharding_error(f"cannot stream dim {dim!r} of a tensor of shape {list(x.shape)}")
    if type(chunks) is not int or chunks < 1:
        raise sharding_error(f"meshfuse.stream needs a whole number of chunks, at least 1, not {chunks!r}")
    current = _recording.get()
    if current is None or not generates_for(x.device):
        return x
    return _recorded(current, "stream", ops.stream(x, dim % x.dim(), chunks))


def _tensor(x: Any, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise sharding_error(f"meshfuse.{name} takes a tensor, not a {type(x).__name__}")
    return x


def _recorded(current: Recording, name: str, result: torch.Tensor) -> torch.Tensor:
    current.results.append((name, result, user_line(sys._getframe())))
    return result


def _redistributed(x: DTensor, location: Location) -> torch.Tensor:
    if x.device_mesh == location.mesh and location == location.reduced():
        return x.redistribute(location.mesh, location.placements)
    # DTensor cannot move to another mesh, nor become partial.
    from meshfuse.frontend.jit.api import redistribute  # which needs this module to trace

    return redistribute(x, location.mesh, location.placements)


_NOT_UNDER_TORCH_COMPILE = "meshfuse.shard works under meshfuse.jit, not under torch.compile: use DTensor.redistribute"


@torch.compiler.disable(reason=_NOT_UNDER_TORCH_COMPILE)
def _refuse_under_torch_compile() -> None:
    """If this raised while being traced, Dynamo would swallow the error and run the function eagerly."""
    raise sharding_error(_NOT_UNDER_TORCH_COMPILE)

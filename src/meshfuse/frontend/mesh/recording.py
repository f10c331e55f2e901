"""What one `jit` trace learns of meshes: the DTensors that it meets, and its `shard` and `stream` annotations."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from meshfuse.errors import ShardingError
from meshfuse.frontend.lines import ArgumentNames
from meshfuse.frontend.mesh.fully_sharded import gathered_axes
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.torch_internals import plain_stand_in, pytree, was_written


@dataclass(frozen=True)
class StandIn:
    """A plain tensor with no data and a DTensor's whole shape, which the trace sees in that DTensor's place."""

    tensor: torch.Tensor
    location: Location


@dataclass
class Recording:
    names: ArgumentNames
    stand_ins: dict[int, StandIn] = field(default_factory=dict)  # by the identity of the stand-in
    requests: list[tuple[Any, Any]] = field(default_factory=list)  # the mesh and placements of each `shard`, unchecked
    locations: list[Location] = field(default_factory=list)  # of each `shard` op, by its number
    annotated: list[tuple[str, torch.Tensor, str]] = field(default_factory=list)  # name, result and the user's line
    calls_backward: bool = False
    error: ShardingError | None = None  # kept here, since Dynamo wraps or swallows what traced code raises

    def stand_in(self, x: DTensor, source: str) -> torch.Tensor:
        with self.keeping_errors():
            label = f"`{self.names.in_users_terms(source)}`"
            location = Location.checked(x, x.device_mesh, x.placements, label)
        # Each rank's share of a sharded dim is fixed in the program.
        tensor = plain_stand_in(x, fixed_dims=location.sharded_dims)
        self.stand_ins[id(tensor)] = StandIn(tensor, replace(location, gathered_axes=gathered_axes(x)))
        return tensor

    def note_backward(self) -> None:
        self.calls_backward = True

    def location_of(self, example: Any) -> Location | None:
        stand_in = self.stand_ins.get(id(example))
        return stand_in.location if stand_in else None

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except ShardingError as error:
            self.error = error
            raise

    def is_on_mesh(self, module: fx.GraphModule, inputs: Any) -> bool:
        if not (self.locations or any(map(self.location_of, inputs))):
            return False
        values = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if any(isinstance(value, DTensor) for value in values):
            raise NotImplementedError("the function makes a DTensor of its own")  # so it is traced again, as DTensors
        return True

    def reject_writes_to_annotations(self) -> None:
        for name, result, line in self.annotated:
            if was_written(result):
                problem = f"the result of meshfuse.{name} is written to in place, which its operand would not see"
                raise sharding_error(f"{problem}; clone it", line)


_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("meshfuse.recording", default=None)
current_recording = _current.get


@contextlib.contextmanager
def recording(record: Recording) -> Iterator[None]:
    """Within this, annotations are traced as ops."""
    token = _current.set(record)
    try:
        yield
    finally:
        _current.reset(token)

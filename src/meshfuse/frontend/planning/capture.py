"""Traces a module as `jit` would on a mesh, on tensors that have no data."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh

from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.diagnostics.bugs import BugReporter
from meshfuse.frontend.jit import frames
from meshfuse.frontend.jit.api import examined
from meshfuse.frontend.mesh.compiler import trace_on_mesh
from meshfuse.frontend.mesh.meshes import Location, Meshes, sharding_error
from meshfuse.frontend.mesh.recording import current_recording
from meshfuse.frontend.torch_internals import FakeTensorMode, pytree, with_held_tensors
from meshfuse.pipeline import Sharded, plan_sharding
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, join
from meshfuse.sharding.placement import Mesh

_UNTRACEABLE = "meshfuse.plan needs a module that it can trace as one graph: {cause}\n{line}"


@dataclass(frozen=True)
class Captured:
    sharded: Sharded  # with every input replicated
    inputs: dict[int, torch.Tensor]  # the module's or the caller's tensor, by the position of the input that it is


class _Done(BaseException):
    """Ends Dynamo's work before it makes guards, which nothing would check."""

    def __init__(self, captured: Captured) -> None:
        self.captured = captured


def capture(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], device_mesh: DeviceMesh, mesh: Mesh
) -> Captured:
    """`mesh` is `device_mesh` in the compiler's terms."""
    fakes = _Fakes(_tracing_device(device_mesh))

    def examine(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        recording, examples = current_recording(), with_held_tensors(graph, examples)
        assert recording is not None
        recording.reject_writes_to_annotations()
        aten, annotations = trace_on_mesh(graph, examples), recording.locations
        convention = aten.convention
        with BugReporter(aten.forward).watching():
            sharded = plan_sharding(
                to_graph(aten.forward, on_mesh=True),
                to_graph(aten.backward, on_mesh=True) if aten.backward else None,
                lambda forward, backward: join(
                    forward, backward, convention.results, convention.saved_sizes, convention.differentiable
                ),
                lambda joint: _constraints(joint, annotations, device_mesh, mesh),
            )
        inputs = {position: fakes.originals[id(x)] for position, x in enumerate(examples) if id(x) in fakes.originals}
        raise _Done(Captured(sharded, inputs))

    fake_args, fake_kwargs = pytree.tree_map_only(torch.Tensor, fakes.of, (tuple(args), dict(kwargs)))
    try:
        with fakes.shown_in(module):
            examined(module, frames.explaining(examine, _UNTRACEABLE), fake_args, fake_kwargs)
    except _Done as done:
        return done.captured
    raise sharding_error("meshfuse.plan has nothing to place: this call of the module runs no tensor op")


def _tracing_device(mesh: DeviceMesh) -> torch.device:
    """PyTorch cannot differentiate for a kind of device that is absent."""
    kind = mesh.device_type
    if kind == "cpu" or not torch.get_device_module(kind).is_available():
        return torch.device("cpu")
    return torch.device(kind, torch.get_device_module(kind).current_device())


def _constraints(
    joint: JointGraph, annotations: Sequence[Location], device_mesh: DeviceMesh, mesh: Mesh
) -> Constraints:
    """The placements that the module itself asks for, with `shard`."""
    if not annotations:
        return Constraints(mesh, mesh, {}, {})
    meshes = Meshes([device_mesh, *(each.mesh for each in annotations)])
    nodes = joint.forward.nodes + (joint.backward.nodes if joint.backward else ())
    asked = {}
    for node in nodes:
        if isinstance(node.op, Annotation):
            sharding = meshes.sharding(annotations[node.op.number], node.shape)
            if sharding.mesh != mesh:
                problem = "meshfuse.plan plans for one mesh, but the module calls meshfuse.shard with another"
                raise sharding_error(problem, f"  at {node.origin}")
            asked[node.op.number] = replace(sharding, mesh=mesh)
    return Constraints(mesh, mesh, {}, asked)


class _Fakes:
    """A tensor with no data on one device, for each tensor of a module or a call."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._mode = device, FakeTensorMode()
        self._made: dict[int, torch.Tensor] = {}  # by the identity of the original
        self.originals: dict[int, torch.Tensor] = {}  # by the identity of the fake

    def of(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) not in self._made:
            with self._mode, torch.inference_mode(False):
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self._device)
                fake.requires_grad_(x.requires_grad)
                self._made[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
            self.originals[id(self._made[id(x)])] = x
        return self._made[id(x)]

    @contextlib.contextmanager
    def shown_in(self, module: nn.Module) -> Iterator[None]:
        tables: list[dict[str, Any]] = []
        for part in module.modules():
            tables += [part._parameters, part._buffers, vars(part)]
        held = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, torch.Tensor)]
        try:
            for table, name, x in held:
                table[name] = self.of(x)
            yield
        finally:
            for table, name, x in held:
                table[name] = x

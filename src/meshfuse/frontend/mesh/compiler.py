"""From the global graphs that AOTAutograd traced to this rank's programs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from meshfuse.collectives.channel import perform
from meshfuse.frontend.aten import annotations as annotation_ops
from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.calling.compiled_graph import CompiledGraph
from meshfuse.frontend.calling.compiler import Settings
from meshfuse.frontend.calling.cuda_graphs.replay import warn_not_captured
from meshfuse.frontend.diagnostics.bugs import BugReporter
from meshfuse.frontend.diagnostics.dump import open_dump
from meshfuse.frontend.mesh.boundary import Crossing
from meshfuse.frontend.mesh.checksums import checksum
from meshfuse.frontend.mesh.equality import digest_of
from meshfuse.frontend.mesh.exchange import Exchange
from meshfuse.frontend.mesh.meshes import Location, Meshes, sharding_error
from meshfuse.frontend.mesh.recording import Recording
from meshfuse.frontend.repairs.dynamo_graph import repair
from meshfuse.frontend.torch_internals import plainly
from meshfuse.frontend.tracing.aot import AtenGraphs, trace_to_aten
from meshfuse.frontend.tracing.convention import Convention, Runner
from meshfuse.frontend.tracing.dynamo import source_name
from meshfuse.graph.gradients import reached_only_by
from meshfuse.graph.interpret import interpret
from meshfuse.graph.ir import Constant, Graph, InMemory, Node, Shape
from meshfuse.graph.symbolic import Size, hint
from meshfuse.pipeline import Sharded, graphs_of_rank, plan_sharding
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, join, returned, strides_of
from meshfuse.sharding.partition import LocalGraphs
from meshfuse.sharding.placement import Sharding
from meshfuse.targets import generates_for

# Each rank has its own GPU, which is no difference between programs.
_DEVICE_INDEX = re.compile(r"(?<=device\(type=)('\w+'), index=\d+")


class Interpreted:
    """A local graph that runs op by op through PyTorch."""

    def __init__(self, graph: Graph) -> None:
        self.run: Runner = lambda arguments: interpret(graph, arguments, perform)


class PartialBackwards:
    """The backwards for calls in which some results got no gradient. Each is compiled when it is first needed."""

    def __init__(self, whole: CompiledGraph | Interpreted, sharded: Sharded, rank: int, bugs: BugReporter) -> None:
        self._whole, self._sharded, self._rank, self._bugs = whole, sharded, rank, bugs
        self._compiled: dict[tuple[int, ...], tuple[Runner, frozenset[int]]] = {}

    def without(self, absent: tuple[int, ...]) -> tuple[Runner, frozenset[int]]:
        """A backward that sends nothing back from those results, and the arguments that it reaches."""
        if absent not in self._compiled:
            self._compiled[absent] = self._compile(absent)
        return self._compiled[absent]

    def _compile(self, absent: tuple[int, ...]) -> tuple[Runner, frozenset[int]]:
        joint = self._sharded.joint
        assert joint.backward
        missing = {node for node, number in joint.tangents.items() if number in absent}
        zeroed = reached_only_by(joint.backward, missing, joint.tangents.keys() - missing)
        with self._bugs.watching():
            local = graphs_of_rank(self._sharded, self._rank, zeroed).backward
        assert local is not None
        reached = {number for number, node in returned(joint.backward.outputs).items() if node not in zeroed}
        backward = self._whole.variant(local, ()) if isinstance(self._whole, CompiledGraph) else Interpreted(local)
        return backward.run, frozenset(reached)


@dataclass(frozen=True)
class MeshCompilation:
    graphs: LocalGraphs
    forward: CompiledGraph | Interpreted
    backward: CompiledGraph | Interpreted | None
    # By position. Plain tensors and sizes have no crossing.
    arguments: dict[int, Crossing]
    gradients: dict[int, Crossing]
    results: dict[int, Crossing]
    tangents: dict[int, Crossing]
    convention: Convention
    inputs_with_gradient: frozenset[int]
    partial_backwards: PartialBackwards | None  # if several results may get a gradient
    exchange: Exchange
    replicated: dict[int, str]  # the plain tensors and numbers that the program reads, each with its label
    digest: int

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.graphs.sizes


def compile_on_mesh(
    module: fx.GraphModule, inputs: Sequence[Any], recording: Recording, settings: Settings
) -> MeshCompilation:
    """`module` is Dynamo's graph at global shapes, and `inputs` has a stand-in for each DTensor."""
    aten, annotations = trace_on_mesh(module, inputs), recording.locations
    convention = aten.convention
    if convention.needs_wrappers or convention.inputs != len(inputs):
        raise sharding_error(
            "on a mesh, meshfuse.jit cannot repeat this function's side effects: it updates an argument that requires "
            "grad outside torch.no_grad(), or one that shares memory with another, changes an argument's shape or "
            "strides, or leaves grad mode switched"
        )
    if settings.cuda_graphs:
        warn_not_captured("it runs on a mesh")
    located = {number: location for number, x in enumerate(inputs) if (location := recording.location_of(x))}
    labels = _labels(module, inputs, recording)
    meshes, rank = Meshes([each.mesh for each in (*located.values(), *annotations)]), dist.get_rank()

    dump = open_dump("sharding", aten.forward)
    with BugReporter(aten.forward).watching():
        # Ops must be ours to have factor rules, also on a device where they will then be interpreted.
        sharded = plan_sharding(
            to_graph(aten.forward, on_mesh=True),
            to_graph(aten.backward, on_mesh=True) if aten.backward else None,
            lambda forward, backward: join(
                forward, backward, convention.results, convention.saved_sizes, convention.differentiable
            ),
            lambda joint: _constraints(joint, meshes, located, annotations),
            dump.write_stage if dump else None,
        )
        graphs = graphs_of_rank(sharded, rank)
    forward, joint, constraints, plan = sharded.forward, sharded.joint, sharded.constraints, sharded.plan

    def crossing(label: str, node: Node, location: Location, strides: Shape | None = None) -> Crossing:
        strides = strides_of(node) if strides is None else strides
        return Crossing(label, node.tensor_type, strides, location, meshes.sharding(location, node.shape), rank)

    compiled = _compiled(aten.forward, "forward" if aten.backward else "inference", graphs.forward, settings)
    backward, partial_backwards = None, None
    if aten.backward and graphs.backward:
        backward = _compiled(aten.backward, "backward", graphs.backward, settings)
        if len(joint.tangents) > 1:
            partial_backwards = PartialBackwards(backward, sharded, rank, BugReporter(aten.backward))

    given, results = forward.inputs, returned(joint.forward.outputs)
    placed = {n: _result_location(node, plan.forward.outputs[n], meshes, annotations) for n, node in results.items()}
    return MeshCompilation(
        graphs,
        forward=compiled,
        backward=backward,
        arguments={n: crossing(labels[n], given[n], location) for n, location in located.items()},
        gradients={n: crossing(labels[n], given[n], location.reduced()) for n, location in located.items()},
        results={n: crossing(f"result {n}", x, placed[n], forward.outputs[n].strides) for n, x in results.items()},
        tangents={
            n: crossing(f"the gradient of result {n}", x, placed[n].reduced()) for x, n in joint.tangents.items()
        },
        convention=convention,
        inputs_with_gradient=aten.inputs_with_gradient,
        partial_backwards=partial_backwards,
        exchange=Exchange(constraints.everyone, rank, meshes.device),
        replicated={number: labels[number] for number in _inputs_read(forward) if number not in located},
        digest=_digest(aten, forward, constraints),
    )


def trace_on_mesh(module: fx.GraphModule, inputs: Sequence[Any]) -> AtenGraphs:
    _mark_results(module)
    repair(module)
    return trace_to_aten(module, inputs)


def _mark_results(module: fx.GraphModule) -> None:
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        for node in output.all_input_nodes:
            if isinstance(node.meta.get("example_value"), torch.Tensor):
                output.replace_input_with(node, module.graph.call_function(annotation_ops.result, (node,)))
    module.recompile()


def _labels(module: fx.GraphModule, inputs: Sequence[Any], recording: Recording) -> list[str]:
    names = [recording.names.in_users_terms(source_name(node)) for node in module.graph.find_nodes(op="placeholder")]
    return ["a tensor of the optimizer"] * (len(inputs) - len(names)) + [f"`{name}`" for name in names]


def _constraints(
    joint: JointGraph, meshes: Meshes, arguments: dict[int, Location], annotations: Sequence[Location]
) -> Constraints:
    nodes = joint.forward.nodes + (joint.backward.nodes if joint.backward else ())
    shapes = {node.op.number: node.shape for node in nodes if isinstance(node.op, Annotation)}
    inputs = joint.forward.inputs
    return Constraints(
        meshes.everyone,
        meshes.default_mesh,
        {number: meshes.sharding(location, inputs[number].shape) for number, location in arguments.items()},
        {number: meshes.sharding(annotations[number], shape) for number, shape in shapes.items()},
        {n: meshes.sharding(each.as_used(), inputs[n].shape) for n, each in arguments.items() if each.gathered_axes},
    )


def _result_location(node: Node, sharding: Sharding, meshes: Meshes, annotations: Sequence[Location]) -> Location:
    if isinstance(node.op, Annotation):
        return annotations[node.op.number]
    return meshes.location(sharding, node.shape)


def _compiled(module: fx.GraphModule, role: str, local: Graph, settings: Settings) -> CompiledGraph | Interpreted:
    devices = {node.device for node in local.nodes if node.type and not isinstance(node.op, InMemory)}
    if settings.interpret or (settings.build and not all(map(generates_for, devices))):
        return Interpreted(local)
    return CompiledGraph(module, role, None, settings.build, local, settings.autotune)


def _inputs_read(forward: Graph) -> list[int]:
    """A tensor that is only overwritten may start out as anything."""
    users, kept = forward.users(), set(forward.results)
    return [number for number, node in enumerate(forward.inputs) if node.type is None or users[node] or node in kept]


def _digest(aten: AtenGraphs, forward: Graph, constraints: Constraints) -> int:
    types = [(node.dtype, [*map(hint, node.shape)]) for node in forward.inputs if node.type]
    with plainly():
        constants = [
            checksum(node.op.value, 0).item() for node in forward.nodes if isinstance(node.op, Constant) and node.type
        ]
    texts = [aten.forward.code, aten.backward.code if aten.backward else "", repr((types, constants, constraints))]
    return digest_of(_DEVICE_INDEX.sub(r"\1", text) for text in texts)

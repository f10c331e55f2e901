"""The whole compiler, one pass to a line: from graphs of primitives to a program that runs.

On a mesh, `plan_sharding` and `graphs_of_rank` come first, and `compile_graph` takes each graph that they leave.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from meshfuse.fusion.early_collectives import start_collectives_early
from meshfuse.fusion.steps import Fusion
from meshfuse.fusion.sweep import fuse
from meshfuse.fusion.temporaries import free_temporaries_early
from meshfuse.graph.ir import Graph, Node
from meshfuse.graph.ops.control import control_flow_of
from meshfuse.graph.ops.loop import loop_of
from meshfuse.graph.verify import verify
from meshfuse.host import ir as host
from meshfuse.host.batch import batch_launches
from meshfuse.host.build import build_host_program
from meshfuse.host.early_loads import mark_settled_buffers
from meshfuse.host.expiring_terms import copy_expiring_terms
from meshfuse.host.ir import HostProgram
from meshfuse.host.library_waits import wait_for_library_collectives
from meshfuse.host.memory import insert_frees
from meshfuse.host.reuse import reuse_memory
from meshfuse.host.waits import sink_waits
from meshfuse.passes.capture import capture_obstacle, mutated_inputs
from meshfuse.passes.implementations import choose_implementations
from meshfuse.passes.large_products import Candidates
from meshfuse.passes.limits import Limits
from meshfuse.passes.memory import plan_memory
from meshfuse.passes.nesting import reduce_inner_dims_first
from meshfuse.passes.padding import pad_matmuls
from meshfuse.passes.recompute import recompute_late_operands
from meshfuse.passes.scatters import sort_scatters
from meshfuse.passes.simplify import simplify
from meshfuse.passes.write_back import scatter_into_bases
from meshfuse.program import PlannedKernels, Program, plan_kernels
from meshfuse.sharding.arg_reductions import expand_arg_reductions
from meshfuse.sharding.collective_calls import adopt_functional_collectives
from meshfuse.sharding.fused_all_reduce import fuse_all_reduces
from meshfuse.sharding.joint import Constraints, JointGraph
from meshfuse.sharding.partition import LocalGraphs, partition
from meshfuse.sharding.plan import Plan as ShardingPlan
from meshfuse.sharding.propagate import propagate
from meshfuse.sharding.regather import gather_again
from meshfuse.streams import chunk_losses, form_stream_loops
from meshfuse.support import progress
from meshfuse.targets.target import Targets

Stage = Graph | JointGraph | ShardingPlan | Fusion | HostProgram | PlannedKernels
Observer = Callable[[str, Stage], None]
After = TypeVar("After", bound=Stage)


class Passes:
    """Runs passes. What each makes is shown to `observe`, under the pass's name, and then verified."""

    def __init__(self, observe: Observer | None) -> None:
        self.observe = observe or (lambda name, stage: None)

    def run(self, transform: Callable[..., After], before: Stage, *context: Any) -> After:
        after = transform(before, *context)
        if after is before and isinstance(after, Graph):
            self.observe(transform.__name__, after)
        else:
            self.accept(transform.__name__, after)
        return after

    def accept(self, name: str, stage: Stage) -> None:
        self.observe(name, stage)
        if isinstance(stage, Graph):
            verify(stage)
        elif isinstance(stage, HostProgram):
            host.verify(stage)


@dataclass(frozen=True)
class Sharded:
    """Where every value of a program lives. It is the same on all ranks."""

    forward: Graph  # with the values that it saves among its results
    joint: JointGraph
    constraints: Constraints
    plan: ShardingPlan


def plan_sharding(
    forward: Graph,
    backward: Graph | None,
    join: Callable[[Graph, Graph | None], JointGraph],
    constrain: Callable[[JointGraph], Constraints],
    observe: Observer | None = None,
) -> Sharded:
    """The caller says how the two graphs `join`, and what placements the user's tensors `constrain` them to."""
    passes = Passes(observe)

    def prepared(graph: Graph) -> Graph:
        passes.accept("graph", graph)
        graph = passes.run(simplify, graph)
        return passes.run(expand_arg_reductions, graph)

    forward = prepared(forward)
    joint = join(forward, backward and prepared(backward))
    constraints = constrain(joint)
    joint = passes.run(gather_again, joint, constraints)
    plan = passes.run(propagate, joint, constraints)
    return Sharded(forward, joint, constraints, plan)


def graphs_of_rank(sharded: Sharded, rank: int, zeroed: Collection[Node] = ()) -> LocalGraphs:
    """`zeroed` are the nodes of the backward that only absent gradients reach."""
    return partition(sharded.joint, sharded.plan, sharded.constraints, rank, zeroed)


@progress.step("fusing")
def compile_graph(
    graph: Graph,
    targets: Targets,
    build: bool = True,
    observe: Observer | None = None,
    limits: Limits | None = None,
    autotune: bool = False,
) -> Program:
    """Kernels compile in the background, or with `build=False` not until they are launched.

    The program serves the sizes that give the same answers as `limits` has afterwards. With `autotune`, each
    kernel's schedule is chosen by measurement.
    """
    limits = limits or Limits(graph)
    passes = Passes(observe)
    passes.accept("graph", graph)

    graph = _prepare(passes, graph)
    graph = passes.run(chunk_losses, graph)
    graph = passes.run(fuse_all_reduces, graph, targets)

    fusion = _fuse(passes, graph, targets, limits)
    graph = fusion.graph

    program = build_host_program(fusion)  # not valid until the next pass has added its waits
    program = passes.run(wait_for_library_collectives, program)
    program = passes.run(batch_launches, program)
    program = passes.run(mark_settled_buffers, program, targets)
    program = passes.run(sink_waits, program)
    program = passes.run(copy_expiring_terms, program)
    program = passes.run(reuse_memory, program)
    program = passes.run(insert_frees, program)

    kernels = passes.run(plan_kernels, program, targets, autotune)
    return Program(program, kernels, capture_obstacle(graph), mutated_inputs(graph), build, graph)


def _prepare(passes: Passes, graph: Graph) -> Graph:
    """The passes that the graph and each body of control flow start with."""
    graph = passes.run(adopt_functional_collectives, graph)
    graph = passes.run(simplify, graph)
    return passes.run(form_stream_loops, graph)


def _fuse(passes: Passes, graph: Graph, targets: Targets, limits: Limits) -> Fusion:
    """The passes that the graph and each body in it go through on their own."""
    graph = passes.run(choose_implementations, graph, targets, limits)
    graph = passes.run(recompute_late_operands, graph)
    graph = passes.run(sort_scatters, graph, targets)
    graph = passes.run(pad_matmuls, graph, targets, Candidates(graph, targets, limits))
    graph = passes.run(reduce_inner_dims_first, graph)
    graph = passes.run(scatter_into_bases, graph)
    graph = passes.run(plan_memory, graph)

    fusion = passes.run(fuse, graph, Candidates(graph, targets, limits))
    fusion = passes.run(free_temporaries_early, fusion)
    fusion = passes.run(start_collectives_early, fusion)

    bodies = {loop.body: _fuse(passes, loop.body, targets, limits) for loop in map(loop_of, graph.nodes) if loop}
    for body in (body for flow in map(control_flow_of, graph.nodes) if flow for body in flow.bodies):
        bodies[body] = _fuse(passes, _prepare(passes, body), targets, limits)
    return replace(fusion, bodies=bodies)

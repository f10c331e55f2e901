"""The compiler from one rank's graph to its program, one pass to a line. For how a rank gets it, see sharding/."""

from collections.abc import Callable
from typing import TypeVar

from meshfuse.fusion.early_collectives import start_collectives_early
from meshfuse.fusion.sweep import Fusion, fuse
from meshfuse.fusion.temporaries import free_temporaries_early
from meshfuse.graph.ir import Graph
from meshfuse.graph.streams import loop_of
from meshfuse.graph.verify import verify
from meshfuse.host import ir as host
from meshfuse.host.batch import batch_launches
from meshfuse.host.build import build_host_program
from meshfuse.host.expiring_terms import copy_expiring_terms
from meshfuse.host.ir import HostProgram
from meshfuse.host.library_waits import wait_for_library_collectives
from meshfuse.host.memory import insert_frees
from meshfuse.host.waits import sink_waits
from meshfuse.passes.capture import capture_obstacle, mutated_inputs
from meshfuse.passes.memory import plan_memory
from meshfuse.passes.nesting import reduce_rows_first
from meshfuse.passes.padding import pad_matmuls
from meshfuse.passes.simplify import simplify
from meshfuse.passes.write_back import scatter_into_bases
from meshfuse.program import Program
from meshfuse.sharding.collective_calls import adopt_functional_collectives
from meshfuse.sharding.fused_all_reduce import fuse_all_reduces
from meshfuse.streams import form_stream_loops
from meshfuse.support import progress

Stage = Graph | Fusion | HostProgram
Before = TypeVar("Before", bound=Stage)
After = TypeVar("After", bound=Stage)


class Passes:
    """Runs passes. What each makes is shown to `observe`, under the pass's name, and then verified."""

    def __init__(self, observe: Callable[[str, Stage], None] | None) -> None:
        self.observe = observe or (lambda name, stage: None)

    def run(self, transform: Callable[[Before], After], before: Before) -> After:
        after = transform(before)
        self.observe(transform.__name__, after)
        if isinstance(after, Graph) and after is not before:
            verify(after)
        elif isinstance(after, HostProgram):
            host.verify(after)
        return after


@progress.step("fusing")
def compile_graph(graph: Graph, build: bool = True, observe: Callable[[str, Stage], None] | None = None) -> Program:
    """Kernels compile in the background, or with `build=False` not until they are launched."""
    passes = Passes(observe)
    passes.observe("graph", graph)
    verify(graph)

    graph = passes.run(adopt_functional_collectives, graph)
    graph = passes.run(simplify, graph)
    graph = passes.run(form_stream_loops, graph)
    graph = passes.run(fuse_all_reduces, graph)

    fusion = _fuse(passes, graph)
    graph = fusion.graph
    bodies = {loop: _fuse(passes, loop.body) for loop in map(loop_of, graph.nodes) if loop}

    program = build_host_program(fusion, bodies)  # not valid until the next pass has added its waits
    program = passes.run(wait_for_library_collectives, program)
    program = passes.run(batch_launches, program)
    program = passes.run(sink_waits, program)
    program = passes.run(copy_expiring_terms, program)
    program = passes.run(insert_frees, program)
    return Program(program, capture_obstacle(graph), mutated_inputs(graph), build, graph)


def _fuse(passes: Passes, graph: Graph) -> Fusion:
    """The passes that the graph and the body of each loop go through on their own."""
    graph = passes.run(pad_matmuls, graph)
    graph = passes.run(reduce_rows_first, graph)
    graph = passes.run(scatter_into_bases, graph)
    graph = passes.run(plan_memory, graph)

    fusion = passes.run(fuse, graph)
    fusion = passes.run(free_temporaries_early, fusion)
    return passes.run(start_collectives_early, fusion)

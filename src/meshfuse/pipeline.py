"""The whole compiler on one page. On a mesh, `graph` is this rank's part of the program: see sharding/."""

from meshfuse.fusion.early_collectives import start_collectives_early
from meshfuse.fusion.sweep import Fusion, fuse
from meshfuse.fusion.temporaries import free_temporaries_early
from meshfuse.graph.ir import Graph
from meshfuse.graph.streams import loop_of
from meshfuse.graph.verify import verify
from meshfuse.host import ir as host
from meshfuse.host.batch import batch_launches
from meshfuse.host.build import build_host_program
from meshfuse.host.library_waits import wait_for_library_collectives
from meshfuse.host.memory import insert_frees
from meshfuse.host.shares import copy_expiring_shares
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


@progress.step("fusing")
def compile_graph(graph: Graph, build: bool = True) -> Program:
    """Kernels compile in the background, or with `build=False` not until they are launched."""
    simplified = verify(simplify(adopt_functional_collectives(verify(graph))))
    in_loops = form_stream_loops(simplified)

    fusion = _fuse(fuse_all_reduces(in_loops))
    in_memory = fusion.graph
    bodies = {loop: _fuse(loop.body) for loop in map(loop_of, in_memory.nodes) if loop}

    host_program = batch_launches(wait_for_library_collectives(build_host_program(fusion, bodies)))
    host_program = copy_expiring_shares(sink_waits(host_program))
    host_program = host.verify(host.in_every_block(insert_frees, host_program))

    program = Program(host_program, capture_obstacle(in_memory), mutated_inputs(in_memory), build)
    program.graph = in_memory
    program.history = {"graph": graph, "simplified": simplified, "in_memory": in_memory, "fused": fusion}
    return program


def _fuse(graph: Graph) -> Fusion:
    in_memory = verify(plan_memory(scatter_into_bases(reduce_rows_first(pad_matmuls(graph)))))
    return start_collectives_early(free_temporaries_early(fuse(in_memory)))

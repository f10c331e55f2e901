"""The whole compiler on one page."""

from meshfuse.fusion.sweep import fuse
from meshfuse.graph.ir import Graph
from meshfuse.graph.memory import plan_memory
from meshfuse.graph.simplify import simplify
from meshfuse.graph.verify import verify
from meshfuse.host import ir as host
from meshfuse.host.build import build_host_program
from meshfuse.host.capture import capture_obstacle, mutated_inputs
from meshfuse.host.memory import insert_frees
from meshfuse.program import Program


def compile_graph(graph: Graph, build: bool = True) -> Program:
    """Kernels compile in the background, or with `build=False` not until they are launched."""
    simplified = verify(simplify(verify(graph)))
    in_memory = verify(plan_memory(simplified))
    fusion = fuse(in_memory)
    host_program = host.verify(insert_frees(build_host_program(fusion)))
    program = Program(host_program, capture_obstacle(in_memory), mutated_inputs(in_memory), build)
    program.history = {"graph": graph, "simplified": simplified, "in_memory": in_memory, "fused": fusion}
    return program

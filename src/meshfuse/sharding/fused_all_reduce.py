"""Makes a small all-reduce the load step of the kernel that follows it.

The collective then only shows each rank its peers' operands. Their sum is ordinary arithmetic, which fuses like any
other, and has the bits that the transport would have given it: rank order, float32 or wider, one rounding.
"""

import functools
import operator
from dataclasses import replace

from meshfuse.collectives.channel import can_show
from meshfuse.collectives.reductions import FLOATS
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import Compound, Graph, Node, Result
from meshfuse.graph.ops.collective import collective_of, communicate
from meshfuse.graph.symbolic import hint
from meshfuse.targets.target import Targets


def fuse_all_reduces(graph: Graph, targets: Targets) -> Graph:
    candidates = [node for node in graph.nodes if _is_small_sum(node, targets)]
    if not candidates:
        return graph
    read_by_kernels = {
        operand.base
        for node in graph.nodes
        if not node.is_view and not isinstance(node.op, Compound)
        for operand in node.inputs
    }
    users = graph.users()
    fused = {call for call in candidates if users[call][0] in read_by_kernels}

    def fuse(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Result) and node.inputs[0] in fused:
            return inputs[0]
        collective = collective_of(node)
        if collective is None or node not in fused:
            return None
        x = Tensor(builder, inputs[0])
        terms = communicate(builder, replace(collective, is_fused=True), [x], [x.type] * collective.team.size)
        builder.origin = replace(node.origin, op="meshfuse.all_reduce.sum")
        # The terms last only until the next collective, so the sum must not be computed again at a later use.
        return functools.reduce(operator.add, (term.widened() for term in terms)).to(x.dtype).stored(distinct=True).node

    return rewrite(graph, fuse)


def _is_small_sum(node: Node, targets: Targets) -> bool:
    collective = collective_of(node)
    if collective is None or (collective.kind, collective.reduction) != ("all_reduce", "sum"):
        return False
    x = node.inputs[0]
    nbytes = hint(x.numel) * x.dtype.itemsize
    return x.dtype in FLOATS and targets(x.device) is not None and can_show(collective, x.device, nbytes)

"""all_reduce(a) + b + all_reduce(c) becomes b + all_reduce(a + c).

DTensor reduces the gradient that each of the q, k and v projections sends back, and only then adds the three.
"""

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import Graph, Node, Pointwise, Result, Store
from meshfuse.graph.ops.collective import Collective, collective_of, on_group
from meshfuse.sharding.linearity import only_moves


def merge_all_reduces(graph: Graph) -> Graph:
    sums = _Sums(graph)
    if not sums.ends:
        return graph
    dropped_calls = {node.inputs[0] for node in sums.inside if isinstance(node.op, Result)}
    # Inside a sum a node is renamed to the part of it that has yet to be reduced, and this holds the rest.
    settled: dict[Node, Tensor | None] = {}

    def merge(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node in dropped_calls or (node in sums.inside and isinstance(node.op, Result)):
            settled[node] = None
            return inputs[0]
        if node not in sums.inside and node not in sums.ends:
            return None
        operands = [(old, Tensor(builder, new)) for old, new in zip(node.inputs, inputs)]
        pending = _applied(node, [new if old in sums.inside else None for old, new in operands])
        rest = settled[node] = _applied(node, [settled[old] if old in sums.inside else new for old, new in operands])
        assert pending is not None
        if node in sums.inside:
            return pending.node
        total = on_group(sums.collectives[node], pending)
        return (total if rest is None else (rest.widened() + total.widened()).to(node.dtype)).node

    return rewrite(graph, merge)


class _Sums:
    def __init__(self, graph: Graph) -> None:
        self._users, self._kept = graph.users(), {*graph.results, *(update.value for update in graph.updates)}
        self.collectives: dict[Node, Collective] = {}  # for each value that is linear in the results of an all-reduce
        for node in graph.nodes:
            if isinstance(node.op, Result):
                collective = collective_of(node.inputs[0])
                if collective and (collective.kind, collective.reduction) == ("all_reduce", "sum") and _may_wait(node):
                    self.collectives[node] = collective
            elif _is_linear(node) and len(found := {self.collectives[term] for term in self._terms(node)}) == 1:
                self.collectives[node] = found.pop()

        self.ends: set[Node] = set()  # where the one all-reduce of each sum goes
        self.inside: set[Node] = set()  # what leads there from the all-reduces that it replaces
        for node in reversed(self.collectives):
            if node not in self.inside and len(self._terms(node)) == 2:
                self.ends.add(node)
            if node in self.inside or node in self.ends:
                self.inside |= self._terms(node)

    def _terms(self, node: Node) -> set[Node]:
        """Its operands whose all-reduce can wait, since nothing else reads them."""
        return {x for x in node.inputs if x in self.collectives and len(self._users[x]) == 1 and x not in self._kept}


def _may_wait(total: Node) -> bool:
    """Adding 16-bit terms rounds them again, which only those of bfloat16 products may bear."""
    (terms,) = total.inputs[0].inputs
    while only_moves(terms) and len(terms.inputs) == 1:
        (terms,) = terms.inputs
    return total.dtype not in HALF_DTYPES or (total.dtype == torch.bfloat16 and isinstance(terms.op, Result))


def _is_linear(node: Node) -> bool:
    if node.is_view or isinstance(node.op, Store):
        return bool(node.inputs) and node.numel == node.inputs[0].numel
    if node.op == Pointwise(P.cast):
        return (node.inputs[0].dtype, node.dtype) == (torch.bfloat16, torch.float32)
    return node.op in (Pointwise(P.add), Pointwise(P.sub), Pointwise(P.copy)) and node.dtype.is_floating_point


def _applied(node: Node, operands: list[Tensor | None]) -> Tensor | None:
    """A linear op on other operands, of which None stands for zero."""
    given = [operand for operand in operands if operand is not None]
    if not given:
        return None
    if len(given) == len(operands) and not isinstance(node.op, Store):
        return given[0].builder.tensor(node.op, given, node.tensor_type)
    return -given[0] if node.op == Pointwise(P.sub) and operands[0] is None else given[0]

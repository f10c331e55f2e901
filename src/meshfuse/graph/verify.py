"""The invariants of a graph."""

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.ir import (
    Accumulate,
    Cat,
    Gather,
    Graph,
    InMemory,
    Node,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    Sort,
    Store,
    View,
    Write,
)
from meshfuse.graph.symbolic import hint, product, total


class Malformed(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"{node} from {node.origin.op} {problem}")
        self.origin = node.origin


def verify(graph: Graph) -> Graph:
    seen: set[Node] = set()
    for node in graph.nodes:
        if not seen.issuperset(node.inputs):
            raise Malformed(node, "comes before one of its inputs")
        if problem := _problem(node):
            raise Malformed(node, problem)
        seen.add(node)
    for result in graph.results:
        if result not in seen:
            raise Malformed(result, "is returned but never computed")
    return graph


def _differ(left: Node, right: Node) -> bool:
    """Guards may equate sizes that look different, so only those that are plain numbers are compared."""
    pairs = zip(left.shape, right.shape)
    return len(left.shape) != len(right.shape) or any(type(a) is type(b) is int and a != b for a, b in pairs)


def _problem(node: Node) -> str | None:
    match node.op:
        case Pointwise(primitive):
            if any(_differ(node, operand) for operand in node.inputs):
                return "has an operand of another shape"
            values = node.inputs[1:] if primitive is P.where else node.inputs
            if len({operand.dtype for operand in values}) > 1:
                return "mixes dtypes"
            if primitive is P.where and node.inputs[0].dtype != torch.bool:
                return "has a condition that is not bool"
        case Reduce(_, dims) if any(node.shape[dim] != 1 for dim in dims):
            return "keeps a reduced extent"
        case View(index) | Gather(index) | Scatter(index) | Accumulate(index) | Write(index=index) if len(index) != len(
            node.inputs[0].shape
        ):
            return "has an index of the wrong rank"
        case Scan() | Sort() if any(_differ(node.inputs[0], operand) for operand in node.inputs):
            return "has parts of different shapes"
        case Sort() if node.dtype not in (torch.int32, torch.int64):
            return "has keys that are not integers"
        case Accumulate() if node.dtype != node.inputs[1].dtype:
            return "mixes dtypes"
        case Cat(dim) if hint(total(piece.shape[dim] for piece in node.inputs)) != hint(node.shape[dim]):
            return "is not as long as its pieces"
        case Store() if node.inputs and hint(product(node.shape)) != hint(node.inputs[0].numel):
            return "changes the number of elements"
        case InMemory(strides) if node.type and len(strides) != len(node.shape):
            return "has strides of the wrong rank"
    return None

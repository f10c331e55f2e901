"""Matrix products in a graph."""

from meshfuse.graph.ir import Call, Node

#: Their results are always fresh, dense and row-major, and they take `out=`.
MATMULS = ("aten.mm.default", "aten.addmm.default", "aten.bmm.default")


def is_matmul(node: Node) -> bool:
    """Whether it is the call of a matrix product."""
    return isinstance(node.op, Call) and str(node.op.target) in MATMULS

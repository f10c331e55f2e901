"""A matmul whose summed dim is cut. Each chunk adds its product to a sum, which is rounded once after the loop."""

from collections.abc import Sequence

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Operation
from meshfuse.graph.ir import Node, Result
from meshfuse.graph.layout import dense_strides, has_strides, layout_of, memory_order
from meshfuse.graph.ops.matmul import Matmul, widens_as_it_multiplies
from meshfuse.graph.symbolic import Size


def can_carry(operation: Operation) -> bool:
    """Whether it is a matmul that can be summed over chunks."""
    if not isinstance(operation.op, Matmul) or operation.op.is_scaled or not operation.results:
        return False
    result, has_one_dtype = operation.results[0], len({operand.dtype for operand in operation.operands}) == 1
    return has_one_dtype and result.dtype.is_floating_point and result.dtype.itemsize > 1 and len(result.shape) > 1


def added_to(builder: Builder, total: Node, left: Node, right: Node, beta: Size) -> Node:
    """beta * total + left @ right, in the dtype of `total`."""
    if left.dtype != total.dtype and not widens_as_it_multiplies(total.device):
        left, right = (_widened(Tensor(builder, operand)) for operand in (left, right))
    matmul = Matmul(beta=beta, result_dtype=None if left.dtype == total.dtype else total.dtype)
    call = builder.add(matmul, [total, left, right], None)
    return builder.add(Result(dense_strides(total.shape), ()), [call], total.type)


def completed(total: Tensor, addends: Sequence[Tensor], result: Node) -> Tensor:
    """What stands for the matmul's `result` after the loop."""
    assert isinstance(result.op, Result)
    for addend in addends:
        total = total + addend.to(total.dtype)
    total = total.to(result.dtype)
    return total if has_strides(total.node, result.op.strides) else total.stored(result.op.strides, distinct=True)


def _widened(operand: Tensor) -> Node:
    layout = layout_of(operand.node)
    order = memory_order(layout.strides) if layout else None
    return operand.widened().stored(dense_strides(operand.shape, order)).node

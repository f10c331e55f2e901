"""A call of the library's matmul, as a kernel that could run in its place."""

from collections.abc import Mapping, Sequence

import torch

from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.ir import Node
from meshfuse.graph.layout import address, layout_of
from meshfuse.graph.ops.call import Call, aten
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.symbolic import Axis, Expr, Size, is_nonnegative
from meshfuse.kernel.ir import Kernel, Store
from meshfuse.kernel.lower import Placed
from meshfuse.kernel.scalars import TRUE, Contraction, Scalar, load, non_negative


def can_lower(call: Node) -> bool:
    """Whether it multiplies 16-bit matrices that are never empty, and whose sizes are known to agree."""
    is_grouped = _is_grouped_by_rows(call)
    if not (is_grouped or isinstance(call.op, Matmul)) or any(operand.type is None for operand in call.inputs):
        return False
    left, right = call.inputs[:2] if is_grouped else call.inputs[-2:]
    if left.dtype not in HALF_DTYPES or right.dtype != left.dtype or len(right.shape) < 2:
        return False
    if isinstance(call.op, Matmul) and any(x.dtype not in (left.dtype, call.op.result_dtype) for x in call.inputs):
        return False
    is_filled = all(is_nonnegative(extent - 1) and extent != 1 for x in (left, right) for extent in x.shape[-2:])
    batches = call.inputs[2].shape if is_grouped else left.shape[:-2]
    agree = left.shape[-1] == right.shape[-2] and batches == right.shape[:-2]
    is_on_one_device = len({operand.device for operand in call.inputs}) == 1
    return is_filled and agree and is_on_one_device and all(is_nonnegative(extent - 1) for extent in batches)


def _is_grouped_by_rows(call: Node) -> bool:
    if not isinstance(call.op, Call) or call.op.target is not aten._grouped_mm.default:
        return False
    if [len(operand.shape) for operand in call.inputs] != [2, 3, 1] or call.op.arguments["offs"] is None:
        return False
    ends = call.inputs[2]
    layout = layout_of(ends)
    return ends.dtype == torch.int32 and ends.shape != (1,) and layout is not None and layout.strides == (1,)


def lower_product(call: Node, result: Node, placed: Mapping[Node, Placed]) -> Kernel:
    def element(node: Node, index: Sequence[Size], mask: Scalar = TRUE) -> Scalar:
        layout = layout_of(node)
        assert layout is not None
        own = [0 if extent == 1 else at for at, extent in zip(index[len(index) - len(node.shape) :], node.shape)]
        return load(placed[node.base].buffer, layout.offset + address(own, layout.strides), mask)

    place = placed[result]
    index = [0 if extent == 1 else Axis(f"{place.buffer}_{dim}", extent) for dim, extent in enumerate(result.shape)]
    matrix, row, column = (0, *index)[-3:]
    if isinstance(call.op, Matmul):
        *addends, left, right = call.inputs
        group, ends = matrix, None
    else:
        addends, (left, right, all_ends) = [], call.inputs
        group = Axis("group", all_ends.numel)
        ends = element(all_ends, [group])
    depth = Axis("depth", left.shape[-1])
    sides = element(left, [matrix, row, depth]), element(right, [group, depth, column])
    value: Scalar = Contraction(*sides, depth, (matrix, row, column), ends)
    if isinstance(call.op, Matmul):
        alpha, beta = call.op.alpha, call.op.beta
        value = value if alpha == 1 else value * alpha
        if isinstance(beta, Expr):  # which is 0 or 1
            value = value + element(addends[0], index, non_negative(beta - 1)).to(torch.float32)
        elif addends and beta != 0:  # as in eager, an addend that is scaled by 0 may hold NaNs
            addend = element(addends[0], index).to(torch.float32)
            value = value + (addend if beta == 1 else addend * beta)
    axes = tuple(axis for axis in index if isinstance(axis, Axis))
    return Kernel(
        axes, (), (Store(place.buffer, address(index, place.strides), value.to(result.dtype), frozenset(axes)),)
    )

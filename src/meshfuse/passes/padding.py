"""Pads large 16-bit matmuls with zeros where their rows would start misaligned, as a vocabulary of 50257 makes them.

cuBLAS is several times slower on those. The copies are kernels like any other, so they fuse with their neighbours.
A product that we can generate takes any extents, so it only needs longer strides, and only where rows are misaligned.
"""

from dataclasses import replace

from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.factors import Operation, operations
from meshfuse.graph.ir import Compound, Graph, Node, Result, Store, positions
from meshfuse.graph.layout import dense_strides, layout_of, memory_order
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.symbolic import hint, is_multiple
from meshfuse.kernel.large_products import LINE_ELEMENTS
from meshfuse.passes.large_products import Candidates
from meshfuse.targets.target import Targets

_FEWEST_PRODUCTS = 10**9  # below which the launches of the copies cost more than is gained
_PRODUCTS_PER_COPY = 300  # for each element that has to be copied
_ALIGNED_ELEMENTS = 8

Padding = tuple[int, int, int]  # to add to m, k and n


def pad_matmuls(graph: Graph, targets: Targets, ours: Candidates) -> Graph:
    paddings = {each.node: padding for each in operations(graph) if any(padding := _padding_of(each, targets))}
    if not paddings:
        return graph
    users, returned = graph.users(), {*graph.results, *(update.value for update in graph.updates)}

    def needs_its_layout(node: Node) -> bool:
        """Whether anything but our kernels and the copies for padded matmuls reads it."""
        return node in returned or any(
            needs_its_layout(user) if user.is_view else isinstance(user.op, Compound) and not is_copied(node, user)
            for user in users[node]
        )

    def is_copied(operand: Node, call: Node) -> bool:
        if call not in paddings:
            return False
        return all(any(by) for x, by in zip(call.inputs, amounts_for(call)) if x is operand)

    def amounts_for(call: Node) -> list[tuple[int, int]]:
        if call in ours.results:
            return [*[(0, 0)] * len(call.inputs[:-2]), *map(_to_align_rows, call.inputs[-2:])]
        return _operand_paddings(call, paddings[call])

    copied = {operand.base for call in paddings for operand in call.inputs if is_copied(operand, call)}

    def pad(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node in paddings:
            triples = zip(inputs, node.inputs, amounts_for(node))
            operands = [_padded(Tensor(builder, new), old, by) for new, old, by in triples]
            if node in ours.results:
                operands = [x.view(old.shape, positions(old.shape)) for x, old in zip(operands, node.inputs)]
            return builder.add(node.op, [operand.node for operand in operands], None)
        if isinstance(node.op, Store) and node.inputs and node in copied and not needs_its_layout(node):
            return inputs[0]
        if isinstance(node.op, Result) and node.inputs[0] in paddings:
            rows, _, columns = paddings[node.inputs[0]]
            if node.inputs[0] in ours.results:
                if not columns or needs_its_layout(node):
                    return None
                strides = dense_strides((*node.shape[:-1], node.shape[-1] + -node.shape[-1] % LINE_ELEMENTS))
                return builder.add(Result(strides, node.op.path), inputs, node.type)
            shape = (*node.shape[:-2], node.shape[-2] + rows, node.shape[-1] + columns)
            wide = builder.add(Result(dense_strides(shape), ()), inputs, replace(node.tensor_type, shape=shape))
            result = Tensor(builder, wide).slice(len(shape) - 2, 0, node.shape[-2])
            result = result.slice(len(shape) - 1, 0, node.shape[-1])
            return (result.stored(node.op.strides) if (rows or columns) and needs_its_layout(node) else result).node
        return None

    return rewrite(graph, pad)


def _is_column_major(operand: Node) -> bool:
    layout = layout_of(operand)
    return layout is not None and layout.strides[-2] == 1 != layout.strides[-1]


def _padding_of(operation: Operation, targets: Targets) -> Padding:
    if not isinstance(operation.op, Matmul):
        return 0, 0, 0
    left, right = operation.operands[-2:]
    target = targets(left.device) if left.dtype in HALF_DTYPES and len(right.shape) > 1 else None
    if target is None:
        return 0, 0, 0
    multiple = max(target.matmul_alignment // left.dtype.itemsize, 1)
    (m, k), n = left.shape[-2:], right.shape[-1]
    # Only an extent that some tensor is contiguous along decides where rows start.
    decides = _is_column_major(left), not _is_column_major(left) or _is_column_major(right), True
    dm, dk, dn = (-size % multiple if does and isinstance(size, int) else 0 for size, does in zip((m, k, n), decides))
    products = operation.op.cost(operation).multiplications
    copies = hint(left.numel) * bool(dm or dk) + hint(right.numel) * bool(dk or dn)
    copies += products // max(hint(k), 1) * bool(dm or dn)
    return (dm, dk, dn) if products >= max(_FEWEST_PRODUCTS, copies * _PRODUCTS_PER_COPY) else (0, 0, 0)


def _to_align_rows(operand: Node) -> tuple[int, int]:
    """What to add to its last two dims."""
    layout, dim = layout_of(operand), -2 if _is_column_major(operand) else -1
    extent = operand.shape[dim]
    if not isinstance(extent, int) or (layout and is_multiple(layout.strides[-3 - dim], _ALIGNED_ELEMENTS)):
        return 0, 0
    return (-extent % LINE_ELEMENTS, 0) if dim == -2 else (0, -extent % LINE_ELEMENTS)


def _operand_paddings(call: Node, padding: Padding) -> list[tuple[int, int]]:
    """What to add to the last two dims of each operand. A bias may broadcast along either."""
    m, k, n = padding
    extents = [(1, 1, *bias.shape)[-2:] for bias in call.inputs[:-2]]
    return [*((m * (rows != 1), n * (columns != 1)) for rows, columns in extents), (m, k), (k, n)]


def _padded(operand: Tensor, original: Node, amounts: tuple[int, int]) -> Tensor:
    """It is padded in the order of its memory, so that a matrix and its transpose share one copy."""
    if not any(amounts):
        return operand
    layout = layout_of(original)
    order = memory_order(layout.strides) if layout else list(range(operand.rank))
    by_dim = dict(zip((operand.rank - 2, operand.rank - 1), amounts))
    padded = operand.permute(order)
    for place, dim in enumerate(order):
        shape = (*padded.shape[:place], by_dim.get(dim, 0), *padded.shape[place + 1 :])
        padded = operand.builder.cat([padded, operand.builder.full(0, replace(padded.type, shape=shape))], place)
    return padded.stored().permute([order.index(dim) for dim in range(operand.rank)])

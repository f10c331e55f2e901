"""Graph nodes to kernels, by one function: the value of a node at an index.

Views only rewrite the index. Cat and scatter choose among masked loads. Recursion ends at nodes that have a buffer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph import ir as graph
from meshfuse.graph.ir import Node, Shape, looked_up, positions
from meshfuse.graph.layout import address, bind, dense_strides, index_in_input, scattered_dims
from meshfuse.graph.symbolic import Axis, Size, is_within, leaves_of, substitute
from meshfuse.kernel.axes import in_memory_order, split_at_reshapes
from meshfuse.kernel.ir import Kernel, Store
from meshfuse.kernel.scalars import (
    BAD_INDEX,
    FALSE,
    TRUE,
    Buffer,
    Checked,
    Constant,
    LookedUp,
    Part,
    Position,
    Reduction,
    Scalar,
    apply,
    load,
    non_negative,
)

Index = tuple[Size, ...]


@dataclass(frozen=True)
class Placed:
    """Where a node lies in memory."""

    buffer: Buffer
    strides: Shape


def lower_root(root: Node, name: str, placed: Mapping[Node, Placed]) -> tuple[Kernel, Placed]:
    """The kernel that computes one node from the nodes that are already `placed`, and where it puts the result."""
    lowering = _Lowering(placed)
    walked = root.inputs[1 if isinstance(root.op, graph.Write) else 0].shape if root.inputs else root.shape
    if not isinstance(root.op, graph.Write | graph.Reduce):
        walked = root.shape
    index = tuple(0 if extent == 1 else Axis(f"{name}_{dim}", extent) for dim, extent in enumerate(walked))
    axes = tuple(axis for axis in index if isinstance(axis, Axis))
    reduced: tuple[Axis, ...] = ()
    mask = TRUE
    stored_at: Index = index
    match root.op:
        case graph.Reduce(combiner, dims, part):
            reduced = tuple(axis for dim, axis in enumerate(index) if dim in dims and isinstance(axis, Axis))
            operands = tuple(lowering.value(operand, index, TRUE) for operand in root.inputs)
            value = Part(Reduction(combiner, operands, frozenset(reduced)), part) if reduced else operands[part]
            stored_at = tuple(0 if dim in dims else at for dim, at in enumerate(index))
        case graph.Write(_, pattern, wraps):
            value = lowering.value(root.inputs[1], index, TRUE)
            stored_at, mask = lowering.indirect(pattern, wraps, root.inputs[2:], walked, index, TRUE)
        case graph.Store():
            value = lowering.value(root.inputs[0], index, TRUE)
        case _:
            value = lowering.computed(root, index, TRUE)
    buffer, kept = Buffer(name, root.dtype), frozenset(axes) - frozenset(reduced)
    if isinstance(root.op, graph.InMemory):
        strides = root.op.strides
    else:
        # A temporary is laid out like what it is computed from.
        order = in_memory_order(Kernel(axes, reduced, (Store(buffer, 0, value, kept),))).axes
        by_stride = sorted(range(len(index)), key=lambda dim: order.index(index[dim]) if index[dim] != 0 else -1)
        strides = dense_strides(root.shape, by_stride)
    kernel = Kernel(axes, reduced, (Store(buffer, address(stored_at, strides), value, kept, mask),))
    return in_memory_order(split_at_reshapes(kernel)), Placed(buffer, strides)


class _Lowering:
    def __init__(self, placed: Mapping[Node, Placed]) -> None:
        self.placed = placed
        self.values: dict[tuple[Node, Index, Scalar], Scalar] = {}

    def value(self, node: Node, index: Sequence[Size], mask: Scalar) -> Scalar:
        """Where `mask` is false the index may be out of bounds, and the value is not used."""
        index = tuple(0 if extent == 1 else at for at, extent in zip(index, node.shape, strict=True))
        key = (node, index, mask)
        if key not in self.values:
            if node in self.placed:
                place = self.placed[node]
                is_safe = mask is TRUE or all(is_within(at, extent) for at, extent in zip(index, node.shape))
                self.values[key] = load(place.buffer, address(index, place.strides), TRUE if is_safe else mask)
            else:
                self.values[key] = self.computed(node, index, mask)
        return self.values[key]

    def computed(self, node: Node, index: Index, mask: Scalar) -> Scalar:
        match node.op:
            case graph.Pointwise(primitive):
                operands = [self.value(operand, index, mask) for operand in node.inputs]
                return apply(primitive, tuple(operands), node.dtype)
            case graph.View() | graph.Reshape():
                return self.value(node.inputs[0], index_in_input(node, index), mask)
            case graph.Full(value):
                return Constant(value, node.dtype)
            case graph.Iota(value):
                return Position(bind([value], node.shape, index)[0])
            case graph.Check(message):
                checked, valid = (self.value(operand, index, mask) for operand in node.inputs)
                return Checked(checked, valid, checked.filled(1), mask, message)
            case graph.Gather(pattern, wraps):
                source, _ = self.indirect(pattern, wraps, node.inputs[1:], node.shape, index, mask)
                return self.value(node.inputs[0], source, mask)
            case graph.Cat(dim):
                return self._cat(node, dim, index, mask)
            case graph.Scatter():
                return self._scatter(node, index, mask)
        raise NotImplementedError(f"{node} cannot be computed inside a kernel")

    def _cat(self, node: Node, dim: int, index: Index, mask: Scalar) -> Scalar:
        result = None
        end = node.shape[dim]
        for piece in reversed(node.inputs):
            start = 0 if piece is node.inputs[0] and end == piece.shape[dim] else end - piece.shape[dim]
            before_end = TRUE if result is None else non_negative(end - 1 - index[dim])
            inside = (TRUE if start == 0 else non_negative(index[dim] - start)) & before_end
            if inside is not FALSE:
                value = self.value(piece, (*index[:dim], index[dim] - start, *index[dim + 1 :]), mask & inside)
                result = value if result is None else value.where(before_end, result)
            end = start
        return result or Constant(0, node.dtype).filled(0)

    def _scatter(self, node: Node, index: Index, mask: Scalar) -> Scalar:
        base, values = node.inputs
        inside = TRUE
        found: dict[Size, Size] = {}
        for dim, (axis, start, step) in (scattered_dims(node) or {}).items():
            distance, count = index[dim] - start, 1 if axis is None else axis.extent
            inside &= (
                non_negative(distance) & non_negative((count - 1) * step - distance) & non_negative(-(distance % step))
            )
            if axis in found:  # a diagonal
                inside &= non_negative(found[axis] - distance // step) & non_negative(distance // step - found[axis])
            elif axis is not None:
                found[axis] = distance // step
        written = self.value(values, [found.get(axis, 0) for axis in positions(values.shape)], mask & inside)
        return written.where(inside, self.value(base, index, mask))

    def indirect(
        self, pattern: Index, wraps: bool, tensors: Sequence[Node], shape: Shape, index: Index, mask: Scalar
    ) -> tuple[Index, Scalar]:
        """An index with the elements of index tensors filled in, and whether all of those are in bounds."""
        replacements: dict[Size, Size] = dict(zip(positions(shape), index))
        all_valid = TRUE
        for axis in sorted({leaf for entry in pattern for leaf in leaves_of(entry)}, key=lambda leaf: leaf.key):
            for number, tensor in enumerate(tensors):
                if isinstance(axis, Axis) and axis == looked_up(number, axis.extent):
                    element = self.value(tensor, index, mask).to(torch.int64)
                    replacements[axis], valid = _checked_index(element, axis.extent, wraps, mask)
                    all_valid &= valid
        return tuple(substitute(entry, replacements) for entry in pattern), all_valid


def _checked_index(element: Scalar, extent: Size, wraps: bool, mask: Scalar) -> tuple[Size, Scalar]:
    if isinstance(element, Position) and is_within(element.index, extent):
        return element.index, TRUE
    limit: Scalar = Position(extent)
    if wraps:
        element = element.unless(element < 0, element + limit)
    valid = element.bits_as(torch.uint64) < limit.bits_as(torch.uint64)
    return LookedUp(Checked(element, valid, element.filled(0), mask, BAD_INDEX), extent), valid

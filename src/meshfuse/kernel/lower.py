"""Graph nodes to kernels, by one function: the value of a node at an index.

Views only rewrite the index. Cat and scatter choose among masked loads. Recursion ends at nodes that have a buffer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from meshfuse.graph import ir as graph
from meshfuse.graph.builder import with_extent
from meshfuse.graph.combiners import Simple, one_by_one
from meshfuse.graph.ir import BAD_INDEX, Node, Shape, looked_up, positions
from meshfuse.graph.layout import address, bind, dense_strides, index_in_input, scattered_dims
from meshfuse.graph.symbolic import Axis, Size, is_within, leaves_of, substitute
from meshfuse.kernel.axes import in_memory_order, split_at_reshapes
from meshfuse.kernel.ir import Kernel, Store
from meshfuse.kernel.scalars import (
    FALSE,
    TRUE,
    Buffer,
    Checked,
    Constant,
    LookedUp,
    Part,
    Position,
    Prefix,
    Ranked,
    Reduction,
    Scalar,
    Segment,
    apply,
    axes_of,
    load,
    non_negative,
)

Index = tuple[Size, ...]


@dataclass(frozen=True)
class Placed:
    """Where a node lies in memory."""

    buffer: Buffer
    strides: Shape


class _Bounds(Enum):
    """What becomes of an element of an index tensor that is out of range."""

    CHECKED = auto()  # the kernel fails
    WRAPPED = auto()  # the same, but a negative one counts from the end
    LEFT_OUT = auto()
    KNOWN = auto()  # there is none


def lower_root(root: Node, name: str, placed: Mapping[Node, Placed]) -> tuple[Kernel, Placed]:
    """The kernel that computes one node from the nodes that are already `placed`, and where it puts the result."""
    lowering = _Lowering(placed)
    walked = root.shape
    if isinstance(root.op, graph.Write | graph.Reduce):
        walked = root.inputs[1 if isinstance(root.op, graph.Write) else 0].shape
    index = tuple(0 if extent == 1 else Axis(f"{name}_{dim}", extent) for dim, extent in enumerate(walked))
    axes = tuple(axis for axis in index if isinstance(axis, Axis))
    reduced: tuple[Axis, ...] = ()
    mask = TRUE
    accumulation: graph.Accumulation | None = None
    stored_at: Index = index
    match root.op:
        case graph.Reduce(combiner, dims, part):
            reduced = tuple(axis for dim, axis in enumerate(index) if dim in dims and isinstance(axis, Axis))
            operands = tuple(lowering.value(operand, index, TRUE) for operand in root.inputs)
            value = Part(Reduction(combiner, operands, frozenset(reduced)), part) if reduced else operands[part]
            stored_at = tuple(0 if dim in dims else at for dim, at in enumerate(index))
        case graph.Scan(combiner, dim, part):
            reduced = tuple(axes_of(index[dim]))
            value = Prefix(combiner, tuple(lowering.value(x, index, TRUE) for x in root.inputs), index[dim], part)
        case graph.Sort(dim, first, part):
            reduced, among = tuple(axes_of(index[dim])), Axis("among", root.inputs[0].shape[dim])
            key = tuple(lowering.value(operand, with_extent(index, dim, among), TRUE) for operand in root.inputs)
            value = Ranked(key, frozenset([among]), first + index[dim], part)
        case graph.Segments(combiner):
            triples = zip(*(root.inputs[number::3] for number in range(3)))
            (value,) = one_by_one(combiner, [(lowering.segment(combiner, x, a, b, index),) for x, a, b in triples])
        case graph.Write(_, pattern, wraps, accumulation):
            value = lowering.value(root.inputs[1], index, TRUE)
            bounds = _Bounds.LEFT_OUT if accumulation else _Bounds.WRAPPED if wraps else _Bounds.CHECKED
            stored_at, mask = lowering.indirect(pattern, bounds, root.inputs[2:], walked, index, TRUE)
        case graph.Store():
            value = lowering.value(root.inputs[0], index, TRUE)
        case _:
            value = lowering.computed(root, index, TRUE)
    buffer = Buffer(name, root.dtype)
    kept = frozenset(axes).difference(reduced if isinstance(root.op, graph.Reduce) else ())
    if isinstance(root.op, graph.InMemory):
        strides = root.op.strides
    else:
        # A temporary is laid out like what it is computed from.
        order = in_memory_order(Kernel(axes, reduced, (Store(buffer, 0, value, kept),))).axes
        by_stride = sorted(range(len(index)), key=lambda dim: order.index(index[dim]) if index[dim] != 0 else -1)
        strides = dense_strides(root.shape, by_stride)
    kernel = Kernel(axes, reduced, (Store(buffer, address(stored_at, strides), value, kept, mask, accumulation),))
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
            case graph.Gather(pattern, wraps, is_checked):
                bounds = _Bounds.WRAPPED if wraps else _Bounds.CHECKED if is_checked else _Bounds.KNOWN
                source, _ = self.indirect(pattern, bounds, node.inputs[1:], node.shape, index, mask)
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

    def segment(self, combiner: Simple, values: Node, starts: Node, stops: Node, index: Index) -> Scalar:
        along = Axis("entry", values.shape[0])
        start, stop = (self.value(ends, index[:1], TRUE) for ends in (starts, stops))
        return Segment(combiner, self.value(values, (along, *index[1:]), TRUE), along, start, stop)

    def indirect(
        self, pattern: Index, bounds: _Bounds, tensors: Sequence[Node], shape: Shape, index: Index, mask: Scalar
    ) -> tuple[Index, Scalar]:
        """An index with the elements of index tensors filled in, and whether all of those are in bounds."""
        replacements: dict[Size, Size] = dict(zip(positions(shape), index))
        all_valid = TRUE
        for axis in sorted({leaf for entry in pattern for leaf in leaves_of(entry)}, key=lambda leaf: leaf.key):
            for number, tensor in enumerate(tensors):
                if isinstance(axis, Axis) and axis == looked_up(number, axis.extent):
                    element = self.value(tensor, index, mask).to(torch.int64)
                    replacements[axis], valid = _as_index(element, axis.extent, bounds, mask)
                    all_valid &= valid
        return tuple(substitute(entry, replacements) for entry in pattern), all_valid


def _as_index(element: Scalar, extent: Size, bounds: _Bounds, mask: Scalar) -> tuple[Size, Scalar]:
    """An index that is always in range, and whether it is the element's."""
    if isinstance(element, Position) and is_within(element.index, extent):
        # An accumulation takes the axes that its offset names to lead to different places, which `i // 2` does not.
        return LookedUp(element, extent) if bounds is _Bounds.LEFT_OUT else element.index, TRUE
    if bounds is _Bounds.KNOWN:
        return LookedUp(element.where(mask, 0), extent), TRUE
    limit: Scalar = Position(extent)
    if bounds is _Bounds.WRAPPED:
        element = element.unless(element < 0, element + limit)
    valid = element.bits_as(torch.uint64) < limit.bits_as(torch.uint64)
    if bounds is _Bounds.LEFT_OUT:
        return LookedUp(element.where(valid, 0), extent), valid
    return LookedUp(Checked(element, valid, element.filled(0), mask, BAD_INDEX), extent), valid

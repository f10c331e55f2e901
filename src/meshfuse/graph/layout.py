"""Where a view finds its elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshfuse.graph.ir import InMemory, Node, Reshape, Scatter, Shape, View, position, positions
from meshfuse.graph.symbolic import (
    Axis,
    Size,
    flatten,
    hint,
    is_nonnegative,
    linear_parts,
    product,
    recombine,
    substitute,
    total,
    unflatten,
)

#: A value is stored once the indices that compute it have grown this much: see `index_growth`.
MAX_INDEX_GROWTH = 16


@dataclass(frozen=True)
class Layout:
    strides: Shape
    offset: Size = 0


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the dims from the outermost in memory to the innermost."""
    strides: list[Size] = [0] * len(shape)
    span: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = span
        span = span * (1 if shape[dim] == 0 else shape[dim])
    return tuple(strides)


def memory_order(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -abs(hint(strides[dim])))


def address(index: Sequence[Size], strides: Shape) -> Size:
    return recombine(total(at * stride for at, stride in zip(index, strides, strict=True)))


def bind(index: Sequence[Size], shape: Shape, at: Sequence[Size]) -> tuple[Size, ...]:
    """An op's index, for the element `at` of the shape that the op walks over."""
    replacements = dict(zip(positions(shape), at))
    return tuple(substitute(entry, replacements) for entry in index)


def index_in_input(view: Node, index: Sequence[Size]) -> tuple[Size, ...]:
    """Which element of its input a view shows at `index`."""
    if isinstance(view.op, View):
        return bind(view.op.index, view.shape, index)
    assert isinstance(view.op, Reshape)
    source = view.inputs[0].shape
    found: list[Size] = [0] * len(source)
    for ours, theirs in reshape_groups(view.shape, source):
        flat = flatten((index[dim] for dim in ours), (view.shape[dim] for dim in ours))
        for dim, at in zip(theirs, unflatten(flat, (source[dim] for dim in theirs))):
            found[dim] = at
    return tuple(found)


def index_growth(node: Node) -> int:
    """How many copies of a node's index the index into its input may hold. Along a chain these multiply.

    A reshape that merges dims finds its position along each of them by dividing the whole index again.
    """
    if not isinstance(node.op, Reshape):
        return 1
    return max((len(merged) for _, merged in reshape_groups(node.shape, node.inputs[0].shape)), default=1)


def reshape_groups(left: Shape, right: Shape) -> list[tuple[list[int], list[int]]]:
    """Runs of dims that hold the same elements on both sides of a reshape. Dims of extent 1 are left out."""
    lefts = [dim for dim, extent in enumerate(left) if extent != 1]
    rights = [dim for dim, extent in enumerate(right) if extent != 1]
    groups = []
    while lefts and rights:
        left_spans = [product(left[dim] for dim in lefts[: n + 1]) for n in range(len(lefts))]
        right_spans = [product(right[dim] for dim in rights[: n + 1]) for n in range(len(rights))]
        span = next((span for span in left_spans[:-1] if span in right_spans[:-1]), None)
        left_count = len(lefts) if span is None else left_spans.index(span) + 1
        right_count = len(rights) if span is None else right_spans.index(span) + 1
        groups.append((lefts[:left_count], rights[:right_count]))
        lefts, rights = lefts[left_count:], rights[right_count:]
    return groups


def layout_of(node: Node) -> Layout | None:
    """The strides and offset of a node in its base's memory, if it is in memory and strides can describe it."""
    base = node.base
    if not isinstance(base.op, InMemory):
        return None
    if node is base:
        return Layout(base.op.strides)
    if node.numel == 0:
        return Layout(dense_strides(node.shape))
    index, view = positions(node.shape), node
    while view is not base:
        index, view = index_in_input(view, index), view.inputs[0]
    parts = linear_parts(address(index, base.op.strides))
    offset = parts.pop((), 0)
    strides: list[Size] = []
    span: Size = 1
    for dim in reversed(range(len(node.shape))):
        axis = position(dim, node.shape)
        strides.append(parts.pop((axis,), 0) if isinstance(axis, Axis) else span)
        span = strides[-1] * node.shape[dim]
    if parts or any(stride != 0 and is_nonnegative(-stride) and hint(stride) < 0 for stride in strides):
        return None
    return Layout(tuple(reversed(strides)), offset)


def has_strides(node: Node, strides: Shape) -> bool:
    """Whether it is in memory with these strides. Those of a dim of extent 1 do not matter."""
    layout = layout_of(node)
    return layout is not None and all(
        extent == 1 or ours == wanted for extent, ours, wanted in zip(node.shape, layout.strides, strides)
    )


def is_dense(node: Node) -> bool:
    """Whether it is in memory, row-major and with no gaps."""
    return has_strides(node, dense_strides(node.shape))


def scattered_dims(node: Node) -> dict[int, tuple[Axis | None, Size, Size]] | None:
    """For a scatter into a plain slice, each dim's (position in the values, start, step). Otherwise None."""
    assert isinstance(node.op, Scatter)
    dims: dict[int, tuple[Axis | None, Size, Size]] = {}
    for dim, entry in enumerate(node.op.index):
        parts = linear_parts(entry)
        start = parts.pop((), 0)
        if len(parts) > 1:
            return None
        ((axis,), step) = parts.popitem() if parts else ((None,), 1)
        if not (axis is None or isinstance(axis, Axis)) or not is_nonnegative(step - 1):
            return None
        dims[dim] = (axis, start, step)
    return dims if len(node.inputs) == 2 else None

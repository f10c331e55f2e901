"""How many bytes go to and from memory: in a kernel, and in eager's run of the same ops.

Both count an element once for each kernel or op that touches it, as if caches held it for that long and no longer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from meshfuse.graph.ir import (
    Compound,
    Full,
    Gather,
    Graph,
    HostScalar,
    Input,
    Iota,
    Node,
    Origin,
    Pointwise,
    Result,
    Store,
    View,
    Write,
)
from meshfuse.graph.ops.control import control_flow_of
from meshfuse.graph.ops.loop import loop_of
from meshfuse.graph.symbolic import Size, bounds, evaluate, hint
from meshfuse.kernel.ir import Access, Launchable, extent_of
from meshfuse.kernel.scalars import TRUE, Buffer, axes_of


def kernel_bytes(kernel: Launchable, accesses: Iterable[Access], sizes: Sequence[Size]) -> int:
    """Of the kernel's loads, or of its stores. `sizes` are what a launch passes for its symbols."""
    values = dict(zip(kernel.symbols, map(hint, sizes)))
    return sum(
        _elements_touched(own, lambda size: evaluate(size, values.__getitem__)) * buffer.dtype.itemsize
        for buffer, own in _by_buffer(accesses).items()
        if not buffer.by_value
    )


def _by_buffer(accesses: Iterable[Access]) -> dict[Buffer, list[Access]]:
    grouped = defaultdict(list)
    for access in accesses:
        grouped[access.buffer].append(access)
    return grouped


def _elements_touched(accesses: list[Access], value_of: Callable[[Size], int]) -> int:
    """Of one buffer. Masked accesses take turns, as the pieces of a cat do, so they do not add up."""
    counts = [(access, value_of(extent_of(axes_of(access.offset)))) for access in accesses]
    touched = max(sum(count for access, count in counts if access.mask is TRUE), *(count for _, count in counts))
    ends = [end for access in accesses for end in bounds(access.offset)]
    known = [value_of(end) for end in ends if end is not None]
    return min(touched, max(max(known) - max(min(known), 0) + 1, 0)) if len(known) == len(ends) else touched


def call_operand_bytes(graph: Graph) -> dict[Origin, int]:
    """For each op that PyTorch runs, the bytes of its operands in one call."""
    read = {}
    for node in graph.nodes:
        if isinstance(node.op, Compound):
            read[node.origin] = sum(_distinct_elements(x) * x.dtype.itemsize for x in node.inputs if x.type)
        loop, flow = loop_of(node), control_flow_of(node)
        for body in [loop.body] if loop else flow.bodies if flow else ():
            read |= call_operand_bytes(body)
    return read


def eager_bytes(graph: Graph) -> Counter[Origin]:
    """For each op that we generate, its operands and results. A value made and used within one op is neither."""
    moved: Counter[Origin] = Counter()
    stored = {_value_of(result) for result in graph.results}
    views_read: dict[tuple[Origin, Node], dict[Node, int]] = defaultdict(dict)
    for node in graph.nodes:
        if isinstance(node.op, Compound):
            stored.update(map(_value_of, node.inputs))
        if loop := loop_of(node):
            moved.update({origin: count * loop.chunks.most for origin, count in eager_bytes(loop.body).items()})
        for body in flow.bodies if (flow := control_flow_of(node)) else ():
            moved.update(eager_bytes(body))
        if isinstance(node.op, Write):
            stored.add(_value_of(node))
        for operand, elements in _reads(node):
            views_read[node.origin, _value_of(operand)][operand] = elements

    for (origin, value), views in views_read.items():
        whole = max(hint(view.base.numel) for view in views)  # the value may have been written to a part of it
        moved[origin] += min(sum(views.values()), whole) * value.dtype.itemsize
        stored.add(value)
    for value in stored:
        if isinstance(value.op, Iota) or (value.inputs and not isinstance(value.op, Result | HostScalar)):
            written = value.inputs[1] if isinstance(value.op, Write) else value
            moved[value.origin] += hint(written.numel) * value.dtype.itemsize
    return moved


def _copied_in_name_only(node: Node) -> Node | None:
    """For a store or a write that is no copy in eager, the value that eager's op puts straight into memory."""
    if not isinstance(node.op, Store | Write) or not node.inputs:
        return None
    value = node.inputs[isinstance(node.op, Write)].base
    # Tracing splits `x.mul_(2)` into a product and a write, which has no index tensors.
    is_in_place = isinstance(node.op, Write) and isinstance(value.op, Pointwise) and len(node.inputs) == 2
    return value if value.inputs and (value.origin == node.origin or is_in_place) else None


def _value_of(node: Node) -> Node:
    while value := _copied_in_name_only(node.base):
        node = value
    return node.base


def _reads(node: Node) -> Iterator[tuple[Node, int]]:
    """The operands that come from outside a node's op, each with how many of its elements are read."""
    if node.is_view or isinstance(node.op, Compound) or _copied_in_name_only(node):
        return
    for position, operand in enumerate(node.inputs):
        source = operand.base
        is_overwritten = position == 0 and isinstance(node.op, Write)
        is_own = source.origin == node.origin and not isinstance(source.op, Input)
        if source.type and not (is_own or is_overwritten or isinstance(source.op, Full)):
            is_looked_up = position == 0 and isinstance(node.op, Gather)
            yield operand, hint(node.numel) if is_looked_up else _distinct_elements(operand)


def _distinct_elements(view: Node) -> int:
    """A broadcast has more positions than elements."""
    counts = [hint(view.numel)]
    while view.is_view:
        if isinstance(view.op, View):
            counts.append(hint(extent_of({axis for entry in view.op.index for axis in axes_of(entry)})))
        view = view.inputs[0]
    return min(counts)

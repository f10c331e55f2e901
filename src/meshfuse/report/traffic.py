"""How many bytes go to and from memory: in a kernel, and in eager's run of the same ops.

Both count an element once for each kernel or op that touches it, as if caches held it for that long and no longer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from meshfuse.graph.collectives import loop_of
from meshfuse.graph.ir import Full, Gather, Graph, Node, Origin, Pointwise, View, Write
from meshfuse.graph.symbolic import Size, bounds, evaluate, hint
from meshfuse.kernel.ir import Access, Kernel, extent_of
from meshfuse.kernel.scalars import TRUE, Buffer, axes_of


def kernel_bytes(kernel: Kernel, sizes: Sequence[Size]) -> int:
    """`sizes` are what a launch passes for the kernel's symbols."""
    values = dict(zip(kernel.symbols, map(hint, sizes)))
    return sum(
        _elements_touched(accesses, lambda size: evaluate(size, values.__getitem__)) * buffer.dtype.itemsize
        for direction in (kernel.loads, kernel.stores)
        for buffer, accesses in _by_buffer(direction).items()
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


def eager_bytes(graph: Graph) -> Counter[Origin]:
    """For each op that eager would run, its operands and results. A value made and used within one op is neither."""
    reads = _reads(graph)
    moved: Counter[Origin] = Counter()
    for (origin, source), views in reads.items():
        moved[origin] += min(sum(views.values()), hint(source.numel)) * source.dtype.itemsize
    stored = {source for _, source in reads} | {result.base for result in graph.results}
    for node in graph.nodes:
        if isinstance(node.op, Write):
            moved[node.origin] += hint(node.inputs[1].numel) * node.dtype.itemsize
        elif node in stored and node.type and node.inputs:
            moved[node.origin] += hint(node.numel) * node.dtype.itemsize
        elif loop := loop_of(node):
            moved.update({origin: count * loop.chunks for origin, count in eager_bytes(loop.body).items()})
    return moved


def _reads(graph: Graph) -> dict[tuple[Origin, Node], dict[Node, int]]:
    """For an op and a tensor from outside it, the elements that the op reads through each view of the tensor."""
    reads: dict[tuple[Origin, Node], dict[Node, int]] = defaultdict(dict)
    for node in graph.nodes:
        if node.is_view:
            continue
        for position, operand in enumerate(node.inputs):
            source = operand.base
            if source.origin == node.origin or not source.type or isinstance(source.op, Full):
                continue
            # Tracing splits `x.mul_(2)` into a product and a write, but eager multiplies straight into x.
            if isinstance(node.op, Write) and (position == 0 or (position == 1 and isinstance(source.op, Pointwise))):
                continue
            is_looked_up = position == 0 and isinstance(node.op, Gather)
            reads[node.origin, source][operand] = hint(node.numel) if is_looked_up else _distinct_elements(operand)
    return reads


def _distinct_elements(view: Node) -> int:
    """A broadcast has more positions than elements."""
    counts = [hint(view.numel)]
    while view.is_view:
        if isinstance(view.op, View):
            counts.append(hint(extent_of({axis for entry in view.op.index for axis in axes_of(entry)})))
        view = view.inputs[0]
    return min(counts)

"""Lets reductions over nested sets of dims share one reading of their input.

The wider one becomes two: one over the dims of the narrower, and a small one over what is left. So a loss shares a
kernel with its softmax, and a gradient for each channel with one for each sample.
"""

import itertools
from collections import defaultdict

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.combiners import Simple
from meshfuse.graph.ir import Compound, Graph, InMemory, Node, Pointwise, Reduce, Store
from meshfuse.graph.symbolic import hint, product

MAX_CALLS_CROSSED = 4  # by kernels that only share an input, since merging them lengthens their results' lives
_LEAST_SHRINKING = 32  # times, by the first of the two, for its result to cost next to nothing


def reduce_inner_dims_first(graph: Graph) -> Graph:
    preceding = _preceding_reductions(graph)
    inner = _beside_narrower_ones(graph, preceding)
    inner |= {node: _dims(before) for node, before in preceding.items() if _is_within(before, node)}

    def split(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node not in inner or not isinstance(node.op, Reduce):
            return None
        first = Tensor(builder, inputs[0]).reduce(node.op.combiner, inner[node])
        return first.reduce(node.op.combiner, node.op.dims).node

    return rewrite(graph, split) if inner else graph


def _is_elementwise(node: Node) -> bool:
    return isinstance(node.op, Pointwise) or node.is_view


def _preceding_reductions(graph: Graph) -> dict[Node, Node]:
    """For a reduction, the last one that it is computed from, element by element."""
    latest: dict[Node, Node] = {}
    preceding: dict[Node, Node] = {}
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        sources = [latest[operand] for operand in node.inputs if operand in latest]
        before = max(sources, key=order.__getitem__, default=None)
        if isinstance(node.op, Reduce):
            latest[node] = node
            if before:
                preceding[node] = before
        elif before and _is_elementwise(node):
            latest[node] = before
    return preceding


def _beside_narrower_ones(graph: Graph, preceding: dict[Node, Node]) -> dict[Node, tuple[int, ...]]:
    """The reductions that read a large tensor which a narrower one reads too, each with that one's dims."""
    # A mean and its variance take one pass only while they stay whole.
    in_stages = {_signature(node) for node, before in preceding.items() if _signature(node) == _signature(before)}
    inner: dict[Node, tuple[int, ...]] = {}
    calls = dict(zip(graph.nodes, itertools.accumulate(isinstance(node.op, Compound) for node in graph.nodes)))
    for readers in _readers(graph).values():
        kinds = {(_signature(node), calls[node]): node for node in readers if _length(node) >= _LEAST_SHRINKING}
        for node in (node for node in readers if _signature(node) not in in_stages):
            near = [other for other in kinds.values() if abs(calls[other] - calls[node]) <= MAX_CALLS_CROSSED]
            narrower = [other for other in near if _is_within(other, node)]
            if narrowest := [each for each in narrower if not any(_is_within(other, each) for other in narrower)]:
                inner.setdefault(node, _dims(max(narrowest, key=_length)))
    return inner


def _readers(graph: Graph) -> dict[Node, list[Node]]:
    """For a tensor in memory, the reductions that walk over all of it."""
    read: dict[Node, dict[Node, None]] = defaultdict(dict)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Reduce):
            for source in read[node.inputs[0]]:
                readers[source].append(node)
        elif _is_elementwise(node) or (isinstance(node.op, Store) and node.inputs):
            read[node] = {source: None for x in node.inputs if x.numel == node.numel for source in read[x]}
        elif node.type and isinstance(node.op, InMemory):
            read[node] = {node: None}
    return readers


def _dims(reduction: Node) -> tuple[int, ...]:
    assert isinstance(reduction.op, Reduce)
    return reduction.op.dims


def _signature(reduction: Node) -> tuple[object, ...]:
    return reduction.inputs[0].shape, _dims(reduction)


def _length(reduction: Node) -> int:
    return hint(product(reduction.inputs[0].shape[dim] for dim in _dims(reduction)))


def _is_within(narrower: Node, wider: Node) -> bool:
    can_split = isinstance(wider.op, Reduce) and isinstance(wider.op.combiner, Simple)
    return can_split and narrower.inputs[0].shape == wider.inputs[0].shape and set(_dims(narrower)) < set(_dims(wider))

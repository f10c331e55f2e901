"""Decides which updates happen in place, and gives memory to whatever PyTorch is about to see.

The graph is functional until here. Afterwards it has no `Update`s, no `Accumulate`, and no `Scatter` that a
kernel cannot inline.
"""

import math
from collections import Counter
from dataclasses import replace

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import (
    ALONG_A_DIM,
    Accumulate,
    Cat,
    Compound,
    Graph,
    InMemory,
    Input,
    Node,
    Result,
    Scatter,
    Shape,
    Store,
    Update,
    Write,
    positions,
)
from meshfuse.graph.layout import dense_strides, has_strides, layout_of, scattered_dims
from meshfuse.graph.ops.call import RunByPyTorch
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.ops.loop import Loop
from meshfuse.graph.overwritten import before_the_call
from meshfuse.graph.symbolic import Size

# Each element of an inlined cat tests every piece, so a longer one is written piece by piece.
MAX_INLINED_PIECES = 16
_SCATTERS = Scatter | Accumulate


def plan_memory(graph: Graph) -> Graph:
    return _expose_views(_place_writes(_call_on_inputs(_call_without_copies(graph))))


class _Lifetimes:
    """When each node is last read, bearing in mind that fusion may compute a node as late as its last user."""

    def __init__(self, graph: Graph, pinned: set[Node]) -> None:
        self.time = {node: time for time, node in enumerate(graph.nodes)}
        self.last_read: dict[Node, float] = dict.fromkeys(graph.nodes, -1)
        for result in graph.results:
            if not isinstance(result.base.op, Input):
                self.last_read[result] = math.inf
        for update in graph.updates:
            if not isinstance(update.value.op, Store):  # it will be copied last of all
                self.last_read[update.value] = math.inf
        for node in reversed(graph.nodes):
            is_computed_here = node in pinned or isinstance(node.op, Store | ALONG_A_DIM)
            if isinstance(node.op, Compound):
                is_computed_here = not node.op.aliases
            read_at = self.time[node] if is_computed_here else max(self.time[node], self.last_read[node])
            if node.is_view:  # taking it reads nothing
                read_at = self.last_read[node]
            for operand in node.inputs:
                self.last_read[operand] = max(self.last_read[operand], read_at)

    def ends_by(self, value: Node, writer: Node) -> bool:
        return self.last_read[value] <= self.time[writer]


def _scatter_chain(update: Update, returned: set[Node]) -> list[Node]:
    """The scatters that turn an input into its new value, with any stores between them, if nothing else does."""
    chain, value = [], update.value
    while isinstance(value.op, _SCATTERS | Store) and value.inputs:
        chain.append(value)
        value = value.inputs[0]
    is_whole = value is update.target and chain and isinstance(chain[-1].op, _SCATTERS)
    return chain if is_whole and returned.isdisjoint(chain[1:]) else []


def _overwriters(graph: Graph) -> dict[Node, Node]:
    """The nodes that can be computed straight into an input's memory, each with that input."""
    users, returned = graph.users(), {result.base for result in graph.results}
    chains = {update: _scatter_chain(update, returned) for update in graph.updates}
    while True:
        lifetimes = _Lifetimes(graph, pinned={link for chain in chains.values() for link in chain})
        broken = [
            update
            for update, chain in chains.items()
            if not all(lifetimes.ends_by(link.inputs[0], link) for link in chain if isinstance(link.op, _SCATTERS))
        ]
        if not broken:
            break
        chains.update({update: [] for update in broken})
    overwriters = {link: update.target for update, chain in chains.items() for link in chain}
    destinations = Counter(update.value for update in graph.updates)
    for update in graph.updates:
        store, target = update.value, update.target
        if chains[update] or not isinstance(store.op, Store) or store in returned or destinations[store] > 1:
            continue
        if lifetimes.ends_by(target, store) and (not users[store] or _is_laid_out_as(target, store.op.strides)):
            overwriters[store] = target
    return overwriters


def _first_version(value: Node) -> Node:
    """What was in its memory before any call overwrote that."""
    while earlier := before_the_call(value):
        value = earlier
    return value


def _call_without_copies(graph: Graph) -> Graph:
    """Hands a call that overwrites an operand the tensor itself, if that is ours to change and is not read again."""
    new_values = {copy: node for node in graph.nodes if (copy := before_the_call(node))}
    if not new_values:
        return graph
    lifetimes, targets = _Lifetimes(graph, pinned=set()), {update.target for update in graph.updates}
    locations: dict[Node, Node] = {}  # where each new value lies, if not in a copy
    given: dict[Node, Node] = {}  # each tensor that a call gets, with the copy that it replaces
    for copy, new_value in new_values.items():
        source = copy.inputs[0]
        location = locations.get(source, source)
        if location in targets:  # the call may read it under another name too, as it would in eager
            is_free = lifetimes.ends_by(source, new_value) and lifetimes.last_read[new_value] < math.inf
        else:
            is_free = _is_ours(source) and lifetimes.ends_by(source, copy)
        assert isinstance(copy.op, Store)
        if is_free and source not in given and _is_laid_out_as(source, copy.op.strides):
            given[source], locations[new_value] = copy, location
    skipped = set(given.values())
    return rewrite(graph, lambda builder, node, inputs: inputs[0] if node in skipped else None)


def _is_ours(node: Node) -> bool:
    """Whether it is a call's result that shares memory with no other value."""
    call = node.inputs[0] if isinstance(node.op, Result) else None
    if call is None or not isinstance(call.op, RunByPyTorch):
        return False
    return not call.op.aliases or before_the_call(node) is not None


def _call_on_inputs(graph: Graph) -> Graph:
    """Where calls give an input its last value, drops that update, or moves it up to the value that they start from."""
    last = {update: update.value.inputs[0] for update in graph.updates if isinstance(update.value.op, Store)}
    firsts = {update: _first_version(value) for update, value in last.items() if before_the_call(value)}
    if not firsts:
        return graph
    users, lifetimes = graph.users(), _Lifetimes(graph, pinned=set())
    kept = [update for update in graph.updates if firsts.get(update) is not update.target]
    moved = {
        update: Update(update.target, first)
        for update, first in firsts.items()
        if isinstance(first.op, Store)
        and _is_laid_out_as(update.target, first.op.strides)
        and lifetimes.last_read[first] < math.inf
        and [*firsts.values()].count(first) == 1
        and not users[update.value]
    }
    while True:
        trial = Builder(graph.nodes).finish(graph.outputs, [moved.get(update, update) for update in kept])
        overwriters = _overwriters(trial)
        placed = {update: early for update, early in moved.items() if overwriters.get(early.value) is early.target}
        if len(placed) == len(moved):
            return trial
        moved = placed


def _is_laid_out_as(node: Node, strides: Shape) -> bool:
    return isinstance(node.op, InMemory) and has_strides(node, strides)


def _write(builder: Builder, base: Node, operands: list[Node], at: tuple[Size, ...] | Scatter | Accumulate) -> Node:
    assert isinstance(base.op, InMemory)
    match at:
        case Scatter(index, wraps):
            write = Write(base.op.strides, index, wraps)
        case Accumulate(index, accumulation):
            write = Write(base.op.strides, index, accumulation=accumulation)
        case _:
            write = Write(base.op.strides, at)
    return builder.add(write, [base, *operands], base.type)


def _laid_out_as_before(builder: Builder, new: Node, old: Node) -> Node:
    """A value made in an input's memory has that input's strides, but loops and collectives were built for its own."""
    layout = layout_of(old) if old.type else None
    if layout is None or not isinstance(old.base.op, Store) or _is_laid_out_as(new.base, old.base.op.strides):
        return new
    return Tensor(builder, new).stored(layout.strides).node


def _place_writes(graph: Graph) -> Graph:
    overwriters = _overwriters(graph)
    users = graph.users()
    returned = {result.base for result in graph.results}
    inputs_now: dict[Node, Node] = {}
    fresh: set[Node] = set()  # written in memory of their own

    def wanted_strides(node: Node) -> Shape:
        stores = (user.op.strides for user in users[node] if isinstance(user.op, Store))
        return next(stores, dense_strides(node.shape))

    def place(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        match node.op:
            case Input():
                inputs_now[node] = builder.add(node.op, inputs, node.type)
                return inputs_now[node]
            case Scatter() | Accumulate() if node in overwriters:
                return _write(builder, inputs[0], inputs[1:], node.op)
            case Store(strides) if node in overwriters:
                if node.inputs[0] in overwriters and overwriters[node.inputs[0]] is overwriters[node]:
                    return inputs[0]
                return _write(builder, inputs_now[overwriters[node]], inputs, positions(node.shape))
            case Loop() | Collective() if any(x.base in overwriters for x in node.inputs):
                return builder.add(
                    node.op, [_laid_out_as_before(builder, *pair) for pair in zip(inputs, node.inputs)], None
                )
            case Scatter() | Accumulate() if isinstance(node.op, Accumulate) or scattered_dims(node) is None:
                copy = Tensor(builder, inputs[0]).stored(wanted_strides(node), distinct=True).node
                written = _write(builder, copy, inputs[1:], node.op)
            case Cat(dim) if len(inputs) > MAX_INLINED_PIECES:
                written = builder.add(Store(wanted_strides(node)), [], node.type)
                start: Size = 0
                for piece in inputs:
                    index = tuple(at + start * (d == dim) for d, at in enumerate(positions(piece.shape)))
                    written, start = _write(builder, written, [piece], index), start + piece.shape[dim]
            case Store(strides) if inputs and inputs[0] in fresh and _is_laid_out_as(inputs[0], strides):
                if node in returned:
                    fresh.remove(inputs[0])
                return inputs[0]
            case _:
                return None
        fresh.add(written)
        return written

    placed = rewrite(graph, place)
    builder = Builder(placed.nodes)
    for before, update in zip(graph.updates, placed.updates):
        if before.value not in overwriters or overwriters[before.value] is not before.target:
            builder.origin = update.value.origin
            _write(builder, update.target, [update.value], positions(update.target.shape))
    return builder.finish(placed.outputs)


def _expose_views(graph: Graph) -> Graph:
    """A pass may have left a call or an output with a value that no strides describe. Copy those."""

    def exposed(builder: Builder, node: Node) -> Node:
        return node if node.type is None or layout_of(node) else Tensor(builder, node).stored().node

    def expose_operands(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Compound):
            return None
        return builder.add(node.op, [exposed(builder, operand) for operand in inputs], None)

    graph = rewrite(graph, expose_operands)
    builder = Builder(graph.nodes)
    return builder.finish(
        [replace(o, value=exposed(builder, o.value)) if isinstance(o.value, Node) else o for o in graph.outputs]
    )

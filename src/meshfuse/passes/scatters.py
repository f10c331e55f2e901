"""Rewrites accumulating scatters for a GPU, where floats cannot be added atomically and still repeat.

The values are sorted by their place, which makes those of one place a *segment*, and each segment is then reduced in
order. So that a frequent index does not leave one thread with all the work, each chunk of the sorted values that lies
inside one segment is reduced beforehand, and so is each chunk of those chunks.
"""

from dataclasses import dataclass, field, replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.combiners import MIN, SUM, merges_atomically
from meshfuse.graph.ir import (
    Accumulate,
    Accumulation,
    Check,
    Full,
    Graph,
    Input,
    Iota,
    Node,
    Pointwise,
    Result,
    Role,
    Scatter,
    Store,
    TensorType,
    View,
    looked_up,
    looked_up_dims,
    position,
    positions,
)
from meshfuse.graph.ops.call import Call, Operand, aten
from meshfuse.graph.symbolic import Size, flatten, hint, is_fixed_below, leaves_of, product
from meshfuse.targets.target import Targets

_CAST = Pointwise(P.cast)
_MOST_TURNS = 16  # values that one thread takes in turn in less time than a sort needs
_MANY_ROWS = 8192  # with indices of their own; a thread for each keeps a GPU busy
_LONGEST_NETWORK = 4096  # keys; the library spreads more over several blocks
_SPARSE_ROWS = 4  # for each entry, from which single numbers are quicker to scatter than to gather
_MOST_NODES_SEARCHED = 100
_CHUNK = 32
_LONGEST_RUN = 4 * _CHUNK  # of chunks, that is not worth another level
_LEVELS_FOR_ANY_SIZE = 3
_CROWDED_TARGET = 1 << 12  # elements, at which atomics queue up
_MOST_COPIES = 256
_VALUES_PER_COPY = 1 << 12


def sort_scatters(graph: Graph, targets: Targets) -> Graph:
    if not any(isinstance(node.op, Accumulate) for node in graph.nodes):
        return graph
    updated = {update.target for update in graph.updates}
    shared, users = _Shared(), graph.users()
    results = {*graph.results, *(update.value for update in graph.updates)}

    def rewritten(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node.op == _CAST and isinstance(node.inputs[0].op, Accumulate):
            return Tensor(builder, inputs[0]).to(node.dtype).node  # it may undo the widening below
        if not isinstance(node.op, Accumulate) or node.op.accumulation.is_unique:
            return None
        target = targets(node.device)
        if target is None or not target.sorts_scatters:
            return None
        scatter = _Scatter(node.op, shared, *(Tensor(builder, operand) for operand in inputs))
        if merges_atomically(scatter.combiner, node.dtype):
            return scatter.over_copies().node if scatter.is_crowded else None
        if scatter.is_quick_in_turn:
            return None
        if not scatter.is_sparse(is_in_place=_first_version(node) in updated):
            return scatter.by_place().node
        # Into an empty base, a total can be written as its one user wants it. That saves a pass over the whole.
        is_only_cast = [user.op for user in users[node]] == [_CAST] and node not in results
        is_narrowed = is_only_cast and scatter.is_empty and users[node][0].dtype in (torch.bfloat16, torch.float16)
        return scatter.by_value(users[node][0].dtype if is_narrowed else node.dtype).to(node.dtype).node

    return rewrite(graph, rewritten)


def _first_version(node: Node) -> Node:
    while isinstance(node.op, Accumulate | Scatter | Store) and node.inputs:
        node = node.inputs[0]
    return node


def _varying_dims(node: Node, known: dict[Node, set[int]]) -> set[int]:
    """Those along which its elements may differ."""
    if node not in known:
        is_far = len(known) > _MOST_NODES_SEARCHED
        known[node] = {dim for dim, extent in enumerate(node.shape) if extent != 1}
        known[node] &= known[node] if is_far else _varying_by_its_op(node, known)
    return known[node]


def _varying_by_its_op(node: Node, known: dict[Node, set[int]]) -> set[int]:
    match node.op:
        case View(index):
            moving = {leaf for dim in _varying_dims(node.inputs[0], known) for leaf in leaves_of(index[dim])}
            return {dim for dim, at in enumerate(positions(node.shape)) if at in moving}
        case Pointwise() | Check():
            return set().union(*(_varying_dims(operand, known) for operand in node.inputs))
        case Full():
            return set()
        case Iota(value):
            return {dim for dim, at in enumerate(positions(node.shape)) if at in leaves_of(value)}
        case Input(strides):
            return {dim for dim, stride in enumerate(strides) if stride != 0}
    return known[node]


@dataclass
class _Shared:
    """What scatters with the same indices make only once, by the keys that it is made from."""

    sorts: dict[Node, tuple[Tensor, Tensor]] = field(default_factory=dict)
    segments: dict[tuple[Node, Size], tuple[Tensor, Tensor]] = field(default_factory=dict)


class _Scatter:
    """Sees the values as *entries* by *features*, and the base as *rows* by features. Each entry goes to one row."""

    def __init__(self, op: Accumulate, shared: _Shared, base: Tensor, values: Tensor, *indices: Tensor) -> None:
        self.shared = shared
        self.op, self.base, self.values, self.indices = op, base, values, indices
        self.builder, self.combiner = base.builder, op.accumulation.combiner
        walk, varying = positions(values.shape), set().union(*(_varying_dims(index.node, {}) for index in indices))
        in_base = {dim: op.index.index(at) for dim, at in enumerate(walk) if at != 0 and at in op.index}
        self.features = {dim: base_dim for dim, base_dim in in_base.items() if dim not in varying}
        self.batch = [dim for dim in in_base if dim in varying]
        self.entry_dims = [dim for dim in range(values.rank) if dim not in self.features]
        self.row_dims = [dim for dim in range(base.rank) if dim not in self.features.values()]
        self.feature_shape = tuple(values.shape[dim] for dim in self.features)
        self.entries = product(values.shape[dim] for dim in self.entry_dims)
        self.rows = product(base.shape[dim] for dim in self.row_dims)
        self.turns = product(values.shape[dim] for dim in self.entry_dims if dim not in self.batch)
        # Entries that go to one row are in one run, so each run can be sorted by itself.
        is_batch_first = self.entry_dims[: len(self.batch)] == self.batch and is_fixed_below(
            self.turns, _LONGEST_NETWORK + 1
        )
        self.batch_size = product(values.shape[dim] for dim in self.batch)
        self.runs = (self.batch_size, self.turns) if is_batch_first else (1, self.entries)

    @property
    def is_quick_in_turn(self) -> bool:
        return is_fixed_below(self.turns, _MOST_TURNS + 1) or hint(self.batch_size) >= _MANY_ROWS

    @property
    def is_empty(self) -> bool:
        return self.base.constant == self.combiner.neutral(self.base.dtype)

    def is_sparse(self, is_in_place: bool) -> bool:
        if is_in_place:
            return hint(self.rows) > hint(self.entries)
        return not self.features and hint(self.rows) >= _SPARSE_ROWS * hint(self.entries)

    @property
    def is_crowded(self) -> bool:
        return hint(self.base.node.numel) <= _CROWDED_TARGET and hint(self.values.node.numel) > 16 * _VALUES_PER_COPY

    def over_copies(self) -> Tensor:
        """Neighbouring values go to one of several copies of the base, which are merged afterwards."""
        shape, count = self.values.shape, min(hint(self.values.node.numel) // _VALUES_PER_COPY, _MOST_COPIES)
        copy = self.builder.iota(flatten(positions(shape), shape) // _MOST_COPIES % count, shape, self.base.device)
        type = replace(self.base.type, shape=(count, *self.base.shape))
        op = replace(self.op, index=(looked_up(len(self.indices), count), *self.op.index))
        empty = self.builder.full(self.combiner.neutral(type.dtype), type)
        copies = self.builder.tensor(op, [empty, self.values, *self.indices, copy], type)
        return self.base.map(self.combiner.primitive, copies.reduce(self.combiner, [0]).reshape(self.base.shape))

    def by_place(self) -> Tensor:
        """Each row of the base gathers its segment."""
        keys, order = self._sorted()
        if (keys.node, self.rows) not in self.shared.segments:
            self.shared.segments[keys.node, self.rows] = self._segments_of_rows(keys)
        starts, stops = self.shared.segments[keys.node, self.rows]
        totals = self._totals(keys, order, starts, stops)
        dims = [*self.row_dims, *self.features.values()]

        def like_base(x: Tensor) -> Tensor:
            shape = tuple(self.base.shape[dim] for dim in self.row_dims) + (x.shape[1:] or (1,) * len(self.features))
            return x.reshape(shape).permute([dims.index(dim) for dim in range(self.base.rank)])

        if self.is_empty:
            return like_base(totals).to(self.base.dtype)
        merged = self.base.to(totals.dtype).map(self.combiner.primitive, like_base(totals)).to(self.base.dtype)
        return merged.where(like_base(starts < stops), self.base)

    def by_value(self, dtype: torch.dtype) -> Tensor:
        """The first entry of each segment merges its total into the base. No other row is touched."""
        keys, order = self._sorted()
        starts = keys.places(0).to(_narrowest(self.entries + _CHUNK, torch.int32))
        is_first = _differs_from_neighbour(keys, -1) & (keys < keys.size(self.rows).to(keys.dtype))
        ends = (starts + 1).where(_differs_from_neighbour(keys, 1), keys.size(self.entries).to(starts.dtype))
        stops = ends.reshape(self.runs).flipped(1).scan(MIN, 1)[0].flipped(1).reshape((self.entries,))
        totals = self._totals(keys, order, starts, stops.where(is_first, starts)).to(self.base.dtype).to(dtype)

        places = [self._places_along(dim).take(0, order).where(is_first, -1) for dim in self.row_dims]
        index = dict(zip(self.features.values(), positions(totals.shape)[1:]))
        index |= {dim: looked_up(number, self.base.shape[dim]) for number, dim in enumerate(self.row_dims)}
        op = Accumulate(tuple(index[dim] for dim in range(self.base.rank)), Accumulation(self.combiner, is_unique=True))
        base = self.base.to(dtype)
        return self.builder.tensor(op, [base, totals, *map(self._over_features, places)], base.type)

    def _places_along(self, dim: int) -> Tensor:
        """Where each entry goes along one of the base's dims."""
        looked = looked_up_dims(self.op.index)
        if dim in looked:
            return self._by_entry(self.indices[looked[dim]]).to(torch.int64)
        return self._by_entry(self.builder.iota(self.op.index[dim], self.values.shape, self.base.device))

    def _by_entry(self, x: Tensor) -> Tensor:
        """Of a tensor that has the values' shape, and is the same for every feature."""
        for dim in self.features:
            x = x.slice(dim, 0, 1)
        return x.reshape((self.entries,))

    def _over_features(self, x: Tensor) -> Tensor:
        return x.reshape((*x.shape, *[1] * len(self.features))).expand((*x.shape, *self.feature_shape))

    def _sorted(self) -> tuple[Tensor, Tensor]:
        """The row of each entry, ascending in each run, and the entry that it belongs to. Those left out come last."""
        row, is_inside = self.values.size(0), self.values.size(0).equals(0)
        for dim in self.row_dims:
            at, extent = self._places_along(dim), row.size(self.base.shape[dim])
            row, is_inside = row * extent + at, is_inside & (at >= 0) & (at < extent)
        # The library's radix sort makes a pass for each byte.
        keys = row.where(is_inside, row.size(self.rows)).to(_narrowest(self.rows, torch.int16, torch.int32))
        if is_fixed_below(self.runs[1], _LONGEST_NETWORK + 1):
            return _sorted_by_network(keys.reshape(self.runs), self.rows)
        if keys.node not in self.shared.sorts:
            self.shared.sorts[keys.node] = _sorted_by_library(keys)
        return self.shared.sorts[keys.node]

    def _segments_of_rows(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Where each starts and stops. An entry that is the first or the last of its segment writes that down."""
        ends = [keys.where(_differs_from_neighbour(keys, side), -1).reshape((self.entries, 1)) for side in (-1, 1)]
        rows, dtype = self.builder.cat(ends, 1), _narrowest(self.entries + _CHUNK, torch.int32)
        table = self.builder.full(0, TensorType((self.rows, 2), dtype, keys.device))
        op = Accumulate((looked_up(0, self.rows), position(1, rows.shape)), Accumulation(SUM, is_unique=True))
        table = self.builder.tensor(op, [table, (rows.places(0) + rows.places(1)).to(dtype), rows], table.type)
        starts, stops = (table.slice(1, end, 1).reshape((self.rows,)) for end in (0, 1))
        return starts, stops

    def _totals(self, keys: Tensor, order: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
        values = self.values.permute([*self.entry_dims, *self.features]).reshape((self.entries, *self.feature_shape))
        level = values.take(0, self._over_features(order)).widened()
        ranges = []
        for span in (_CHUNK**depth for depth in range(1, _levels(self.runs[1]) + 1)):
            first, last = (starts + (_CHUNK - 1)) / _CHUNK, stops / _CHUNK
            has_chunks = first < last
            ranges += [(level, starts, (first * _CHUNK).where(has_chunks, stops))]
            ranges += [(level, (last * _CHUNK).where(has_chunks, stops), stops)]
            starts, stops, level = first, last.where(has_chunks, first), self._chunks_of(level, keys, span)
        return self.builder.segments(self.combiner, [*ranges, (level, starts, stops)])

    def _chunks_of(self, level: Tensor, keys: Tensor, span: int) -> Tensor:
        """The total of each chunk whose `span` entries all go to one row. No segment needs any other."""
        first, last = (keys.slice(0, end, self.entries // span, span) for end in (0, span - 1))
        starts = first.places(0) * _CHUNK
        is_needed = first.equals(last) & (first < first.size(self.rows).to(first.dtype))
        return self.builder.segments(self.combiner, [(level, starts, (starts + _CHUNK).where(is_needed, starts))])


def _sorted_by_network(keys: Tensor, largest: Size) -> tuple[Tensor, Tensor]:
    """Sorts each run, with a key and its position as one integer. Gives all the runs in one dim."""
    length = hint(keys.shape[1])
    bits = (length - 1).bit_length()
    dtype = _narrowest((largest + 1) * (1 << bits), torch.int32)
    (tagged,) = ((keys.to(dtype) << bits) | keys.places(1).to(dtype)).ranked(1, 0, length)
    order = keys.places(0) * length + (tagged & ((1 << bits) - 1)).to(torch.int64)
    return (tagged >> bits).to(keys.dtype).reshape((keys.node.numel,)), order.reshape((keys.node.numel,))


def _sorted_by_library(keys: Tensor) -> tuple[Tensor, Tensor]:
    sort = Call(aten.sort.stable, (Operand(0),), {"stable": True}, role=Role.LIBRARY, has_dense_results=True)
    builder, origin, operand = keys.builder, keys.builder.origin, keys.stored().node
    builder.origin = replace(origin, op=str(aten.sort.stable))  # or the scatter itself would count as a call
    call = builder.add(sort, [operand], None)
    builder.origin = origin
    types = (keys.type, replace(keys.type, dtype=torch.int64))
    keys, order = (Tensor(builder, builder.add(Result((1,), (n,)), [call], types[n])) for n in (0, 1))
    return keys, order


def _levels(entries: Size) -> int:
    if not isinstance(entries, int):
        return _LEVELS_FOR_ANY_SIZE
    return 0 if entries <= _LONGEST_RUN else 1 + _levels(entries // _CHUNK)


def _differs_from_neighbour(keys: Tensor, side: int) -> Tensor:
    return keys.differs(keys.padded(0, 1, 1, -1).slice(0, 1 + side, keys.shape[0]))


def _narrowest(largest: Size, *dtypes: torch.dtype) -> torch.dtype:
    return next((dtype for dtype in dtypes if is_fixed_below(largest, torch.iinfo(dtype).max)), torch.int64)

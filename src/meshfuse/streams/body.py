"""Builds one loop. Its body is a graph of its own, whose inputs are one chunk's views of whole tensors."""

from collections.abc import Callable
from dataclasses import replace

from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import Combiner
from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import Graph, InMemory, Input, Node, Result, Shape, Store, Stream, TensorType, Write, positions
from meshfuse.graph.layout import Layout, dense_strides, is_dense, layout_of
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.ops.loop import WORKERS, Carried, Chunks, Loop, Sliced
from meshfuse.graph.pieces import Span, piece_shape, rebuild_for_piece
from meshfuse.graph.symbolic import Size, exact_quotient, is_nonnegative, smaller
from meshfuse.streams import products
from meshfuse.streams.schedule import Members, split_of_free
from meshfuse.streams.spread import Operations, is_inner, microbatched


def _does_nothing(node: Node, inputs: list[Node]) -> bool:
    """An annotation hides its operand's layout, so a collective may have asked for a copy that it does not need."""
    if isinstance(node.op, Store) and inputs and not node.op.distinct:
        return is_dense(node) and is_dense(inputs[0])
    return isinstance(node.op, Stream)


class Wholes(dict[Node, Node]):
    """Each old node's counterpart in the graph around the loops. A free node is rebuilt when it is first wanted."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder

    def __missing__(self, node: Node) -> Node:
        inputs = [self[operand] for operand in node.inputs]
        self.builder.origin = node.origin
        self[node] = inputs[0] if _does_nothing(node, inputs) else self.builder.add(node.op, inputs, node.type)
        return self[node]

    def keep(self, operation: Operation) -> None:
        for node in dict.fromkeys((operation.node, *operation.results)):
            self.__missing__(node)


def add_loop(
    loop: Members, operations: Operations, wholes: Wholes, depth: int, form_inner_loops: Callable[[Graph, int], Graph]
) -> None:
    transfers = list(filter(None, map(microbatched, loop.splits)))
    workers = WORKERS if depth == 0 and overlaps(loop) and not transfers else 1
    lag = transfers[0].lag if transfers else 0
    body = _Body(loop, operations, wholes, Chunks(loop.chunking.extent, loop.chunking.chunks, depth, workers, lag))
    for operation, split in loop.splits.items():
        body.add(operation, split)
    body.finish(form_inner_loops(body.builder.finish([]), depth + 1))


def overlaps(loop: Members) -> bool:
    """Whether a second worker is worth a second chunk in memory, and a second copy of each sum."""
    return loop.chunking.may_overlap and any(isinstance(operation.op, Collective) for operation in loop.splits)


class _Body:
    def __init__(self, loop: Members, operations: Operations, wholes: Wholes, division: Chunks) -> None:
        self.loop, self.operations, self.wholes, self.division = loop, operations, wholes, division
        self.builder = Builder()
        self.chunks: dict[tuple[Node, Share], Node] = {}
        self.operands: list[Node] = []  # of the loop
        self.offsets: list[Size | None] = []

        number, start, length = division.symbols
        equal_length = exact_quotient(division.extent, division.count)
        self.span = Span(start, length) if equal_length is None else Span(number * equal_length, equal_length)
        self.worker = number % division.workers
        self.summed_products = {
            operation.results[0]: operation
            for operation, split in loop.splits.items()
            if products.can_carry(operation) and not isinstance(split.results[0], Cut)
        }
        # A worker's first product starts its sum, unless a worker may get no chunk and so must start from zeros.
        self.is_zeroed = not all(is_nonnegative(size - division.workers) for size in (division.extent, division.most))
        self.beta = 1 if self.is_zeroed else smaller(number // division.workers, 1)

        # The views that the body fills come first among its inputs.
        self.results = {node: self._whole_result(node) for node in loop.shares if node in loop.escaping}
        self.targets = {node: self._target(node, *result) for node, result in self.results.items()}

    def add(self, operation: Operation, split: Split) -> None:
        if not self.summed_products.keys().isdisjoint(operation.results):
            self._add_product(operation, split)
            return
        operands = [self._chunk(*pair) for pair in zip(operation.operands, split.operands)]
        node = operation.node
        self.builder.origin = node.origin
        if isinstance(node.op, Store) and node in self.targets:  # the whole tensor's memory serves the chunk too
            written = self._write(node, operands[0])
            self.chunks[node, split.results[0]] = Tensor(self.builder, written).reshape(operands[0].shape).node
            return
        for result, share, chunk in zip(operation.results, split.results, self._rebuild(operation, operands, split)):
            self.chunks[result, share] = chunk
            if result in self.targets:
                self._write(result, chunk)

    def _add_product(self, operation: Operation, split: Split) -> None:
        if target := self.targets.get(operation.results[0]):
            left, right = (self._chunk(*pair) for pair in zip(operation.operands[-2:], split.operands[-2:]))
            self.builder.origin = operation.node.origin
            self._overwrite(target, products.added_to(self.builder, target, left, right, self.beta))

    def finish(self, body: Graph) -> None:
        outer, first = self.wholes.builder, next(iter(self.loop.splits))
        kinds = tuple(self._kind_of_result(node, type) for node, (type, _) in self.results.items())
        device = next(node.device for node in first.results + first.operands if node.type)
        outer.origin = first.node.origin
        loop = outer.add(Loop(body, self.division, kinds, tuple(self.offsets), device), self.operands, None)
        for number, (node, (type, strides)) in enumerate(self.results.items()):
            outer.origin = node.origin
            whole = Tensor(outer, outer.add(Result(strides, (number,)), [loop], type))
            if isinstance(combiner := self.loop.shares[node], Combiner):
                whole = whole.reduce(combiner, [0]).reshape(node.shape)
            if product := self.summed_products.get(node):
                addends = [Tensor(outer, self.wholes[addend]) for addend in product.operands[:-2]]
                whole = products.completed(whole, addends, node)
            self.wholes[node] = whole.node

    def _kind_of_result(self, node: Node, type: TensorType) -> Sliced | Carried:
        """Gives the loop its initial value, if it is carried."""
        combiner, outer = self.loop.shares[node], self.wholes.builder
        if not isinstance(combiner, Combiner):
            return Sliced()
        outer.origin = node.origin
        if node in self.summed_products and not self.is_zeroed:
            self.operands.append(outer.add(Store(dense_strides(type.shape), distinct=True), [], type))
        else:
            (identity,) = combiner.identity((type.dtype,))
            self.operands.append(outer.full(identity, type).stored(distinct=True).node)
        return Carried(len(self.operands) - 1)

    def _rebuild(self, operation: Operation, operands: list[Node], split: Split) -> list[Node]:
        if _does_nothing(operation.node, operands) and not is_inner(operation.node):
            return operands
        is_cut = any(split.operands + split.results)
        return rebuild_for_piece(self.builder, operation, operands, [(split, self.span)] if is_cut else [])

    def _chunk(self, node: Node, share: Share) -> Node:
        if (node, share) not in self.chunks:
            operation = self.operations.producer[node]
            if split := split_of_free(operation, share):
                operands = [self._chunk(*pair) for pair in zip(operation.operands, split.operands)]
                self.builder.origin = node.origin
                (self.chunks[node, share],) = self._rebuild(operation, operands, split)
            else:
                self.chunks[node, share] = self._read(self.wholes[node], share)
        return self.chunks[node, share]

    def _read(self, whole: Node, share: Share) -> Node:
        if whole.type and layout_of(whole) is None:
            whole = Tensor(self.wholes.builder, whole).stored().node
        layout = layout_of(whole)
        assert layout is not None
        self.operands.append(whole.base)
        if not isinstance(share, Cut):
            return self._input(whole.type, layout.strides, layout.offset if whole.is_view else None)
        view = self._view(whole.tensor_type, layout, share, self.span)
        return Tensor(self.builder, view).reshape(piece_shape(whole.shape, {share: self.span})).node

    def _whole_result(self, node: Node) -> tuple[TensorType, Shape]:
        """Its type and strides. A reduction across the chunks has one row for each worker."""
        type = node.tensor_type
        if isinstance(self.loop.shares[node], Combiner):
            dtype = compute_dtype(type.dtype) if node in self.summed_products else type.dtype
            type = replace(type, shape=(self.division.workers, *type.shape), dtype=dtype)
            return type, dense_strides(type.shape)
        return type, node.op.strides if isinstance(node.op, InMemory) else dense_strides(type.shape)

    def _target(self, node: Node, type: TensorType, strides: Shape) -> Node:
        if isinstance(cut := self.loop.shares[node], Cut):
            return self._view(type, Layout(strides), cut, self.span)
        return self._input(replace(type, shape=node.shape), strides[1:], self.worker * strides[0])

    def _write(self, node: Node, chunk: Node) -> Node:
        target = self.targets[node]
        value = Tensor(self.builder, chunk).reshape(target.shape)
        if isinstance(combiner := self.loop.shares[node], Combiner):
            (value,) = combiner.merge((Tensor(self.builder, target),), (value,))
        return self._overwrite(target, value.node)

    def _overwrite(self, target: Node, value: Node) -> Node:
        assert isinstance(target.op, Input)
        return self.builder.add(Write(target.op.strides, positions(target.shape)), [target, value], target.type)

    def _view(self, type: TensorType, layout: Layout, cut: Cut, span: Span) -> Node:
        """One chunk of a tensor in memory. If its elements lie in several runs along the dim, that becomes two."""
        dim, stride = cut.dim, layout.strides[cut.dim]
        inner = exact_quotient(type.shape[dim], cut.outer * cut.extent)
        assert inner is not None
        extents: Shape = (span.length * inner,)
        steps: Shape = (stride,)
        if cut.outer != 1:
            extents, steps = (cut.outer, *extents), (cut.extent * inner * stride, *steps)
        shape = (*type.shape[:dim], *extents, *type.shape[dim + 1 :])
        strides = (*layout.strides[:dim], *steps, *layout.strides[dim + 1 :])
        return self._input(replace(type, shape=shape), strides, layout.offset + span.start * inner * stride)

    def _input(self, type: TensorType | None, strides: Shape, offset: Size | None) -> Node:
        self.offsets.append(offset)
        return self.builder.add(Input(strides, len(self.offsets) - 1), [], type)

"""Builds graphs. Equal nodes are made once, and trivial ones not at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import Arithmetic, Number, compute_dtype, representable, result_dtype
from meshfuse.graph.combiners import Combiner, Simple
from meshfuse.graph.ir import (
    Cat,
    Compound,
    Full,
    Gather,
    Graph,
    Input,
    Iota,
    Node,
    Op,
    Origin,
    Output,
    Pointwise,
    Reduce,
    Reshape,
    Result,
    Scan,
    Segments,
    Shape,
    Sort,
    Store,
    TensorType,
    Update,
    View,
    Write,
    looked_up,
    position,
    positions,
)
from meshfuse.graph.layout import bind, dense_strides
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Size, product, total


class Builder:
    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self.origin = Origin()  # of the nodes made from now on
        self._made: dict[tuple[Op, tuple[Node, ...], TensorType | None], Node] = {}

    def add(self, op: Op, inputs: Sequence[Node], type: TensorType | None) -> Node:
        key = (op, tuple(inputs), type)
        distinct = isinstance(op, Compound | Write) or (isinstance(op, Store) and (op.distinct or not inputs))
        if distinct or key not in self._made:
            self._made[key] = Node(*key, self.origin)
            self.nodes.append(self._made[key])
        return self._made[key]

    def tensor(self, op: Op, inputs: Sequence[Tensor], type: TensorType) -> Tensor:
        return Tensor(self, self.add(op, [operand.node for operand in inputs], type))

    def full(self, value: Number, type: TensorType) -> Tensor:
        return self.tensor(Full(representable(value, type.dtype)), (), type)

    def iota(self, value: Size, shape: Shape, device: torch.device) -> Tensor:
        type = TensorType(shape, torch.int64, device)
        return self.full(value, type) if isinstance(value, int) else self.tensor(Iota(value), (), type)

    def cat(self, pieces: Sequence[Tensor], dim: int) -> Tensor:
        pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        shape = with_extent(pieces[0].shape, dim, total(piece.shape[dim] for piece in pieces))
        return self.tensor(Cat(dim), pieces, replace(pieces[0].type, shape=shape))

    def segments(self, combiner: Simple, ranges: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
        """Each range is (values, starts, stops)."""
        values, starts, _ = ranges[0]
        type = replace(values.type, shape=(*starts.shape, *values.shape[1:]))
        return self.tensor(Segments(combiner), [operand for triple in ranges for operand in triple], type)

    def finish(self, outputs: Sequence[Output], updates: Sequence[Update] = ()) -> Graph:
        """The graph, without the nodes that nothing needs."""
        needed = {output.value for output in outputs if isinstance(output.value, Node)}
        needed.update(update.value for update in updates)
        for node in reversed(self.nodes):
            # An unused result stays, since its shape may be the only source of a data-dependent size.
            if node in needed or isinstance(node.op, Input | Compound | Result | Write):
                needed.add(node)
                needed.update(node.inputs)
        nodes = tuple(node for node in self.nodes if node in needed)
        return Graph(nodes, tuple(outputs), tuple(updates))


def rewrite(graph: Graph, rule: Callable[[Builder, Node, list[Node]], Node | None]) -> Graph:
    """Rebuild a graph. `rule` gets each old node with its new inputs, and may return a replacement."""
    builder = Builder()
    renamed: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.origin = node.origin
        inputs = [renamed[operand] for operand in node.inputs]
        renamed[node] = rule(builder, node, inputs) or builder.add(node.op, inputs, node.type)
    outputs = [replace(o, value=renamed[o.value]) if isinstance(o.value, Node) else o for o in graph.outputs]
    updates = [Update(renamed[update.target], renamed[update.value]) for update in graph.updates]
    return builder.finish(outputs, updates)


def with_extent(shape: Shape, dim: int, extent: Size) -> Shape:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((extent for extent in extents if extent != 1), 1) for extents in zip(*padded))


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide.is_floating_point and narrow.is_floating_point and wide.itemsize >= max(4, narrow.itemsize)


class Tensor(Arithmetic):
    """A node, with the builder that more nodes go to. Operands broadcast, but dtypes never promote."""

    __slots__ = ("builder", "dtype", "node")

    def __init__(self, builder: Builder, node: Node) -> None:
        self.builder, self.node, self.dtype = builder, node, node.dtype

    @property
    def type(self) -> TensorType:
        return self.node.tensor_type

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return len(self.node.shape)

    @property
    def device(self) -> torch.device:
        return self.node.device

    @property
    def constant(self) -> Number | None:
        return self.node.op.value if isinstance(self.node.op, Full) else None

    def filled(self, number: Number) -> Tensor:
        return self.builder.full(number, self.type)

    def _derive(self, op: Op, shape: Shape) -> Tensor:
        return self.builder.tensor(op, (self,), TensorType(shape, self.dtype, self.device))

    def _operand(self) -> Tensor:
        return Tensor(self.builder, self.node.inputs[0])

    def apply(self, primitive: Primitive, *operands: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        shape = broadcast_shapes(self.shape, *(tensor.shape for tensor in tensors))
        # A 0-dim tensor on the CPU may stand beside tensors on any device.
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), self.device)
        type = TensorType(shape, self.dtype, device)
        inputs = [o.expand(shape) if isinstance(o, Tensor) else self.builder.full(o, type) for o in operands]
        if primitive is P.where and inputs[0].constant is not None:
            return inputs[1] if inputs[0].constant else inputs[2]
        dtype = result_dtype(primitive, self.dtype, dtype)
        return self.builder.tensor(Pointwise(primitive), inputs, TensorType(shape, dtype, device))

    def to(self, dtype: torch.dtype) -> Tensor:
        value = self.constant
        if value is not None and dtype.itemsize > 1 and (dtype.is_floating_point or not self.dtype.is_floating_point):
            return self.builder.full(value, replace(self.type, dtype=dtype))
        if self.node.op == Pointwise(P.cast) and _holds_exactly(self.dtype, self.node.inputs[0].dtype):
            return self._operand().to(dtype)
        return super().to(dtype)

    def widened(self) -> Tensor:
        return self.to(compute_dtype(self.dtype))

    def copy(self) -> Tensor:
        return self.map(P.copy)

    def stored(self, strides: Shape | None = None, distinct: bool = False) -> Tensor:
        return self._derive(Store(dense_strides(self.shape) if strides is None else strides, distinct), self.shape)

    def view(self, shape: Shape, index: Sequence[Size]) -> Tensor:
        """`index` says which of our elements stands at each of the `positions(shape)`."""
        if shape == self.shape and tuple(index) == positions(shape):
            return self
        match self.node.op:
            case Full():
                return self.builder.tensor(self.node.op, (), replace(self.type, shape=shape))
            case Iota(value):
                return self.builder.iota(bind([value], self.shape, index)[0], shape, self.device)
            case View(inner):
                return self._operand().view(shape, bind(inner, self.shape, index))
        return self._derive(View(tuple(index)), shape)

    def reshape(self, shape: Shape) -> Tensor:
        if isinstance(self.node.op, Reshape):
            return self._operand().reshape(shape)
        if isinstance(self.node.op, Full):
            return self.view(shape, ())
        if [extent for extent in shape if extent != 1] != [extent for extent in self.shape if extent != 1]:
            return self._derive(Reshape(), shape)
        moving = (position(dim, shape) for dim, extent in enumerate(shape) if extent != 1)
        return self.view(shape, [0 if extent == 1 else next(moving) for extent in self.shape])

    def expand(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        trailing = positions(shape)[len(shape) - self.rank :]
        return self.view(shape, [0 if extent == 1 else at for extent, at in zip(self.shape, trailing)])

    def permute(self, dims: Sequence[int]) -> Tensor:
        shape = tuple(self.shape[dim] for dim in dims)
        return self.view(shape, [position(dims.index(dim), shape) for dim in range(self.rank)])

    def slice(self, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        shape = with_extent(self.shape, dim, length)
        return self.view(shape, with_extent(positions(shape), dim, start + position(dim, shape) * step))

    def reduce(self, combiner: Combiner, dims: Sequence[int], *others: Tensor, part: int = 0) -> Tensor:
        """The reduced dims stay, with extent 1."""
        operands = (self, *others)
        shape = tuple(1 if dim in dims else extent for dim, extent in enumerate(self.shape))
        dtypes = combiner.state_dtypes(tuple(operand.dtype for operand in operands))
        type = TensorType(shape, dtypes[part], self.device)
        if product(self.shape[dim] for dim in dims) == 0:
            return self.builder.full(combiner.identity(dtypes)[part], type)
        dims = sorted(dim for dim in dims if self.shape[dim] != 1)
        return self.builder.tensor(Reduce(combiner, tuple(dims), part), operands, type) if dims else operands[part]

    def scan(self, combiner: Combiner, dim: int, *others: Tensor) -> list[Tensor]:
        """Each part of the running state."""
        state = [self, *others]
        if self.shape[dim] in (0, 1):
            return state
        return [self.builder.tensor(Scan(combiner, dim, n), state, part.type) for n, part in enumerate(state)]

    def ranked(self, dim: int, first: Size, count: Size, *others: Tensor) -> list[Tensor]:
        """Each part of `count` keys along `dim`, from rank `first` on."""
        key, shape = [self, *others], with_extent(self.shape, dim, count)
        if self.shape[dim] == 1:
            return key
        types = [replace(part.type, shape=shape) for part in key]
        return [self.builder.tensor(Sort(dim, first, number), key, type) for number, type in enumerate(types)]

    def take(self, dim: int, indices: Tensor) -> Tensor:
        """As `torch.gather`, for indices that are known to be in range, and that broadcast along the other dims."""
        shape = with_extent(self.shape, dim, indices.shape[dim])
        index = with_extent(positions(shape), dim, looked_up(0, self.shape[dim]))
        gather = Gather(index, wraps=False, is_checked=False)
        return self.builder.tensor(gather, [self, indices.expand(shape)], replace(self.type, shape=shape))

    def flipped(self, dim: int) -> Tensor:
        return self.slice(dim, self.shape[dim] - 1, self.shape[dim], -1)

    def padded(self, dim: int, before: Size, after: Size, filler: Number) -> Tensor:
        first, last = (replace(self.type, shape=with_extent(self.shape, dim, width)) for width in (before, after))
        return self.builder.cat([self.builder.full(filler, first), self, self.builder.full(filler, last)], dim)

    def places(self, dim: int) -> Tensor:
        """Each element's position along `dim`."""
        return self.builder.iota(position(dim, self.shape), self.shape, self.device)

    def size(self, size: Size) -> Tensor:
        """A size as a 0-dim int64 on the same device."""
        return self.builder.iota(size, (), self.device)

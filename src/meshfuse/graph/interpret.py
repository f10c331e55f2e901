"""Runs a graph op by op through PyTorch. It defines what each op means, and is the off switch of sharded programs."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.graph import combiners
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import Arithmetic, Number, representable
from meshfuse.graph.factors import operation_of
from meshfuse.graph.ir import (
    Accumulate,
    Cat,
    Check,
    Compound,
    Constant,
    Full,
    Gather,
    Graph,
    HostScalar,
    InMemory,
    Input,
    Iota,
    Node,
    Output,
    Pointwise,
    Reduce,
    Reshape,
    Result,
    Scan,
    Scatter,
    Segments,
    Shape,
    Sort,
    Store,
    Stream,
    View,
    Write,
)
from meshfuse.graph.layout import layout_of
from meshfuse.graph.symbolic import (
    Atom,
    Axis,
    Expr,
    Formula,
    Quotient,
    Remainder,
    Size,
    Symbol,
    leaves_of,
    substitute,
)

if TYPE_CHECKING:
    from meshfuse.graph.ops.collective import Collective

#: Carries out a collective, given its operands and the tensors that it must fill.
Perform = Callable[["Collective", Sequence[torch.Tensor], Sequence[torch.Tensor]], None]

_REDUCTIONS: dict[combiners.Combiner, Callable[..., torch.Tensor]] = {
    combiners.SUM: lambda x: x.sum(-1, dtype=x.dtype),
    combiners.PRODUCT: lambda x: x.prod(-1, dtype=x.dtype),
    combiners.MAX: lambda x: x.amax(-1),
    combiners.MIN: lambda x: x.amin(-1),
}
_NAMES: dict[combiners.Combiner, str] = {
    combiners.SUM: "sum",
    combiners.PRODUCT: "prod",
    combiners.MAX: "amax",
    combiners.MIN: "amin",
}


class Eager(Arithmetic):
    """A real tensor, for a combiner to merge."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def apply(self, primitive: P.Primitive, *operands: Any, dtype: torch.dtype | None = None) -> "Eager":
        tensors = [(x if isinstance(x, Eager) else self.filled(x)).tensor for x in operands]
        assert primitive.reference is not None
        return Eager(primitive.reference(*tensors, *([dtype] if primitive in (P.cast, P.bitcast) else [])))

    def filled(self, number: Number) -> "Eager":
        return Eager(torch.full_like(self.tensor, representable(number, self.dtype)))


def interpret(graph: Graph, arguments: Sequence[Any], perform: Perform | None = None) -> list[Any]:
    """For a graph from before memory planning."""
    return Interpreter(graph, perform).run(arguments)


class Interpreter:
    def __init__(self, graph: Graph, perform: Perform | None) -> None:
        self._graph, self.perform = graph, perform
        self._users = graph.users()
        self._values: dict[Node, Any] = {}
        self._symbols: dict[Atom, int] = {}

    def inside(self, body: Graph, sizes: Iterable[tuple[Symbol, int]]) -> "Interpreter":
        """An interpreter of a graph that sees our sizes, and these too."""
        inner = Interpreter(body, self.perform)
        inner._symbols = {**self._symbols, **dict(sizes)}
        return inner

    def view(self, whole: torch.Tensor, node: Node, offset: Size) -> torch.Tensor:
        """The part of a tensor that has the shape and strides of `node`."""
        assert isinstance(node.op, InMemory)
        start = whole.storage_offset() + self.size(offset)
        return whole.as_strided(self._shape(node.shape), self._shape(node.op.strides), start)

    def empty_result(self, result: Node) -> torch.Tensor:
        assert isinstance(result.op, Result)
        return self._empty(result, result.op.strides)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        graph, values = self._graph, self._values
        values.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.inputs:
            self._learn_sizes(node)
        kept = {*graph.results, *(node for update in graph.updates for node in (update.target, update.value))}
        for node in graph.nodes:
            if not isinstance(node.op, Input):
                values[node] = self._compute(node, [values[operand] for operand in node.inputs])
            if isinstance(node.op, Result):
                self._learn_sizes(node)
                values[node] = self._in_its_layout(node, values[node])
            for operand in set(node.inputs) - kept:
                if self._users[operand][-1] is node:
                    del values[operand]
        for update in graph.updates:
            values[update.target].copy_(values[update.value])
        return [self._output(output) for output in graph.outputs]

    def _compute(self, node: Node, operands: list[Any]) -> Any:
        match node.op:
            case Compound() as op:
                return op.reference(operation_of(node, self._users[node]), operands, self)
            case Result(path=path):
                value = operands[0]
                for subscript in path:
                    value = value[subscript]
                return value
            case Constant(value=value):
                return value
            case HostScalar():
                return torch.tensor(operands[0], dtype=node.dtype)
            case Stream():
                return operands[0]
            case Store(strides):
                return self._empty(node, strides).copy_(operands[0]) if operands else self._empty(node, strides)
        return self._compute_tensor(node, self._shape(node.shape), operands)

    def _compute_tensor(self, node: Node, shape: list[int], operands: list[torch.Tensor]) -> torch.Tensor:
        match node.op:
            case Full(value):
                return torch.tensor(value, dtype=node.dtype, device=node.device).expand(shape)
            case Iota(value):
                return self._index([value], shape, node.device)[0]
            case Pointwise(P.cast | P.copy):
                return operands[0].to(node.device, node.dtype)
            case Pointwise(P.bitcast):
                return operands[0].view(node.dtype)
            case Pointwise(primitive) if primitive.reference:
                return primitive.reference(*(operand.to(node.device) for operand in operands))
            case Check(message):
                if not operands[1].all():
                    raise RuntimeError(message)
                return operands[0]
            case Reduce() as reduction:
                return _reduce(reduction, operands).reshape(shape)
            case Scan(combiner, dim, part):
                return _scan(combiner, dim, operands)[part]
            case Sort(dim, first, part):
                return _in_order(dim, operands)[part].narrow(dim, self.size(first), shape[dim])
            case Segments(combiner):
                return _segments(combiner, shape, operands)
            case Accumulate(index, accumulation):
                base, values, *indices = operands
                places = self._index(index, list(values.shape), node.device, [each.long() for each in indices])
                return _accumulated(accumulation.combiner, base, values, places)
            case Reshape():
                return operands[0].reshape(shape)
            case Cat(dim):
                return torch.cat(operands, dim)
            case View(index):
                return self._view(operands[0], index, shape)
            case Gather(index, wraps):
                return operands[0][self._lookup(node, index, wraps, shape, operands[1:])]
            case Scatter(index, wraps) | Write(index=index, wraps=wraps):
                base, values, *indices = operands
                result = base if isinstance(node.op, Write) else base.clone(memory_format=torch.contiguous_format)
                result[self._lookup(node, index, wraps, list(values.shape), indices)] = values
                return result
        raise AssertionError(f"{node.op} has no meaning here")

    def _view(self, source: torch.Tensor, index: Sequence[Size], shape: list[int]) -> torch.Tensor:
        """Shares the source's memory where strides can, as in eager."""
        address = sum(self._with_sizes(entry) * stride for entry, stride in zip(index, source.stride()))
        axes = {int(leaf.name[1:]): leaf for leaf in leaves_of(address) if isinstance(leaf, Axis)}
        origin = dict.fromkeys(axes.values(), 0)
        offset = substitute(address, origin)
        strides: list[Any] = [
            substitute(address, origin | {axes[dim]: 1}) - offset if dim in axes else 0 for dim in range(len(shape))
        ]
        is_affine = address == offset + sum(strides[dim] * axis for dim, axis in axes.items())
        if 0 in shape:
            return source.new_empty(shape)
        if is_affine and min(strides, default=0) >= 0:
            return source.as_strided(shape, strides, source.storage_offset() + self.size(offset))
        return source[self._index(index, shape, source.device)]

    def _lookup(
        self, node: Node, index: Sequence[Size], wraps: bool, shape: list[int], indices: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        if not wraps and any((each < 0).any() for each in indices):  # PyTorch checks the other bound
            raise IndexError(f"index out of range in {node.origin.op}")
        return self._index(index, shape, node.device, [each.to(node.device, torch.int64) for each in indices])

    def _index(
        self, index: Sequence[Size], shape: list[int], device: torch.device, indices: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, ...]:
        """Each entry of an op's index, at every position of `shape`."""

        def axis_value(axis: Axis) -> torch.Tensor:
            number = int(axis.name[1:])
            if axis.name.startswith("j"):
                return indices[number]
            return torch.arange(shape[number], device=device).reshape(-1, *[1] * (len(shape) - 1 - number))

        def value(size: Size) -> Any:
            match size:
                case _ if isinstance(size, int) or not size.varies:
                    return self.size(size)
                case Axis():
                    return axis_value(size)
                case Quotient(left, right):
                    return value(left) // value(right)
                case Remainder(left, right):
                    return value(left) % value(right)
            return sum(coefficient * math.prod(map(value, atoms)) for atoms, coefficient in size.terms.items())

        return tuple(torch.as_tensor(value(entry), device=device).expand(shape) for entry in index)

    def _output(self, output: Output) -> Any:
        if isinstance(output.value, Node):
            return self._in_its_layout(output.value, self._values[output.value])
        return self.size(output.value) if isinstance(output.value, Expr) else output.value

    def _in_its_layout(self, node: Node, value: Any) -> Any:
        layout = layout_of(node) if node.type else None
        if layout is None:
            return value
        strides = self._shape(layout.strides)
        is_right = all(extent <= 1 or a == b for extent, a, b in zip(value.shape, value.stride(), strides))
        return value if is_right or 0 in strides else self._empty(node, layout.strides).copy_(value)

    def _empty(self, node: Node, strides: Shape) -> torch.Tensor:
        return torch.empty_strided(self._shape(node.shape), self._shape(strides), dtype=node.dtype, device=node.device)

    # Sizes.

    def _learn_sizes(self, node: Node) -> None:
        """From each size of an input or a result that is linear in one unknown symbol."""
        assert isinstance(node.op, Input | Result)
        value = self._values[node]
        facts = [(node.op.value, value)] if node.op.value is not None else []
        for size, actual in facts + (list(zip(node.shape, value.shape)) if node.type else []):
            size = self._with_sizes(size)
            if len(leaves_of(size)) == 1:
                (symbol,) = leaves_of(size)
                rest = substitute(size, {symbol: 0})
                factor = substitute(size, {symbol: 1}) - rest
                if size == symbol * factor + rest:
                    self._symbols[symbol] = (actual - rest) // factor

    def _with_sizes(self, size: Size) -> Size:
        for leaf in leaves_of(size) - self._symbols.keys():
            if isinstance(leaf, Formula) and all(isinstance(self._with_sizes(need), int) for need in leaf.needs):
                names = {symbol.name: value for symbol, value in self._symbols.items() if isinstance(symbol, Symbol)}
                self._symbols[leaf] = eval(leaf.source, {"math": math, **names})
        return substitute(size, self._symbols)

    def size(self, size: Size) -> int:
        value = self._with_sizes(size)
        assert isinstance(value, int), f"nothing in the graph gives the size {size} its value"
        return value

    def _shape(self, shape: Shape) -> list[int]:
        return [self.size(size) for size in shape]


def _scan(combiner: combiners.Combiner, dim: int, state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Each round doubles how far back an element has merged."""
    distance, length = 1, state[0].shape[dim]
    while distance < length:
        left, right = ([Eager(x.narrow(dim, start, length - distance)) for x in state] for start in (0, distance))
        merged = combiner.merge(tuple(left), tuple(right))
        state = [torch.cat((old.narrow(dim, 0, distance), new.tensor), dim) for old, new in zip(state, merged)]
        distance *= 2
    return state


def _in_order(dim: int, key: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    for number in reversed(range(len(key))):
        order = key[number].argsort(dim=dim, stable=True)
        key = [part.gather(dim, order) for part in key]
    return key


def _accumulated(
    combiner: combiners.Combiner, base: torch.Tensor, values: torch.Tensor, places: Sequence[torch.Tensor]
) -> torch.Tensor:
    is_inside, flat = torch.ones_like(values, dtype=torch.bool), torch.zeros_like(values, dtype=torch.int64)
    for place, extent in zip(places, base.shape):
        is_inside, flat = is_inside & (place >= 0) & (place < extent), flat * extent + place
    return base.flatten().scatter_reduce(0, flat[is_inside], values[is_inside], _NAMES[combiner]).view(base.shape)


def _segments(combiner: combiners.Simple, shape: list[int], operands: Sequence[torch.Tensor]) -> torch.Tensor:
    result = operands[0].new_full(shape, combiner.neutral(operands[0].dtype))
    for values, starts, stops in zip(*(operands[number::3] for number in range(3))):
        lengths = (stops - starts).clamp(min=0).long()
        rows = torch.repeat_interleave(lengths)
        entries = torch.arange(len(rows), device=rows.device) + (starts + lengths - lengths.cumsum(0))[rows]
        places = rows.view(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[1:])
        result = result.scatter_reduce(0, places, values[entries], _NAMES[combiner])
    return result


def _reduce(reduction: Reduce, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    count = len(reduction.dims)
    rows = [operand.movedim(reduction.dims, tuple(range(-count, 0))).flatten(-count) for operand in operands]
    if reduction.combiner in _REDUCTIONS:
        return _REDUCTIONS[reduction.combiner](rows[0])
    assert isinstance(reduction.combiner, combiners.ArgExtreme)
    found = rows[0].max(-1, keepdim=True) if reduction.combiner.largest else rows[0].min(-1, keepdim=True)
    return rows[reduction.part].gather(-1, found.indices)

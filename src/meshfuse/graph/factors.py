"""The factor rule of each op: if one of its tensors is cut, how must the others be, so that pieces need only pieces?

A matmul is `m k, k n -> m n`. Cutting the factor m cuts the left operand and the result. Cutting k cuts both operands
and leaves each piece with a partial sum. A dim that belongs to no factor cannot be cut. Devices and stream chunks ask
the same question, so both use these rules. Compound ops have theirs in ops/.
pieces.py rebuilds an op for one piece.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.combiners import SUM, Combiner, Simple
from meshfuse.graph.ir import (
    Accumulate,
    Cat,
    Check,
    Compound,
    Full,
    Gather,
    Graph,
    Iota,
    Node,
    Op,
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
    looked_up,
    looked_up_dims,
    position,
)
from meshfuse.graph.symbolic import Size, exact_quotient, leaves_of, product
from meshfuse.support.concurrency import cached_property

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Cut:
    """See `dim` as three dims, (outer, extent, the rest). Pieces are ranges of the middle one.

    Cut(1, 1, t) cuts a (b, t) tensor by columns. Once that is flattened, the same pieces are Cut(0, b, t).
    """

    dim: int
    outer: Size
    extent: Size


#: What a piece holds of a tensor: a range of a cut, one term of a reduction that is still to be made, or all of it.
Share = Cut | Combiner | None


@dataclass(frozen=True)
class Factor:
    """The dims that it spans in each operand and each result. Only a reshape's factor spans several."""

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    combiner: Combiner | None = None  # combines the pieces of a result that lacks the factor
    addends: tuple[int, ...] = ()  # operands that are added to that reduction, so one piece alone may add them
    is_looked_up: bool = False  # indices select along it, so each piece must be one range
    granule: int = 1  # pieces must be multiples of this many elements


@dataclass(frozen=True)
class Split:
    """One way to cut an op."""

    operands: tuple[Share, ...]
    results: tuple[Share, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    """A node, together with its `Result`s if it is compound."""

    node: Node
    op: Op
    operands: tuple[Node, ...]
    results: tuple[Node, ...]

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(_factors(self))

    @cached_property
    def _splits(self) -> dict[tuple[int, Cut], Split | None]:
        """Those found so far, by the number of a tensor among the operands and the results, and its cut."""
        return {}

    def split_from_operand(self, number: int, cut: Cut) -> Split | None:
        if (key := (number, cut)) not in self._splits:
            self._splits[key] = self._split(cut, self.operands[number], lambda factor: factor.operands[number])
        return self._splits[key]

    def split_from_result(self, number: int, cut: Cut) -> Split | None:
        if (key := (len(self.operands) + number, cut)) not in self._splits:
            self._splits[key] = self._split(cut, self.results[number], lambda factor: factor.results[number])
        return self._splits[key]

    def _split(self, cut: Cut, tensor: Node, dims_of: Callable[[Factor], Dims]) -> Split | None:
        factor = next((factor for factor in self.factors if cut.dim in dims_of(factor)), None)
        if factor is None:
            return None
        outer = cut.outer * product(tensor.shape[dim] for dim in dims_of(factor) if dim < cut.dim)
        if factor.is_looked_up and outer != 1:
            return None
        if exact_quotient(tensor.shape[cut.dim], cut.outer * cut.extent * factor.granule) is None:
            return None
        if_absent = [factor.combiner if number in factor.addends else None for number in range(len(self.operands))]
        if_absent += [factor.combiner if result.type else None for result in self.results]
        shares: list[Share] = []
        for node, dims, absent in zip(self.operands + self.results, factor.operands + factor.results, if_absent):
            shares.append(cut_within(node.shape, dims, outer, cut.extent) if dims else absent)
            if dims and shares[-1] is None:
                return None
        return Split(tuple(shares[: len(self.operands)]), tuple(shares[len(self.operands) :]))


def cut_within(shape: Shape, dims: Dims, outer: Size, extent: Size) -> Cut | None:
    """The cut (outer, extent) of some dims taken as one, if it falls inside one of them."""
    before: Size = 1
    for dim in dims:
        inside = exact_quotient(outer, before)
        if inside is not None and exact_quotient(shape[dim], inside * extent) is not None:
            return Cut(dim, inside, extent)
        before = before * shape[dim]
    return None


def operations(graph: Graph) -> list[Operation]:
    """In the graph's order."""
    results: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Result):
            results.setdefault(node.inputs[0], []).append(node)
    return [operation_of(node, results.get(node, ())) for node in graph.nodes if not isinstance(node.op, Result)]


def operation_of(node: Node, users: Sequence[Node] = ()) -> Operation:
    """Only a compound op needs its `users`, which are its results."""
    return Operation(node, node.op, node.inputs, tuple(users) if isinstance(node.op, Compound) else (node,))


def _factors(operation: Operation) -> Iterator[Factor]:
    node, count = operation.node, len(operation.operands)

    def shared(dim: int) -> Factor:
        return Factor(((dim,),) * count, ((dim,),))

    match operation.op:
        case Pointwise() | Check() | Store() | Stream() | Full() | Iota():
            yield from map(shared, range(len(node.shape)))
        case Cat(joined):
            yield from (shared(dim) for dim in range(len(node.shape)) if dim != joined)
        case Reduce(combiner, dims):
            yield from (shared(dim) for dim in range(len(node.shape)) if dim not in dims)
            if isinstance(combiner, Simple):
                yield from (Factor(((dim,),), ((),), combiner) for dim in dims)
        case Scan(dim=along) | Sort(dim=along):
            yield from (shared(dim) for dim in range(len(node.shape)) if dim != along)
        case Segments():
            yield from (Factor(((dim,), (), ()) * (count // 3), ((dim,),)) for dim in range(1, len(node.shape)))
        case Accumulate():
            yield from _of_accumulation(node)
        case Reshape() if node.numel != 0:
            yield Factor((tuple(range(len(node.inputs[0].shape))),), (tuple(range(len(node.shape))),))
        case View(index) | Gather(index):
            source = node.inputs[0]
            for dim, in_source in _walked_in_step(index, node.shape, source.shape):
                yield Factor((in_source, *[(dim,)] * (count - 1)), ((dim,),))
            # A piece of a table gives zeros for the indices that fall in the other pieces.
            if count == 2 and node.dtype != torch.bool:
                dims = tuple(dim for dim, entry in enumerate(index) if entry == looked_up(0, source.shape[dim]))
                yield Factor((dims, ()), ((),), SUM, is_looked_up=True)
        case Scatter(index):
            for dim, in_base in _walked_in_step(index, node.inputs[1].shape, node.shape):
                if in_base:
                    yield Factor((in_base, *[(dim,)] * (count - 1)), (in_base,))
        case Compound() as op:
            yield from op.factors(operation)


def _of_accumulation(node: Node) -> Iterator[Factor]:
    assert isinstance(node.op, Accumulate)
    others, combiner = len(node.inputs) - 1, node.op.accumulation.combiner
    for dim, in_base in _walked_in_step(node.op.index, node.inputs[1].shape, node.shape):
        if in_base:
            yield Factor((in_base, *[(dim,)] * others), (in_base,))
        elif combiner is SUM and node.dtype == compute_dtype(node.dtype):  # a term must not be rounded to 16 bits
            yield Factor(((), *[(dim,)] * others), ((),), SUM, addends=(0,))
    for dim in looked_up_dims(node.op.index):
        yield Factor(((dim,), *[()] * others), ((dim,),), is_looked_up=True)


def _walked_in_step(index: Sequence[Size], walked: Shape, indexed: Shape) -> Iterator[tuple[int, Dims]]:
    """Each walked dim that runs over one whole indexed dim, with that dim, or that the index ignores, with none."""
    for dim, extent in enumerate(walked):
        at = position(dim, walked)
        dims = tuple(number for number, entry in enumerate(index) if at in leaves_of(entry))
        if len(dims) <= 1 and all(index[number] == at and indexed[number] == extent for number in dims):
            yield dim, dims


def spelled(
    operation: Operation, operands: Sequence[str], results: Sequence[str], summed: str = "", addend: int | None = None
) -> Iterator[Factor]:
    """A rule with a letter for each dim of each tensor, and "_" for a dim that cannot be cut.

    An operand of lower rank takes the last letters, and a dim of extent 1 takes none, as in broadcasting.
    """
    spellings = list(operands)
    for result in operation.results:
        assert isinstance(result.op, Result)
        spellings.append(dict(enumerate(results)).get(result.op.path[0] if result.op.path else 0, ""))

    def dims(node: Node, spelling: str, letter: str) -> Dims:
        if node.type is None or letter not in spelling:
            return ()
        dim = spelling.index(letter) - len(spelling) + len(node.shape)
        return (dim,) if dim >= 0 and node.shape[dim] != 1 else ()

    for letter in dict.fromkeys("".join(spellings).replace("_", "")):
        spans = [dims(node, each, letter) for node, each in zip(operation.operands + operation.results, spellings)]
        yield Factor(
            tuple(spans[: len(operation.operands)]),
            tuple(spans[len(operation.operands) :]),
            combiner=SUM if letter in summed else None,
            addends=(addend,) if letter in summed and addend is not None else (),
        )

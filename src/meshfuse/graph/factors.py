"""The factor rule of each op: if one of its tensors is cut, how must the others be, so that pieces need only pieces?

A matmul is `m k, k n -> m n`. Cutting the factor m cuts the left operand and the result. Cutting k cuts both operands
and leaves each piece with a partial sum. A dim that belongs to no factor cannot be cut. Devices and stream chunks ask
the same question, so both use these rules; pieces.py rebuilds an op for one piece.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from meshfuse.graph.combiners import SUM, Combiner, Simple
from meshfuse.graph.ir import (
    Call,
    Cat,
    Check,
    Full,
    Gather,
    Graph,
    Iota,
    Node,
    Op,
    Operand,
    Pointwise,
    Reduce,
    Reshape,
    Result,
    Scatter,
    Shape,
    Store,
    View,
    looked_up,
    position,
)
from meshfuse.graph.streams import Stream
from meshfuse.graph.symbolic import Size, exact_quotient, leaves_of, product
from meshfuse.support.concurrency import cached_property

aten = torch.ops.aten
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
    """A node, together with its `Result`s if it is a call. A call has one operand for each use of a tensor."""

    node: Node
    op: Op
    operands: tuple[Node, ...]
    results: tuple[Node, ...]

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(_factors(self))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those of a call to an ATen op, by name."""
        assert isinstance(self.op, Call)
        declared = self.op.target._schema.arguments
        defaults = {argument.name: argument.default_value for argument in declared}
        return defaults | dict(zip(defaults, self.op.args)) | self.op.kwargs

    @property
    def is_random(self) -> bool:
        """Whether it draws from torch's generator. Attention does not count: each piece of it draws for itself."""
        is_seeded = isinstance(self.op, Call) and torch.Tag.nondeterministic_seeded in getattr(
            self.op.target, "tags", ()
        )
        return is_seeded and not self.factors

    def split_from_operand(self, number: int, cut: Cut) -> Split | None:
        return self._split(cut, self.operands[number], lambda factor: factor.operands[number])

    def split_from_result(self, number: int, cut: Cut) -> Split | None:
        return self._split(cut, self.results[number], lambda factor: factor.results[number])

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
            shares.append(_cut_within(node.shape, dims, outer, cut.extent) if dims else absent)
            if dims and shares[-1] is None:
                return None
        return Split(tuple(shares[: len(self.operands)]), tuple(shares[len(self.operands) :]))


def _cut_within(shape: Shape, dims: Dims, outer: Size, extent: Size) -> Cut | None:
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
    """Only a call needs its `users`, which are its results."""
    if not isinstance(node.op, Call):
        return Operation(node, node.op, node.inputs, (node,))
    operands: list[Node] = []

    def renumbered(argument: Any) -> Any:
        if not isinstance(argument, Operand):
            return argument
        operands.append(node.inputs[argument.position])
        return Operand(len(operands) - 1)

    args, kwargs = fx.node.map_aggregate((node.op.args, node.op.kwargs), renumbered)
    return Operation(node, replace(node.op, args=args, kwargs=dict(kwargs)), tuple(operands), tuple(users))


# The ops of the graph.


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
        case Call(target) if target in LIBRARY_RULES:
            yield from LIBRARY_RULES[target](operation)
        case Call(target) if _is_elementwise(target):
            yield from _broadcasting(operation)


def _walked_in_step(index: Sequence[Size], walked: Shape, indexed: Shape) -> Iterator[tuple[int, Dims]]:
    """Each walked dim that runs over one whole indexed dim, with that dim, or that the index ignores, with none."""
    for dim, extent in enumerate(walked):
        at = position(dim, walked)
        dims = tuple(number for number, entry in enumerate(index) if at in leaves_of(entry))
        if len(dims) <= 1 and all(index[number] == at and indexed[number] == extent for number in dims):
            yield dim, dims


# Calls into PyTorch.

LibraryRule = Callable[[Operation], Iterator[Factor]]
LIBRARY_RULES: dict[Any, LibraryRule] = {}


def _rule_of(*targets: Any) -> Callable[[LibraryRule], LibraryRule]:
    def register(rule: LibraryRule) -> LibraryRule:
        LIBRARY_RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _spelled(
    operation: Operation, operands: dict[str, str], results: Sequence[str], summed: str = "", addend: str = ""
) -> Iterator[Factor]:
    """A rule with a letter for each dim, and "_" for one that cannot be cut. Operands are named as in the schema.

    An operand of lower rank takes the last letters, and a dim of extent 1 takes none, as in broadcasting.
    """
    given = {name: value.position for name, value in operation.arguments.items() if isinstance(value, Operand)}
    by_number = {number: operands.get(name, "") for name, number in given.items()}
    spellings = [by_number.get(number, "") for number in range(len(operation.operands))]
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
            addends=(given[addend],) if letter in summed and addend in given else (),
        )


def _contraction(target: Any, result: str, addend: str = "", **operands: str) -> None:
    LIBRARY_RULES[target] = lambda operation: _spelled(operation, operands, [result], "k", addend)


_contraction(aten.dot.default, "", self="k", tensor="k")
_contraction(aten.mv.default, "m", self="mk", vec="k")
_contraction(aten.mm.default, "mn", self="mk", mat2="kn")
_contraction(aten.bmm.default, "bmn", self="bmk", mat2="bkn")
_contraction(aten.mm.dtype, "mn", self="mk", mat2="kn")
_contraction(aten.bmm.dtype, "bmn", self="bmk", mat2="bkn")
_contraction(aten.addmm.default, "mn", addend="self", self="mn", mat1="mk", mat2="kn")
_contraction(aten.baddbmm.default, "bmn", addend="self", self="bmn", batch1="bmk", batch2="bkn")

# By the ranks of its operands. The dim that the offsets run along cannot be cut.
_GROUPED_SPELLINGS = {
    (2, 3): ("_k", "_kn", "_n"),
    (3, 2): ("_mk", "k_", "m_"),
    (2, 2): ("m_", "_n", "_mn"),
    (3, 3): ("gmk", "gkn", "gmn"),
}


@_rule_of(aten._grouped_mm.default)
def _grouped_matmul(operation: Operation) -> Iterator[Factor]:
    left, right = operation.operands[:2]
    first, second, result = _GROUPED_SPELLINGS[len(left.shape), len(right.shape)]
    for factor in _spelled(operation, {"self": first, "mat2": second}, [result], "k"):
        is_a_batch = factor.operands[:2] == ((0,), (0,)) and len(left.shape) == 3
        yield factor if is_a_batch else replace(factor, granule=16 // left.dtype.itemsize)  # it needs aligned rows


_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
)


@_rule_of(*_ATTENTION, *_ATTENTION_BACKWARD)
def _attention(operation: Operation) -> Iterator[Factor]:
    """Whatever has three dims or more starts with batch and heads. Grouped keys span the outer part of the heads."""
    assert isinstance(operation.op, Call)
    combiner = SUM if operation.op.target in _ATTENTION_BACKWARD else None  # the gradient of what was broadcast

    def spans(nodes: Sequence[Node], dim: int) -> tuple[Dims, ...]:
        return tuple((dim,) if node.type and len(node.shape) >= 3 and node.shape[dim] != 1 else () for node in nodes)

    for dim in (0, 1):
        in_results = spans(operation.results, dim)
        sums = [result for result, span in zip(operation.results, in_results) if combiner and result.type and not span]
        # Terms may not be rounded to float16, and these kernels have no wider result.
        if not any(result.dtype == torch.float16 for result in sums):
            yield Factor(spans(operation.operands, dim), in_results, combiner)


@_rule_of(aten.convolution.default, aten.convolution_backward.default)
def _convolution(operation: Operation) -> Iterator[Factor]:
    arguments = operation.arguments
    space = "_" * (len(operation.operands[arguments["weight"].position].shape) - 2)
    i, o = "io" if arguments["groups"] == 1 else "__"
    x, y, weight = f"n{i}{space}", f"n{o}{space}", (i + o if arguments["transposed"] else o + i) + space
    if "grad_output" not in arguments:
        yield from _spelled(operation, {"input": x, "weight": weight, "bias": o}, [y], summed="i", addend="bias")
    else:
        yield from _spelled(operation, {"grad_output": y, "input": x, "weight": weight}, [x, weight, o], summed="no")


@_rule_of(aten.embedding_dense_backward.default)
def _embedding_backward(operation: Operation) -> Iterator[Factor]:
    rank = len(operation.operands[1].shape)
    yield Factor(((rank,), ()), ((1,),))
    yield Factor(((), ()), ((0,),), is_looked_up=True)
    if not operation.arguments["scale_grad_by_freq"]:
        yield from (Factor(((dim,), (dim,)), ((),), SUM) for dim in range(rank))


def _is_elementwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _broadcasting(operation: Operation) -> Iterator[Factor]:
    tensors = operation.operands + operation.results
    # Resharding a piece takes kernels, and none takes complex numbers.
    if any(node.type is None or node.dtype.is_complex for node in tensors):
        return
    for dim in range(-len(operation.results[0].shape), 0):
        spans = [(len(x.shape) + dim,) if len(x.shape) + dim >= 0 and x.shape[dim] != 1 else () for x in tensors]
        yield Factor(tuple(spans[: len(operation.operands)]), tuple(spans[len(operation.operands) :]))


def _all_but(operation: Operation, whole: Sequence[int]) -> Iterator[Factor]:
    """For an op on tensors of one rank, which works along some dims and treats the others as a batch."""
    tensors = operation.operands + operation.results
    if any(node.type is None for node in tensors) or len({len(node.shape) for node in tensors}) > 1:
        return
    rank = len(tensors[0].shape)
    for dim in range(rank):
        if dim not in whole and dim - rank not in whole and len({node.shape[dim] for node in tensors}) == 1:
            yield Factor(((dim,),) * len(operation.operands), ((dim,),) * len(operation.results))


@_rule_of(aten.cumsum.default, aten.cumprod.default, aten.sort.default, aten.sort.stable, aten.topk.default)
@_rule_of(aten.logcumsumexp.default, aten.scatter_add.default, aten.scatter_reduce.two)
def _along_one_dim(operation: Operation) -> Iterator[Factor]:
    return _all_but(operation, [operation.arguments["dim"]])


@_rule_of(aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)
@_rule_of(aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
@_rule_of(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)
def _pooling(operation: Operation) -> Iterator[Factor]:
    return _all_but(operation, [-2, -1])

"""How the ops that PyTorch runs for us are cut: their factors, and the pieces that take more than the same call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import SUM
from meshfuse.graph.factors import Factor, Operation, spelled
from meshfuse.graph.ir import Node
from meshfuse.graph.ops.call import FACTOR_RULES, MULTIPLICATION_RULES, PIECE_RULES, Call, Operand, aten
from meshfuse.graph.pieces import Pieces
from meshfuse.graph.symbolic import Size, product

_Rule = TypeVar("_Rule")


def _in_table(table: dict[Any, _Rule], *targets: Any) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _by_name(
    call: Call, operation: Operation, operands: dict[str, str], results: Sequence[str], summed: str, addend: str = ""
) -> Iterator[Factor]:
    """`spelled`, with the operands named as in the op's schema."""
    given = {name: value.position for name, value in call.arguments.items() if isinstance(value, Operand)}
    by_number = {number: operands.get(name, "") for name, number in given.items()}
    spellings = [by_number.get(number, "") for number in range(len(operation.operands))]
    return spelled(operation, spellings, results, summed, given.get(addend))


# By the ranks of its operands. The dim that the offsets run along cannot be cut.
_GROUPED_SPELLINGS = {
    (2, 3): ("_k", "_kn", "_n"),
    (3, 2): ("_mk", "k_", "m_"),
    (2, 2): ("m_", "_n", "_mn"),
    (3, 3): ("gmk", "gkn", "gmn"),
}


@_in_table(FACTOR_RULES, aten._grouped_mm.default)
def _grouped_matmul(call: Call, operation: Operation) -> Iterator[Factor]:
    left, right = operation.operands[:2]
    first, second, result = _GROUPED_SPELLINGS[len(left.shape), len(right.shape)]
    for factor in _by_name(call, operation, {"self": first, "mat2": second}, [result], "k"):
        is_a_batch = factor.operands[:2] == ((0,), (0,)) and len(left.shape) == 3
        yield factor if is_a_batch else replace(factor, granule=16 // left.dtype.itemsize)  # it needs aligned rows


@_in_table(FACTOR_RULES, aten.convolution.default, aten.convolution_backward.default)
def _convolution(call: Call, operation: Operation) -> Iterator[Factor]:
    arguments = call.arguments
    space = "_" * (len(operation.operands[arguments["weight"].position].shape) - 2)
    i, o = "io" if arguments["groups"] == 1 else "__"
    x, y, weight = f"n{i}{space}", f"n{o}{space}", (i + o if arguments["transposed"] else o + i) + space
    if "grad_output" not in arguments:
        yield from _by_name(call, operation, {"input": x, "weight": weight, "bias": o}, [y], summed="i", addend="bias")
    else:
        yield from _by_name(
            call, operation, {"grad_output": y, "input": x, "weight": weight}, [x, weight, o], summed="no"
        )


@_in_table(MULTIPLICATION_RULES, aten._grouped_mm.default)
def _multiplications_of_groups(call: Call, operation: Operation) -> Size:
    left, right = operation.operands[:2]
    return product(left.shape[-2:] if len(right.shape) == 2 else left.shape) * right.shape[-1]


@_in_table(MULTIPLICATION_RULES, aten.convolution.default, aten.convolution_backward.default)
def _multiplications_of_convolution(call: Call, operation: Operation) -> Size:
    arguments = call.arguments
    x, weight = (operation.operands[arguments[name].position] for name in ("input", "weight"))
    is_backward = "grad_output" in arguments
    y = operation.operands[0] if is_backward else operation.results[0]
    once = (x if arguments["transposed"] else y).numel * product(weight.shape[1:])
    return once * sum(arguments["output_mask"][:2]) if is_backward else once


def _all_but(operation: Operation, whole: Sequence[int]) -> Iterator[Factor]:
    """For an op on tensors of one rank, which works along some dims and treats the others as a batch."""
    tensors = operation.operands + operation.results
    if any(node.type is None for node in tensors) or len({len(node.shape) for node in tensors}) > 1:
        return
    rank = len(tensors[0].shape)
    for dim in range(rank):
        if dim not in whole and dim - rank not in whole and len({node.shape[dim] for node in tensors}) == 1:
            yield Factor(((dim,),) * len(operation.operands), ((dim,),) * len(operation.results))


@_in_table(FACTOR_RULES, aten.sort.default, aten.sort.stable, aten.topk.default)
def _along_one_dim(call: Call, operation: Operation) -> Iterator[Factor]:
    return _all_but(operation, [call.arguments["dim"]])


@_in_table(PIECE_RULES, aten.convolution.default)
def _convolution_piece(call: Call, pieces: Pieces) -> list[Node] | None:
    """With no input channels it still has its bias."""
    (type,) = pieces.types
    assert type is not None
    if not pieces.is_empty or 0 in type.shape or len(pieces.operands) < 3:
        return None
    bias = Tensor(pieces.builder, pieces.operands[2])
    return [bias.reshape(bias.shape + (1,) * (len(type.shape) - 2)).expand(type.shape).stored().node]


@_in_table(PIECE_RULES, aten.convolution_backward.default)
def _convolution_backward_piece(call: Call, pieces: Pieces) -> list[Node] | None:
    """The call is told the shape of the bias's piece. With no input channels the bias still has its gradient."""
    grad, bias_type = Tensor(pieces.builder, pieces.operands[0]), pieces.types[2]
    if not pieces.is_empty:
        bias_shape = call.args[3] and [grad.shape[1]]
        return pieces.computed_by(replace(call, args=(*call.args[:3], bias_shape, *call.args[4:])))
    if bias_type is None or 0 in bias_type.shape:
        return None
    return [*pieces.zeros()[:2], bias_gradient(grad).to(bias_type.dtype).stored().node]


def bias_gradient(grad: Tensor) -> Tensor:
    """Of a convolution whose result has this gradient, in its accumulation type."""
    return grad.widened().reduce(SUM, [0, *range(2, grad.rank)]).reshape((grad.shape[1],))

"""Matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshfuse.graph.arithmetic import Number
from meshfuse.graph.factors import Factor, Operation, spelled
from meshfuse.graph.ir import Cost, Node, Role
from meshfuse.graph.ops.call import Call, Operand, RunByPyTorch, aten
from meshfuse.graph.pieces import Pieces
from meshfuse.graph.symbolic import Size, hint

# By the ranks of the two matrices: their letters and the result's, the library's op, and its op with an addend.
_FORMS = {
    (1, 1): (("k", "k", ""), aten.dot, None),
    (2, 1): (("mk", "k", "m"), aten.mv, aten.addmv),
    (2, 2): (("mk", "kn", "mn"), aten.mm, aten.addmm),
    (3, 3): (("bmk", "bkn", "bmn"), aten.bmm, aten.baddbmm),
}
WIDENING_DEVICES = {"cuda"}


@dataclass(frozen=True)
class Matmul(RunByPyTorch):
    """Of (left, right), their product. Of (addend, left, right), beta * addend + alpha * product, rounded once."""

    alpha: Number = 1
    beta: Number | Size = 1  # a size is 0 or 1. Where it is 0 the addend may hold anything.
    result_dtype: torch.dtype | None = None  # if it is wider than the operands'

    role = Role.LIBRARY

    @property
    def is_scaled(self) -> bool:
        return (self.alpha, self.beta) != (1, 1)

    def as_call(self, operands: Sequence[Node]) -> Call:
        """Its result is fresh, and it takes `out=`."""
        _, plain, with_addend = _form(operands)
        packet = plain if len(operands) == 2 else with_addend
        args = tuple(map(Operand, range(len(operands))))
        kwargs = {"alpha": self.alpha, "beta": self.beta} if self.is_scaled else {}
        if self.result_dtype:
            return Call(packet.dtype, (*args, self.result_dtype), kwargs, role=self.role, has_dense_results=True)
        return Call(packet.default, args, kwargs, role=self.role, has_dense_results=True)

    def factors(self, operation: Operation) -> Iterator[Factor]:
        (left, right, result), _, _ = _form(operation.operands)
        if len(operation.operands) == 2:
            return spelled(operation, [left, right], [result], summed="k")
        return spelled(operation, [result, left, right], [result], summed="k", addend=0)

    def for_piece(self, pieces: Pieces) -> list[Node]:
        # The library takes empty matrices when there is still an addend to add.
        return pieces.computed_by(self) if len(pieces.operands) == 3 else super().for_piece(pieces)

    def cost(self, operation: Operation) -> Cost:
        left, right = operation.operands[-2:]
        columns = right.shape[-1] if len(right.shape) > 1 else 1
        return replace(super().cost(operation), multiplications=hint(left.numel * columns))

    def __str__(self) -> str:
        return "matmul"


def _form(operands: Sequence[Node]) -> tuple[tuple[str, str, str], Any, Any]:
    return _FORMS[len(operands[-2].shape), len(operands[-1].shape)]


def widens_as_it_multiplies(device: torch.device) -> bool:
    """Whether the library there takes a `result_dtype`. Elsewhere the operands must be widened first."""
    return device.type in WIDENING_DEVICES


def is_matmul(node: Node) -> bool:
    return isinstance(node.op, Matmul)

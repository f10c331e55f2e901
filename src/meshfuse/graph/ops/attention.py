"""Scaled dot-product attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from meshfuse.graph.combiners import SUM
from meshfuse.graph.factors import Dims, Factor, Operation
from meshfuse.graph.ir import Cost, Node, Role
from meshfuse.graph.ops.call import Call, Operand, RunByPyTorch
from meshfuse.graph.ops.query_pieces import attend_for_queries, cuts_queries, gradients_for_queries, query_factor
from meshfuse.graph.pieces import Pieces
from meshfuse.graph.symbolic import hint, product


@dataclass(frozen=True, eq=False)
class Attention(RunByPyTorch):
    """Attention on tensors of (batch, heads, tokens, features), or its gradient.

    It keeps the call of the kernel that PyTorch chose, because each kernel leaves its own kind of statistics for
    backward. With dropout, each piece of it draws for itself.
    """

    call: Call
    is_backward: bool

    role = Role.LIBRARY

    @property
    def has_dropout(self) -> bool:
        return bool(self.call.arguments["dropout_p"])

    @property
    def is_causal(self) -> bool:
        return bool(self.call.arguments["is_causal"])

    def operand(self, operands: Sequence[Node], *names: str) -> Node | None:
        """The tensor that was passed under one of these names."""
        given = (self.call.arguments.get(name) for name in names)
        return next((operands[each.position] for each in given if isinstance(each, Operand)), None)

    def as_call(self, operands: Sequence[Node]) -> Call:
        return self.call

    def factors(self, operation: Operation) -> Iterator[Factor]:
        """Whatever has three dims or more starts with batch and heads. Grouped keys span the heads' outer part."""
        combiner = SUM if self.is_backward else None  # the gradient of what was broadcast

        def spans(nodes: Sequence[Node], dim: int) -> tuple[Dims, ...]:
            return tuple((dim,) if x.type and len(x.shape) >= 3 and x.shape[dim] != 1 else () for x in nodes)

        for dim in (0, 1):
            in_results = spans(operation.results, dim)
            sums = [x for x, span in zip(operation.results, in_results) if combiner and x.type and not span]
            # Terms may not be rounded to float16, and these kernels have no wider result.
            if not any(result.dtype == torch.float16 for result in sums):
                yield Factor(spans(operation.operands, dim), in_results, combiner)
        yield from query_factor(self.call, operation, self.is_backward)

    def for_piece(self, pieces: Pieces) -> list[Node]:
        if pieces.is_empty or not cuts_queries(pieces.results[0]):
            return super().for_piece(pieces)
        for_queries = gradients_for_queries if self.is_backward else attend_for_queries
        return for_queries(pieces, self.call, lambda call: replace(self, call=call))

    def cost(self, operation: Operation) -> Cost:
        query, value = (self.operand(operation.operands, name) for name in ("query", "value"))
        assert query and value
        scores = product(query.shape[:-1]) * value.shape[-2]
        if self.is_causal and query.shape[-2] == value.shape[-2]:
            scores //= 2
        # Backward makes the scores again, and then the gradients of the query, the keys, the weights and the values.
        over_keys, over_values = (3, 2) if self.is_backward else (1, 1)
        multiplications = scores * (over_keys * query.shape[-1] + over_values * value.shape[-1])
        return replace(super().cost(operation), multiplications=hint(multiplications))

    def __str__(self) -> str:
        return "attention_backward" if self.is_backward else "attention"

"""Calls into PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from meshfuse.graph.factors import Factor, Operation
from meshfuse.graph.ir import Compound, Cost, Node, Role
from meshfuse.graph.pieces import Pieces
from meshfuse.graph.symbolic import Expr, Size, hint
from meshfuse.support.concurrency import cached_property

if TYPE_CHECKING:
    from meshfuse.graph.interpret import Interpreter

aten = torch.ops.aten

#: By a call's target. library.py fills them.
FACTOR_RULES: dict[Any, Callable[[Call, Operation], Iterator[Factor]]] = {}
PIECE_RULES: dict[Any, Callable[[Call, Pieces], list[Node] | None]] = {}  # None where there is nothing special to do
MULTIPLICATION_RULES: dict[Any, Callable[[Call, Operation], Size]] = {}


@dataclass(frozen=True)
class Operand:
    """Stands for a node's input in the arguments of a `Call`."""

    position: int


class RunByPyTorch(Compound):
    """An op that one call into PyTorch can carry out."""

    def as_call(self, operands: Sequence[Node]) -> Call:
        raise NotImplementedError

    def reference(self, operation: Operation, values: Sequence[Any], interpreter: Interpreter) -> Any:
        def resolved(argument: Any) -> Any:
            if isinstance(argument, Operand):
                return values[argument.position]
            return interpreter.size(argument) if isinstance(argument, Expr) else argument

        call = self.as_call(operation.operands)
        args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), resolved)
        return call.target(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Call(RunByPyTorch):
    """An op that the compiler does not see into."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    aliases: bool = False
    mutates: bool = False
    role: Role = Role.FALLBACK
    has_dense_results: bool = False  # they are sure to be row-major, so their strides need no check

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Those of an ATen op, by name."""
        defaults = {argument.name: argument.default_value for argument in self.target._schema.arguments}
        return {**defaults, **dict(zip(defaults, self.args)), **self.kwargs}

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.target, "tags", ())

    def with_arguments(self, **changes: Any) -> Call:
        """Of an ATen op. A name that its schema lacks is ignored."""
        schema, given = self.target._schema.arguments, self.arguments | changes
        args = tuple(given[argument.name] for argument in schema if not argument.kwarg_only)
        return replace(self, args=args, kwargs={each.name: given[each.name] for each in schema if each.kwarg_only})

    def as_call(self, operands: Sequence[Node]) -> Call:
        return self

    def factors(self, operation: Operation) -> Iterator[Factor]:
        if self.target in FACTOR_RULES:
            yield from FACTOR_RULES[self.target](self, operation)
        elif torch.Tag.pointwise in getattr(self.target, "tags", ()) and not self.is_random:
            yield from _broadcasting(operation)

    def for_piece(self, pieces: Pieces) -> list[Node]:
        special = PIECE_RULES[self.target](self, pieces) if self.target in PIECE_RULES else None
        return special or super().for_piece(pieces)

    def cost(self, operation: Operation) -> Cost:
        rule = MULTIPLICATION_RULES.get(self.target)
        return replace(super().cost(operation), multiplications=hint(rule(self, operation)) if rule else 0)

    def __str__(self) -> str:
        return f"call {getattr(self.target, '__name__', self.target)}"


def _broadcasting(operation: Operation) -> Iterator[Factor]:
    tensors = operation.operands + operation.results
    # Resharding a piece takes kernels, and none takes complex numbers.
    if any(node.type is None or node.dtype.is_complex for node in tensors):
        return
    for dim in range(-len(operation.results[0].shape), 0):
        spans = [(len(x.shape) + dim,) if len(x.shape) + dim >= 0 and x.shape[dim] != 1 else () for x in tensors]
        yield Factor(tuple(spans[: len(operation.operands)]), tuple(spans[len(operation.operands) :]))

"""What `definition()` and `uses()` return: the ops between tensors, and the transforms between axes.

A schedule adds and rewires these. It leaves the steps alone, and only the steps are computed.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from meshfuse.nvfuser.enums import LoadStoreOpType

if TYPE_CHECKING:
    from meshfuse.nvfuser.axes import IterDomain
    from meshfuse.nvfuser.values import Step, TensorView


class Expr:
    def __init__(self, name: str, operands: Iterable[Any], results: Iterable[Any], step: Step | None = None) -> None:
        self.name, self.operands, self.results, self.step = name, list(operands), list(results), step
        for result in self.results:
            result.made_by = self

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.results))} = {self.name}({', '.join(map(repr, self.operands))})"

    def input(self, index: int) -> Any:
        return self.operands[index]

    def output(self, index: int) -> Any:
        return self.results[index]

    def inputs(self) -> list[Any]:
        return list(self.operands)

    def outputs(self) -> list[Any]:
        return list(self.results)

    def replace(self, old: TensorView, new: TensorView) -> None:
        """Puts `new` wherever `old` is an operand or a result."""
        self.operands = [new if operand is old else operand for operand in self.operands]
        if old in self.results:
            self.results[self.results.index(old)], new.made_by = new, self


class BroadcastOp(Expr):
    """Adds axes of extent 1."""


class SqueezeOp(Expr):
    """Drops axes of extent 1."""


class ReshapeOp(Expr):
    """Merges and splits its result's root axes into its logical ones."""


class LoadStoreOp(Expr):
    """A copy."""

    op_type = LoadStoreOpType.set


_CLASSES: dict[str, type[Expr]] = {
    **dict.fromkeys(("broadcast", "broadcast_in_dim"), BroadcastOp),
    **dict.fromkeys(("set", "segment_set", "permute", "stride_order"), LoadStoreOp),
    "squeeze": SqueezeOp,
    "reshape": ReshapeOp,
}


def expr_of(step: Step) -> Expr:
    return _CLASSES.get(step.name, Expr)(step.name, step.inputs(), step.results, step)


class Transform(Expr):
    """Makes axes out of axes of the same tensor."""

    def __init__(self, name: str, operands: Iterable[IterDomain], results: Iterable[IterDomain]) -> None:
        super().__init__(name, operands, results)
        for operand in self.operands:
            operand.used_by = self

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two transforms that do the same to their operands."""
        return (self.name,)

    def between(self, operands: Iterable[IterDomain], results: Iterable[IterDomain]) -> None:
        """Records the same transform between other axes."""
        Transform.__init__(copy.copy(self), self.name, operands, results)

    def extents(self, *operands: int) -> tuple[int, ...]:
        """Of the results."""
        return operands


class Split(Transform):
    def __init__(self, whole: IterDomain, parts: Iterable[IterDomain], factor: int, is_inner: bool) -> None:
        """`is_inner` says whether `factor` is the inner part's extent, or the outer's."""
        super().__init__("split", [whole], parts)
        self.factor, self.is_inner = factor, is_inner

    @property
    def signature(self) -> tuple[Any, ...]:
        return self.name, self.factor, self.is_inner

    def extents(self, *operands: int) -> tuple[int, ...]:
        rest = -(-operands[0] // self.factor)
        return (rest, self.factor) if self.is_inner else (self.factor, rest)

    def outer(self) -> IterDomain:
        return self.results[0]

    def inner(self) -> IterDomain:
        return self.results[1]


class Merge(Transform):
    def __init__(self, outer: IterDomain, inner: IterDomain, merged: IterDomain) -> None:
        super().__init__("merge", [outer, inner], [merged])

    def extents(self, *operands: int) -> tuple[int, ...]:
        return (operands[0] * operands[1],)

    def outer(self) -> IterDomain:
        return self.operands[0]

    def inner(self) -> IterDomain:
        return self.operands[1]

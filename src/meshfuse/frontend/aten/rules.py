"""The table of ATen ops that we generate, and what their rules have in common.

A rule takes a `Site` and the op's arguments, with tensors as graph `Tensor`s and SymInts as sizes. It computes in
whatever dtype suits it: its result is then cast to eager's dtype, so that every op rounds once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from meshfuse.frontend.aten.dtypes import ORDINARY, STORABLE, Dtypes, promoted
from meshfuse.frontend.torch_internals import HigherOrderOperator, OpOverload
from meshfuse.graph.arithmetic import HALF_DTYPES, Number, compute_dtype
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Shape, TensorType
from meshfuse.graph.symbolic import Expr, Size

aten = torch.ops.aten
Operand = Tensor | Expr | Number
CPU = torch.device("cpu")


class HostNumber(Tensor):
    """A Python number that is known at run time. It promotes as a number does, not as a 0-dim tensor."""

    __slots__ = ()


@dataclass(frozen=True)
class Site:
    """One op being lowered."""

    builder: Builder
    results: Sequence[TensorType | None]  # what eager returns
    draw_seed: Callable[[torch.device], Tensor]
    examples: Sequence[Any]  # its positional arguments, with fake tensors that have eager's strides

    @property
    def type(self) -> TensorType:
        return next(result for result in self.results if result is not None)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def on_cuda(self) -> bool:
        return self.type.device.type == "cuda"

    @property
    def wide_dtype(self) -> torch.dtype:
        return compute_dtype(self.dtype)

    @property
    def may_approximate(self) -> bool:
        """Whether rounding to the result's dtype hides the error of the rough primitives."""
        return self.dtype in HALF_DTYPES

    def as_tensor(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        if isinstance(operand, Tensor):
            return operand.to(dtype)
        if isinstance(operand, Expr):
            return self.builder.iota(operand, (), self.type.device).to(dtype)
        return self.builder.full(operand, TensorType((), dtype, self.type.device))

    def wide(self, operand: Operand) -> Tensor:
        """A tensor is promoted to the result's dtype and then widened. A number is never rounded to 16 bits."""
        if isinstance(operand, Tensor) and not is_number(operand) and not (self.on_cuda and is_on_host(operand)):
            operand = operand.to(self.dtype)
        return self.as_tensor(operand, self.wide_dtype)

    def iota(self, value: Size, shape: Shape) -> Tensor:
        return self.builder.iota(value, shape, self.type.device)


def is_number(operand: Operand) -> bool:
    return isinstance(operand, HostNumber) or not isinstance(operand, Tensor)


def is_on_host(operand: Operand) -> bool:
    return not isinstance(operand, Tensor) or (operand.rank == 0 and operand.device == CPU)


def common_dtype(*operands: Operand) -> torch.dtype:
    """Eager's promotion: a 0-dim tensor, and after it a number, counts only if it is of a higher category."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor) and not is_number(operand)]
    with_dims = [tensor.dtype for tensor in tensors if tensor.rank > 0]
    without_dims = [tensor.dtype for tensor in tensors if tensor.rank == 0]
    numbers = [_dtype_of_number(operand) for operand in operands if is_number(operand)]
    return promoted([with_dims, without_dims, numbers])


def _dtype_of_number(number: Operand) -> torch.dtype:
    if isinstance(number, Tensor):
        return torch.get_default_dtype() if number.dtype.is_floating_point else number.dtype
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def wrap_dims(dims: int | Iterable[int] | None, rank: int) -> list[int]:
    """None, or none, means all."""
    if rank == 0:
        return []
    listed = [dims] if isinstance(dims, int) else list(dims or range(rank))
    return sorted(dim % rank for dim in listed)


@dataclass(frozen=True)
class Rule:
    """Where a rule does not apply, PyTorch runs the op. That is also how a bad argument gets eager's own error."""

    lower: Callable[..., Any]
    applies: Callable[..., bool] | None  # given the op's arguments, with fake tensors; None means always
    dtypes: Dtypes  # of its first result; its other tensors may also be of any ordinary dtype
    is_view: bool
    converts_numbers: bool  # eager casts its Scalar arguments to the result's dtype, and raises if one overflows
    reveals_its_size: bool  # the size of its result depends on data, and the rule has the host read it


RULES: dict[OpOverload | HigherOrderOperator, Rule] = {}
Lowering = TypeVar("Lowering", bound=Callable[..., Any])


def lowers(
    *ops: Any,
    when: Callable[..., bool] | None = None,
    dtypes: Dtypes = ORDINARY,
    is_view: bool = False,
    converts_numbers: bool = False,
    reveals_its_size: bool = False,
) -> Callable[[Lowering], Lowering]:
    """Register a rule for some overloads, or for all the functional overloads of a packet."""

    def register(lower: Lowering) -> Lowering:
        for op in ops:
            for overload in [op] if isinstance(op, OpOverload | HigherOrderOperator) else _functional_overloads(op):
                RULES[overload] = Rule(
                    lower, when, STORABLE if is_view else dtypes, is_view, converts_numbers, reveals_its_size
                )
        return lower

    return register


def known_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """For `when`: whether two fake shapes are equal, as far as tracing has proved."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right))


def known_to_broadcast(shape: Sequence[Any], to: Sequence[Any]) -> bool:
    """For `when`: whether a fake shape, less any leading ones, expands to another."""
    padded = [1] * (len(shape) - len(to)) + list(to)
    return all(known_equal([a], [1]) or known_equal([a], [b]) for a, b in zip(reversed(shape), reversed(padded)))


def _functional_overloads(packet: Any) -> list[OpOverload]:
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [
        overload
        for overload in overloads
        if not overload._schema.is_mutable and any("Tensor" in str(result.type) for result in overload._schema.returns)
    ]

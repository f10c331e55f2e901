"""The values of a definition, and the steps that compute them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, carried
from meshfuse.nvfuser.domains import TensorDomain
from meshfuse.nvfuser.dtypes import Number, cpp_name
from meshfuse.nvfuser.enums import DATA_TYPES, CacheOp, DataType, LoadStoreOpType, MemoryType, ParallelType
from meshfuse.nvfuser.exprs import Expr
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.scheduling import inlining, stages

if TYPE_CHECKING:
    from meshfuse.nvfuser.fusion import Fusion

_VIEWS = frozenset(
    {"set", "segment_set", "permute", "reshape", "squeeze", "broadcast", "broadcast_in_dim", "expand", "slice"}
)


@dataclass(eq=False)
class Step:
    """One call of `fd.ops`."""

    name: str
    operands: Sequence[Any]  # printed by position
    keywords: dict[str, Any]
    compute: Callable[..., Any]  # in PyTorch, from the operands and then the keywords' values, all by position
    numbers: Sequence[Val | None] = ()  # the scalars that `compute` needs as Python numbers, such as sizes
    summed: Sequence[int] = ()  # the axes of the first operand along which rounding errors add up
    absent_results: int = 0  # how many Nones the op returns after its results
    results: list[Val] = field(default_factory=list)

    @property
    def arguments(self) -> list[Any]:
        return [*self.operands, *self.keywords.values()]

    @property
    def is_view(self) -> bool:
        """Whether its result may share its operand's memory."""
        return self.name in _VIEWS

    def inputs(self) -> Iterator[Val]:
        for argument in self.arguments:
            yield from (x for x in (argument if isinstance(argument, list) else [argument]) if isinstance(x, Val))


class Val:
    def __init__(self, fusion: Fusion, dtype: torch.dtype, name: str) -> None:
        self.fusion = fusion
        self.torch_dtype = dtype
        self.name = name
        self.step: Step | None = None  # None for an input or a constant
        self.made_by: Expr | None = None
        self.index = len(fusion.values)
        fusion.values.append(self)

    def dtype(self) -> DataType:
        return DATA_TYPES[self.torch_dtype]

    def definition(self) -> Expr | None:
        return self.made_by

    def uses(self) -> list[Expr]:
        return [expr for expr in self.fusion.exprs() if self in expr.operands]

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_scalar(self) -> bool:
        return isinstance(self, Scalar)

    def is_symbolic(self) -> bool:
        return True


class Scalar(Val):
    def __init__(self, fusion: Fusion, dtype: torch.dtype, known: Number | None = None) -> None:
        super().__init__(fusion, dtype, f"c{fusion.next_number('scalar')}")
        self.known = known  # the value of a constant, or of a static size

    def __repr__(self) -> str:
        return self.name if self.known is None else repr(self.known)

    def is_symbolic(self) -> bool:
        return self.known is None

    def is_constant(self) -> bool:
        return self.known is not None and self.step is None


class TensorView(Val):
    def __init__(self, fusion: Fusion, dtype: torch.dtype, domain: Sequence[IterDomain], label: str = "") -> None:
        """An axis in `domain` that belongs to an operand is carried over from it. Without a label, it is numbered."""
        self.label = label or str(fusion.next_number("tensor"))
        super().__init__(fusion, dtype, f"tv{self.label}")
        self.domains = TensorDomain(self, [carried(axis) if hasattr(axis, "owner") else axis for axis in domain])
        self.positions = [place for place, axis in enumerate(domain) if not axis.is_reduction()]  # of `axes`, at first
        self.axes = [self.domains.logical[place] for place in self.positions]  # one for each dimension of the data
        self.mesh: DeviceMesh | None = None
        self.memory_order: list[int] | None = None  # of `axes`, outermost first, if the definition asks for one
        self.memory_type = MemoryType.local  # unless it is an input or an output

    def __repr__(self) -> str:
        return f"T{self.label}_{self.get_memory_type().name[0]}_{cpp_name(self.torch_dtype)}{self.domains.loop}"

    def companion(self, domain: Sequence[IterDomain], suffix: str = "") -> TensorView:
        """A tensor that exists only in the schedule, and stands for this one at another stage."""
        return TensorView(self.fusion, self.torch_dtype, domain, suffix and self.label + suffix)

    def producers(self) -> list[TensorView]:
        operands = self.made_by.operands if self.made_by else ()
        return list(dict.fromkeys(operand for operand in operands if isinstance(operand, TensorView)))

    # Shapes

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def size(self, dim: int) -> Scalar:
        dim = arguments.axis("size", self.name, dim, self.ndim)
        step = Step("size", [self], {"dim": dim}, lambda x, dim: x.size(dim))
        return self.fusion.record(step, Scalar(self.fusion, torch.int64, self.axes[dim].size))

    def shape(self) -> list[Scalar]:
        return [self.size(dim) for dim in range(self.ndim)]

    def has_root(self) -> bool:
        return self.domains.root != self.domains.logical

    def get_root_domain(self) -> list[IterDomain]:
        return list(self.domains.root)

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self.domains.logical)

    # The loop domain, whose positions shift with each split and include the reduced axes

    def axis(self, index: int) -> IterDomain:
        return self.domains.axis(index)

    def num_dims(self) -> int:
        return len(self.domains.loop)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self.domains.loop)

    domain = get_loop_domain

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        self.domains.split(axis, factor, inner_split)
        return self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=True)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> TensorView:
        """With one axis, merges it with the next."""
        self.domains.merge(axis_o, axis_o + 1 if axis_i is None else axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int] | Sequence[int]) -> TensorView:
        """The axes that are not named keep their order."""
        self.domains.reorder(old2new if isinstance(old2new, Mapping) else dict(enumerate(old2new)))
        return self

    def swizzle(self, x: int, y: int) -> TensorView:
        self.domains.swizzle(x, y)
        return self

    def swizzle1d(self, axis: int, parallel_type: ParallelType) -> TensorView:
        """It only orders a stream's chunks, which is the compiler's choice here."""
        self.axis(axis)
        return self

    def inline_at(self, pos: int, best_effort: bool = False) -> None:
        inlining.inline_tensor(self, pos, best_effort)

    # New tensors beside this one

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """Returns the partial result, which reduces `axes` and leaves the other reduced axes to this tensor."""
        return stages.rfactor(self, axes)

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        return stages.cache_before(self, op_type)

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
    ) -> TensorView:
        return stages.cache_after(self, op_type, cache_op)

    def cache_fork(self) -> TensorView:
        return stages.cache_fork(self)

    # Where the data lives

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"set_device_mesh() of {self.name} takes a multidevice.DeviceMesh, not {mesh!r}")
        self.fusion.require_open()
        self.mesh = mesh

    def has_device_mesh(self) -> bool:
        return self.mesh is not None

    def get_device_mesh(self) -> DeviceMesh | None:
        return self.mesh

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool | Sequence[bool | None] = True
    ) -> None:
        """Orders the data's dimensions in memory, if this is an output."""
        self.fusion.require_open()
        original = next((output for output, fork in self.fusion.forks.items() if fork is self), self)
        original.memory_order = self.domains.in_memory_order(list(new_allocation_domain))

    def get_memory_type(self) -> MemoryType:
        return MemoryType.global_ if self.fusion.is_input_or_output(self) else self.memory_type

    def set_memory_type(self, memory_type: MemoryType) -> None:
        if not isinstance(memory_type, MemoryType):
            raise TypeError(f"set_memory_type() of {self.name} takes a MemoryType, not {memory_type!r}")
        if memory_type not in (MemoryType.global_, MemoryType.symmetric):  # which is for a transport to choose
            if self.fusion.is_input_or_output(self):
                raise RuntimeError(
                    f"Tried to set an input or output to the fusion to a non-global memory type: {self.name}. "
                    "Give it to the result of `cache_after` or `cache_before` instead."
                )
            self.fusion.begin_hand_scheduling()
        self.memory_type = memory_type

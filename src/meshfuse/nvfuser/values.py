"""The values of a definition, and the steps that compute them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, Kind, carried
from meshfuse.nvfuser.dtypes import Number, cpp_name
from meshfuse.nvfuser.enums import DATA_TYPES, DataType, MemoryType, ParallelType
from meshfuse.nvfuser.left_out import schedules_by_hand
from meshfuse.nvfuser.mesh import DeviceMesh

if TYPE_CHECKING:
    from meshfuse.nvfuser.fusion import Fusion

_HAND_SCHEDULING = {"cache_after", "cache_before", "cache_fork", "inline_at", "merge", "swizzle", "unswitch"}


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

    def inputs(self) -> Iterator[Val]:
        for argument in self.arguments:
            yield from (x for x in (argument if isinstance(argument, list) else [argument]) if isinstance(x, Val))


class Val:
    def __init__(self, fusion: Fusion, dtype: torch.dtype, name: str) -> None:
        self.fusion = fusion
        self.torch_dtype = dtype
        self.name = name
        self.step: Step | None = None  # None for an input or a constant
        self.index = len(fusion.values)
        fusion.values.append(self)

    def dtype(self) -> DataType:
        return DATA_TYPES[self.torch_dtype]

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
    def __init__(self, fusion: Fusion, dtype: torch.dtype, domain: Sequence[IterDomain]) -> None:
        """An axis in `domain` that belongs to an operand is carried over from it."""
        self.number = fusion.next_number("tensor")
        super().__init__(fusion, dtype, f"tv{self.number}")
        self._logical = [self._adopt(carried(axis) if hasattr(axis, "owner") else axis) for axis in domain]
        self._loop = list(self._logical)
        self.axes = [axis for axis in self._logical if not axis.is_reduction()]  # one for each dimension of the data
        self.mesh: DeviceMesh | None = None
        self.memory_order: list[int] | None = None  # of `axes`, outermost first, if the definition asks for one
        self.annotations: list[tuple[str, tuple[Any, ...]]] = []  # the methods called on it, to be printed

    def _adopt(self, axis: IterDomain) -> IterDomain:
        axis.owner, axis.number = self, self.fusion.next_number("axis")
        return axis

    def __repr__(self) -> str:
        is_global = self.step is None or any(output.value is self for output in self.fusion.results)
        return f"T{self.number}_{'g' if is_global else 'l'}_{cpp_name(self.torch_dtype)}{self._loop}"

    def __getattr__(self, name: str) -> Any:
        if name in _HAND_SCHEDULING:
            raise schedules_by_hand(f"TensorView.{name}")
        raise AttributeError(f"a TensorView has no attribute {name!r}")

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

    # The loop domain, whose positions shift with each split and include the reduced axes

    def axis(self, index: int) -> IterDomain:
        return self._loop[arguments.axis("axis", self.name, index, len(self._loop))]

    def position_of(self, axis: IterDomain) -> int:
        if axis not in self._loop:
            raise RuntimeError(f"axis {axis} is not in the loop domain of {self.name}, which is {self._loop}")
        return self._loop.index(axis)

    def num_dims(self) -> int:
        return len(self._loop)

    def domain(self) -> list[IterDomain]:
        return list(self._loop)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self._loop)

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._logical)

    def annotate(self, method: str, *operands: Any) -> None:
        self.fusion.require_open()
        self.annotations.append((method, operands))

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        whole, factor = self.axis(axis), arguments.integer("split", "factor", factor)
        if factor < 1:
            raise RuntimeError(f"cannot split axis {axis} of {self.name} by {factor}: the factor must be positive")
        if whole.parallel_type is not ParallelType.serial:
            raise RuntimeError(f"cannot split axis {axis} of {self.name}, which is already on {whole.parallel_type}")
        position = self.position_of(whole)
        self.annotate("inner_split" if inner_split else "outer_split", position, factor)
        parts = whole.split(factor, inner_split)
        self._loop[position : position + 1] = [self._adopt(parts.outer), self._adopt(parts.inner)]
        return self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=True)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def reorder(self, old2new: Mapping[int, int] | Sequence[int]) -> TensorView:
        """The axes that are not named keep their order."""
        pairs = old2new.items() if isinstance(old2new, Mapping) else enumerate(old2new)
        moves = {self.position_of(self.axis(old)): self.position_of(self.axis(new)) for old, new in pairs}
        moved = {new: self._loop[old] for old, new in moves.items()}
        if len(moved) < len(old2new):
            raise RuntimeError(f"reorder() of {self.name} names a position twice: {old2new}")
        self.annotate("reorder", moves)
        others = (axis for axis in self._loop if axis not in moved.values())
        self._loop = [moved.get(position) or next(others) for position in range(len(self._loop))]
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """The compiler always reduces locally first, so the partial result may be annotated but is never computed."""
        chosen = [self.axis(index) for index in axes]
        if not all(axis.is_reduction() for axis in chosen):
            raise RuntimeError(f"rfactor() of {self.name} takes reduced axes, but {list(axes)} are {chosen}")
        self.annotate("rfactor", list(axes))
        partial = [IterDomain(axis.size, Kind.REDUCTION if axis in chosen else Kind.ITERATION) for axis in self._loop]
        self._loop = [axis for axis in self._loop if axis not in chosen]
        return TensorView(self.fusion, self.torch_dtype, partial)

    def swizzle1d(self, axis: int, parallel_type: ParallelType) -> TensorView:
        """It only orders a stream's chunks, which is the compiler's choice here."""
        self.annotate("swizzle1d", self.position_of(self.axis(axis)), parallel_type)
        return self

    # Where the data lives

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"set_device_mesh() of {self.name} takes a multidevice.DeviceMesh, not {mesh!r}")
        self.annotate("set_device_mesh", mesh)
        self.mesh = mesh

    def has_device_mesh(self) -> bool:
        return self.mesh is not None

    def get_device_mesh(self) -> DeviceMesh | None:
        return self.mesh

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool | Sequence[bool | None] = True
    ) -> None:
        """Orders the logical axes in memory, each by its innermost part: strides cannot tear an axis apart."""
        listed = list(new_allocation_domain)
        if strangers := [axis for axis in listed if getattr(axis, "owner", None) is not self]:
            raise RuntimeError(f"set_allocation_domain() of {self.name} was given {strangers}, which are not its axes")
        places = {}
        for dim, axis in enumerate(self.axes):
            leaves = list(axis.leaves())
            if not (found := [place for place, part in enumerate(listed) if leaves[-1] in part.leaves()]):
                raise RuntimeError(f"set_allocation_domain() of {self.name} leaves out its axis {leaves[-1]}")
            places[dim] = found[0]
        loop_axes = [leaf for part in listed for leaf in part.leaves() if leaf in self._loop]
        self.annotate("set_allocation_domain", [AxisAt(self, self.position_of(axis)) for axis in loop_axes], True)
        self.memory_order = sorted(places, key=places.__getitem__)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        """Symmetric memory is for a transport to choose."""
        if memory_type not in (MemoryType.global_, MemoryType.symmetric):
            raise schedules_by_hand(f"set_memory_type({memory_type})")


@dataclass(frozen=True)
class AxisAt:
    """Prints as the call that finds an axis."""

    tensor: TensorView
    position: int

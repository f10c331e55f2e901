"""What every target provides, and the plain data that passes between its stages."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from meshfuse.graph.symbolic import Axis, Size, Symbol, evaluate
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.split import Scratch


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. It serves every launch that makes the same plan, whatever its sizes."""

    launches: tuple[tuple[Kernel, Any], ...]  # each with its schedule
    buffers: tuple[Buffer, ...]
    scratch: Scratch
    sizes: tuple[str, ...]
    index_dtype: torch.dtype
    misaligned: frozenset[Buffer]
    capacity: int = 0  # if not 0, a launch passes an array of this many structs, and does the work of each

    @property
    def all_buffers(self) -> list[Buffer]:
        """The fields of the struct that a launch passes, before the `sizes`. Every field takes 8 bytes."""
        return [*self.buffers, *(buffer for buffer, _ in self.scratch)]


class Plan:
    """Collects the launches of a kernel for the sizes of one call."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = dict(values)
        self.is_dynamic = bool(values)
        self.launches: list[tuple[Kernel, Hashable]] = []
        self.scratch: Scratch = ()

    def size(self, size: Size) -> int:
        return evaluate(size, lambda symbol: self.values[symbol.name])

    def extent(self, axes: Sequence[Axis]) -> int:
        return self.size(extent_of(axes))

    def tuned(self, name: str, value: int, is_constant: bool = False) -> Size:
        """A number in a schedule. Where sizes vary it is passed at launch, so that its changing compiles nothing."""
        if is_constant or not self.is_dynamic:
            return value
        symbol = Symbol(f"{self.prefix}{name}", minimum=1)
        self.values[symbol.name] = value
        return symbol

    @property
    def prefix(self) -> str:
        """For names that are particular to the next launch."""
        return f"step{len(self.launches)}_"

    def add(self, kernel: Kernel, schedule: Hashable) -> None:
        self.launches.append((kernel, schedule))


@dataclass(frozen=True)
class Source:
    text: str
    details: Any  # what the target needs to launch it
    prelude: str = ""  # what goes before the text of every kernel


class Target(Protocol):
    @property
    def alignment(self) -> int:
        """Bytes that a pointer must be a multiple of for the usual variant."""

    @property
    def plans_for_threads(self) -> bool:
        """Whether a reduction's plan depends on `torch.get_num_threads()`."""

    @property
    def matmul_alignment(self) -> int:
        """Bytes that each row of a matrix must start at a multiple of, for the library's fast kernels."""

    def lanes(self, kernel: Kernel) -> int:
        """The width of vector that suits the kernel."""

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]: ...

    def plan(self, kernel: Kernel, plan: Plan) -> None: ...

    def emit(self, name: str, variant: Variant) -> Source: ...

    def build(self, source: Source) -> Any: ...

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        """A function that takes the packed arguments."""

    def batch_launcher(self, built: Any, source: Source, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        """The same for a variant with a capacity. The plans differ in the kernel's own sizes alone."""

    def allocate(self, size: int) -> torch.Tensor:
        """Scratch memory of `size` bytes."""

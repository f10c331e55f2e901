"""What every target provides, and the plain data that passes between its stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.large_products import LargeProduct
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.split import Scratch
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. It serves every launch that makes the same plan, whatever its sizes."""

    launches: tuple[tuple[Kernel, Any], ...]  # each with its schedule
    buffers: tuple[Buffer, ...]
    scratch: Scratch
    sizes: tuple[str, ...]
    index_dtype: torch.dtype
    misaligned: frozenset[Buffer]
    settled: frozenset[Buffer] = frozenset()  # no launch that may still be running writes to these
    is_side_by_side: bool = False  # the launches do not depend on one another, and so may be made as one
    capacity: int = 0  # if not 0, a launch passes an array of this many structs, and does the work of each

    @property
    def all_buffers(self) -> list[Buffer]:
        """The fields of the struct that a launch passes, before the `sizes`. Every field takes 8 bytes."""
        return [*self.buffers, *(buffer for buffer, _ in self.scratch)]


@dataclass(frozen=True)
class Source:
    text: str
    details: Any  # what the target needs to launch it
    prelude: str = ""  # what goes before the text of every kernel


class ProductCosts(Protocol):
    """Predicts microseconds, from the sizes of a plan, for the choice between our large products and the library's."""

    def generated(self, product: LargeProduct, plan: Plan) -> float: ...

    def library(self, product: LargeProduct, plan: Plan) -> float:
        """For a product with no other epilogue than the library's call has."""

    def apart(self, kernel: Kernel, plan: Plan) -> float:
        """For a kernel that could have been part of a product's."""


#: The seconds that a launch takes, in each state of the caches that matters.
Times = tuple[float, ...]
Timer = Callable[[Callable[[], None]], Times]


class Stopwatch(Protocol):
    """Times a target's launches, to choose among a kernel's plans."""

    @property
    def machine(self) -> str:
        """What the times depend on. Equal devices give the same text."""

    @property
    def most_candidates(self) -> int:
        """For one kernel, so that compiling them all takes little time."""

    def obstacle(self, nbytes: int) -> str | None:
        """Why launches on so much scratch data cannot be timed now, if they cannot."""

    def timing(self, nbytes: int) -> AbstractContextManager[Timer]: ...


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

    @property
    def most_queries(self) -> int:
        """For each head, up to which our attention is faster than the library's."""

    @property
    def starts_early(self) -> bool:
        """Whether a launch may start before the one ahead of it has ended."""

    @property
    def sorts_scatters(self) -> bool:
        """Whether it has too many threads for each to look at every value of an accumulating scatter."""

    @property
    def product_costs(self) -> ProductCosts | None:
        """None if it generates no large products."""

    def most_product_rows(self, dtype: torch.dtype, is_computed: bool) -> int:
        """Up to which our product is faster than the library's, which needs computed weights written out first."""

    def lanes(self, kernel: Kernel) -> int:
        """The width of vector that suits the kernel."""

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]: ...

    def planner(self, fraction: float = 1.0) -> Planner:
        """For the machine as it is now, or for the fraction of it that one part of a group gets."""

    def emit(self, name: str, variant: Variant) -> Source: ...

    def build(self, source: Source) -> Any: ...

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        """A function that takes the packed arguments."""

    def batch_launcher(self, built: Any, source: Source, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        """The same for a variant with a capacity. The plans differ in the kernel's own sizes alone."""

    def allocate(self, size: int) -> torch.Tensor:
        """Scratch memory of `size` bytes."""

    def stopwatch(self) -> Stopwatch: ...


#: The target of each device, or None where no kernels are generated.
Targets = Callable[[torch.device], Target | None]

"""What a report holds, apart from how it is shown."""

from dataclasses import dataclass
from typing import Self

from meshfuse.report.steps import CollectiveStep, FallbackStep, KernelStep, LibraryStep, Step


@dataclass(frozen=True, repr=False)
class Contents:
    """What one rank runs for a program, with each launch site listed once."""

    steps: tuple[Step, ...]
    host_program: str
    backward: Self | None = None

    @property
    def kernels(self) -> list[KernelStep]:
        """The generated kernels, each with its `source`."""
        return [step for step in self.steps if isinstance(step, KernelStep)]

    @property
    def library_calls(self) -> list[str]:
        """The ATen names of the matmul, convolution and attention calls."""
        return [step.name for step in self.steps if isinstance(step, LibraryStep)]

    @property
    def fallbacks(self) -> list[str]:
        """The names of the other ops that run through PyTorch."""
        return [step.name for step in self.steps if isinstance(step, FallbackStep)]

    @property
    def collectives(self) -> list[CollectiveStep]:
        """The communication, each with its `kind`, `team`, `root` and `nbytes`."""
        return [step for step in self.steps if isinstance(step, CollectiveStep)]

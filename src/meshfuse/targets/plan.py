"""A plan: the launches that carry out a kernel, for the sizes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshfuse.graph.symbolic import Axis, Size, Symbol, evaluate
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.split import Scratch


@dataclass(frozen=True, eq=False)
class Plan:
    values: Mapping[str, int]  # of the kernel's symbols, and then of the schedules' own
    launches: tuple[tuple[Kernel, Any], ...] = ()  # each with its schedule
    scratch: Scratch = ()
    misaligned: frozenset[Buffer] = frozenset()  # in this call

    @property
    def is_dynamic(self) -> bool:
        """Whether the kernel has symbolic sizes, and so should serve other sizes than these."""
        return bool(self.values)

    @property
    def prefix(self) -> str:
        """For names that are particular to the next launch."""
        return f"step{len(self.launches)}_"

    def size(self, size: Size) -> int:
        return evaluate(size, lambda symbol: self.values[symbol.name])

    def extent(self, axes: Sequence[Axis]) -> int:
        return self.size(extent_of(axes))

    def tuned(self, name: str, value: int) -> tuple[Plan, Size]:
        """A number for a schedule. Where sizes vary it is passed at launch, so that its changing compiles nothing."""
        if not self.is_dynamic:
            return self, value
        symbol = Symbol(f"{self.prefix}{name}", minimum=1)
        return replace(self, values={**self.values, symbol.name: value}), symbol

    def then(self, kernel: Kernel, schedule: Any, tuned: Sequence[str] = ()) -> Plan:
        """The plan with one more launch. The schedule's fields that are named in `tuned` become tuned numbers."""
        plan, numbers = self, {}
        for name in tuned:
            plan, numbers[name] = plan.tuned(name, getattr(schedule, name))
        return replace(plan, launches=(*plan.launches, (kernel, replace(schedule, **numbers))))

    def with_scratch(self, scratch: Scratch) -> Plan:
        return replace(self, scratch=self.scratch + scratch)

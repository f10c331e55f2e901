"""`PythonProfiler`: what an execution launched, and how long all of it took."""

import contextvars
from dataclasses import dataclass
from typing import Any, Self

from meshfuse.report import Report


@dataclass(frozen=True)
class KernelProfile:
    name: str
    segment_id: int
    scheduler: str


@dataclass(frozen=True)
class FusionProfile:
    fusion_id: int
    time_ms: float  # from an idle device to an idle device, compiling included
    kernel_profiles: list[KernelProfile]

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)


def profile_of(fusion_id: int, seconds: float, report: Report) -> FusionProfile:
    launches = [(kernel.name, kernel.schedule) for kernel in report.kernels]
    launches += [(name, "expr_eval") for name in report.library_calls + report.fallbacks]
    launches += [(collective.kind, "communication") for collective in report.collectives]
    kernels = [KernelProfile(name, number, scheduler) for number, (name, scheduler) in enumerate(launches)]
    return FusionProfile(fusion_id, seconds * 1e3, kernels)


class PythonProfiler:
    """Keeps the profile of the last execution inside its `with` block."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self.latest: FusionProfile | None = None

    def __enter__(self) -> Self:
        self._token = active.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        active.reset(self._token)

    @property
    def profile(self) -> FusionProfile:
        if self.latest is None:
            raise ValueError("There is no profile: no fusion was executed with profiling on")
        return self.latest


active: contextvars.ContextVar[PythonProfiler | None] = contextvars.ContextVar(
    "meshfuse.nvfuser.profiler", default=None
)

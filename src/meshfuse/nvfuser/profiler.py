"""`PythonProfiler`: what an execution launched, how long each launch took, and how many bytes it moved."""

import contextvars
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from meshfuse.kernel.scopes import Kind
from meshfuse.nvfuser import pytorch_utils, timeline
from meshfuse.nvfuser.binding import flattened
from meshfuse.report import Report
from meshfuse.report.steps import CollectiveStep, KernelStep, Step


@dataclass(frozen=True)
class _Traffic:
    input_bytes: int
    output_bytes: int
    device: int  # the index of the GPU, or -1 for the CPU

    @property
    def _moving_time_ms(self) -> float:
        raise NotImplementedError

    @property
    def effective_bandwidth_gbs(self) -> float:
        time_ms = self._moving_time_ms
        return (self.input_bytes + self.output_bytes) / (time_ms * 1e6) if time_ms else 0.0

    @property
    def percentage_peak_bandwidth(self) -> float:
        """A CPU does not say what its peak is."""
        if self.device < 0:
            return math.nan
        return 100 * self.effective_bandwidth_gbs / pytorch_utils.get_device_properties()["gpu_peak_bandwidth_gbps"]


@dataclass(frozen=True)
class KernelProfile(_Traffic):
    name: str
    segment_id: int
    scheduler: str  # nvFuser's name for this kind of kernel
    compile_time_ms: float  # of all the execution's kernels, which are compiled together
    time_ms: float
    stream: int
    correlation_id: int
    grid_str: str
    block_str: str
    cluster_str: str
    shared_mem_str: str
    registers: int

    @property
    def _moving_time_ms(self) -> float:
        return self.time_ms


@dataclass(frozen=True)
class FusionProfile(_Traffic):
    fusion_id: int
    time_ms: float  # from an idle device to an idle device, compiling included
    host_time_ms: float  # until `execute` returned
    compile_time_ms: float
    kernel_profiles: list[KernelProfile]
    verbose: bool = False

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def cuda_evt_time_ms(self) -> float:
        return self.time_ms

    @property
    def kernel_time_ms(self) -> float:
        """Without the collectives, which are not timed."""
        return sum(kernel.time_ms for kernel in self.kernel_profiles if kernel.scheduler != "communication")

    @property
    def _moving_time_ms(self) -> float:
        return self.kernel_time_ms

    percentage_peak_bandwith = _Traffic.percentage_peak_bandwidth  # as nvFuser spells it


class PythonProfiler:
    """Keeps the profile of the last execution inside its `with` block."""

    most_recent: FusionProfile | None = None  # of any profiler

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._latest: FusionProfile | None = None

    def __enter__(self) -> Self:
        self._token = active.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        active.reset(self._token)

    @property
    def profile(self) -> FusionProfile:
        return _required(self._latest)

    def measure(
        self,
        run: Callable[[list[Any], Any], list[torch.Tensor]],
        explain: Callable[[list[Any], Any], Report],
        inputs: list[Any],
        device: Any,
        fusion_id: int,
        scheduler: str | None = None,
    ) -> list[torch.Tensor]:
        """Executes once. `scheduler` names that of the generated kernels, if it is not up to the compiler."""
        results, measured = timeline.measure(lambda: run(inputs, device))
        tensors = [x for x in flattened(inputs) if torch.is_tensor(x)]
        gpu = next((x.device.index for x in (*results, *tensors) if x.is_cuda), -1)
        steps = explain(inputs, device).steps
        kernels = [
            _kernel_profile(step, timing, gpu, scheduler, measured.compile_ms)
            for step, timing in zip(steps, measured.timings_of(steps, on_gpu=gpu >= 0))
        ]
        times = measured.total_ms, measured.host_ms, measured.compile_ms
        self._latest = FusionProfile(_bytes_of(tensors), _bytes_of(results), gpu, fusion_id, *times, kernels)
        PythonProfiler.most_recent = self._latest
        return results


active: contextvars.ContextVar[PythonProfiler | None] = contextvars.ContextVar(
    "meshfuse.nvfuser.profiler", default=None
)


def get_fusion_profile() -> FusionProfile:
    return _required(PythonProfiler.most_recent)


def reset_profiler() -> None:
    PythonProfiler.most_recent = None


def _required(profile: FusionProfile | None) -> FusionProfile:
    if profile is None:
        raise ValueError("There is no profile: no fusion was executed with profiling on")
    return profile


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """An expanded axis repeats the same bytes."""
    return sum(x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride()) if step) for x in tensors)


def _kernel_profile(
    step: Step, timing: timeline.Timing, gpu: int, scheduler: str | None, compile_ms: float
) -> KernelProfile:
    launch = timing.launch
    return KernelProfile(
        input_bytes=step.read_nbytes,
        output_bytes=step.written_nbytes,
        device=gpu,
        name=step.name,
        segment_id=step.number - 1,
        scheduler=scheduler if scheduler and isinstance(step, KernelStep) else _scheduler_of(step),
        compile_time_ms=compile_ms,
        time_ms=timing.ms,
        stream=launch.get("stream", 0),
        correlation_id=launch.get("correlation", 0),
        grid_str=str(launch.get("grid", "")),
        block_str=str(launch.get("block", "")),
        cluster_str=str(launch.get("cluster", "")),
        shared_mem_str=str(launch.get("shared memory", "")),
        registers=launch.get("registers per thread", 0),
    )


def _scheduler_of(step: Step) -> str:
    if not isinstance(step, KernelStep):
        return "communication" if isinstance(step, CollectiveStep) else "expr_eval"
    kernel = step.kernel.parts[0]
    match kernel.kind:
        case Kind.MAP:
            return "pointwise"
        case Kind.ROWS if not kernel.element_stores:
            return "reduction"
        case Kind.ROWS:
            return "inner_persistent" if kernel.reduces_innermost else "outer_persistent"
        case Kind.ROWS_AND_COLUMNS:
            return "inner_outer_persistent"
        case Kind.LARGE_PRODUCT | Kind.NESTED:
            return "matmul"
    return "greedy"

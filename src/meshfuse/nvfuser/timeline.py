"""Timing one execution with `torch.profiler`, and finding each step of its report among the events."""

import json
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from meshfuse.report.steps import CollectiveStep, Step
from meshfuse.runtime.profiling import COMPILING, is_profiling

Event = dict[str, Any]  # of a Chrome trace, whose times are in microseconds
Results = TypeVar("Results")

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(frozen=True)
class Timing:
    ms: float = math.nan
    launch: dict[str, Any] = field(default_factory=dict)  # what the GPU says of the step's longest kernel


@dataclass(frozen=True)
class Timeline:
    total_ms: float
    host_ms: float
    events: list[Event] | None  # None if another profiler had them

    @property
    def compile_ms(self) -> float:
        if self.events is None:
            return math.nan
        return sum(event["dur"] for event in self._outermost({COMPILING})) / 1e3

    def timings_of(self, steps: Sequence[Step], on_gpu: bool) -> list[Timing]:
        """A step that the events do not name, such as a collective, has no time."""
        ops: dict[str, list[Event]] = defaultdict(list)
        for op in self._outermost({*map(_event_name, steps)}):
            ops[op["name"]].append(op)
        timings = []
        for step in steps:
            waiting, count = ops[_event_name(step)], step.chunks or 1
            own, waiting[:count] = waiting[:count], []
            timings.append(self._timing(own, on_gpu) if own and not isinstance(step, CollectiveStep) else Timing())
        return timings

    def _timing(self, ops: list[Event], on_gpu: bool) -> Timing:
        if not on_gpu:
            return Timing(sum(op["dur"] for op in ops) / 1e3)
        # A kernel names the innermost op that launched it.
        inside = {each["args"].get("External id") for each in self._of("cpu_op") for op in ops if _is_within(each, op)}
        kernels = [kernel for kernel in self._of(*_ON_GPU) if kernel["args"].get("External id") in inside]
        if not kernels:
            return Timing()
        return Timing(
            sum(kernel["dur"] for kernel in kernels) / 1e3, max(kernels, key=lambda each: each["dur"])["args"]
        )

    def _of(self, *categories: str) -> list[Event]:
        return [event for event in self.events or () if event.get("cat") in categories]

    def _outermost(self, names: set[str]) -> list[Event]:
        """The ops with these names, in order, without those that one of them called."""
        outermost: list[Event] = []
        for op in sorted(self._of("cpu_op"), key=lambda op: (op["tid"], op["ts"], -op["dur"])):
            if op["name"] in names and not (outermost and _is_within(op, outermost[-1])):
                outermost.append(op)
        return outermost


def _is_within(inner: Event, outer: Event) -> bool:
    return inner["tid"] == outer["tid"] and outer["ts"] <= inner["ts"] < outer["ts"] + outer["dur"]


def _event_name(step: Step) -> str:
    """A report's `aten.mm.default` is the profiler's `aten::mm`."""
    return "::".join(step.name.split(".")[:2])


def measure(run: Callable[[], Results]) -> tuple[Results, Timeline]:
    if is_profiling():  # torch allows one profiler at a time
        results, total_ms, host_ms = _timed(run)
        return results, Timeline(total_ms, host_ms, None)
    with torch.profiler.profile(acc_events=True) as profile:
        results, total_ms, host_ms = _timed(run)
    with tempfile.TemporaryDirectory() as folder:  # only the exported trace has grids, blocks and registers
        path = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(path))
        return results, Timeline(total_ms, host_ms, json.loads(path.read_text())["traceEvents"])


def _timed(run: Callable[[], Results]) -> tuple[Results, float, float]:
    _synchronize()
    start = time.perf_counter()
    results = run()
    returned = time.perf_counter()
    _synchronize()
    return results, (time.perf_counter() - start) * 1e3, (returned - start) * 1e3


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

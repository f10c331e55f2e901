"""Clocks, errors and empty caches."""

import contextlib
import ctypes
import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], object]
Clock = Callable[[Call, torch.device], float]

_CACHE_VARIABLES = ("MESHFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_QUEUED_CALLS = 4
_SECONDS_BETWEEN_LOOKS = 2e-4
_HEAD_START_CYCLES = 10_000_000  # about 5 ms


def wall_seconds(call: Call, device: torch.device) -> float:
    """From an idle device to an idle device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def device_seconds(call: Call, device: torch.device) -> float:
    """Without the host's time on a GPU, which is kept spinning until every launch is queued."""
    if device.type == "cpu":
        return wall_seconds(call, device)
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    before.record()
    for _ in range(_QUEUED_CALLS):
        call()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3 / _QUEUED_CALLS


def median_seconds(calls: Mapping[str, Call], clock: Clock, device: torch.device, samples: int) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's speed falls on all alike. One round is a warm-up."""
    _, *rounds = ({name: clock(call, device) for name, call in calls.items()} for _ in range(1 + samples))
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (
        ("free_lists", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("small_blocks", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def peak_cpu_bytes(call: Call) -> int:
    """The most that `malloc` has handed out during a call, above what it had before. Another thread keeps looking."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo

    def allocated() -> int:
        info = mallinfo()
        return info.in_use + info.mapped

    seen, done = [allocated()], threading.Event()

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            seen.append(allocated())

    with ThreadPoolExecutor(1) as watcher:
        watcher.submit(watch)
        try:
            call()
        finally:
            done.set()
    return max(seen) - seen[0]


def relative_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """The worst distance of a result from its reference, over the reference's norm. NaN counts as infinite."""
    errors = []
    for result, reference in zip(results, references, strict=True):
        reference = reference.detach().double()
        distance = torch.dist(result.detach().double(), reference)
        errors.append(float(distance / reference.norm()) if distance != 0 else 0.0)
    return max(math.inf if math.isnan(error) else error for error in errors)


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Points every compiler's disk cache at a new folder, for this process and those that it starts."""
    before = {name: os.environ[name] for name in _CACHE_VARIABLES if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="meshfuse-bench-", ignore_cleanup_errors=True) as folder:
        os.environ.update({name: str(Path(folder, name.lower())) for name in _CACHE_VARIABLES})
        try:
            yield
        finally:
            for name in _CACHE_VARIABLES:
                del os.environ[name]
            os.environ.update(before)

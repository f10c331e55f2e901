"""Times launches on the CPU."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from meshfuse.targets.cpu.machine import Processor
from meshfuse.targets.target import Timer, Times

_SHORTEST_SAMPLE = 5e-4  # seconds
_MOST_LAUNCHES = 50  # in a sample


@dataclass(frozen=True)
class CpuStopwatch:
    processor: Processor
    most_candidates = 4  # LLVM compiles one at a time

    @property
    def machine(self) -> str:
        return repr((self.processor, torch.get_num_threads()))

    def obstacle(self, nbytes: int) -> str | None:
        return "its scratch data would take over half of the free memory" if 2 * nbytes > _available_bytes() else None

    @contextlib.contextmanager
    def timing(self, nbytes: int) -> Iterator[Timer]:
        yield _time


def _time(launch: Callable[[], None]) -> Times:
    """The fastest of a few launches, since other work on the machine only ever adds time."""
    fastest, first = math.inf, time.perf_counter()
    for _ in range(_MOST_LAUNCHES):
        start = time.perf_counter()
        launch()
        end = time.perf_counter()
        fastest = min(fastest, end - start)
        if end - first > _SHORTEST_SAMPLE:
            break
    return (fastest,)


def _available_bytes() -> float:
    """By Linux's estimate, which counts the files that it would drop from memory."""
    with contextlib.suppress(OSError), open("/proc/meminfo", encoding="ascii") as lines:
        for name, kibibytes, *_ in map(str.split, lines):
            if name == "MemAvailable:":
                return int(kibibytes) * 1024
    return math.inf

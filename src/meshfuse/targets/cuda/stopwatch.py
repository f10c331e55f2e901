"""Times launches on a GPU, without the host's part in them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from meshfuse.support import torch_runtime
from meshfuse.targets.target import Timer, Times

_WARM_LAUNCHES = 4
_FIRST_SPIN = 500_000  # cycles, or about 0.3 ms
_LONGEST_SPIN = 16 * _FIRST_SPIN
_CACHES_TO_EVICT = 2  # so many times the size of L2 leave little in it of what was there before


@dataclass(frozen=True)
class CudaStopwatch:
    device_index: int
    most_candidates = 12

    @property
    def machine(self) -> str:
        return torch.cuda.get_device_name(self.device_index)

    @property
    def _evicting_bytes(self) -> int:
        return _CACHES_TO_EVICT * torch.cuda.get_device_properties(self.device_index).L2_cache_size

    def obstacle(self, nbytes: int) -> str | None:
        with torch.cuda.device(self.device_index):
            if torch.cuda.is_current_stream_capturing():
                return "a CUDA graph is being captured"
            free, total = torch.cuda.mem_get_info()
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device_index))
            room = min(free + torch.cuda.memory_reserved(), allowed) - torch.cuda.memory_allocated()
        if 2 * (nbytes + self._evicting_bytes) > room:
            return "its scratch data would take over half of the free memory"
        return None

    @contextlib.contextmanager
    def timing(self, nbytes: int) -> Iterator[Timer]:
        """Data that fits in L2 flatters some schedules, so each is timed both out of the cache and in it."""
        with torch.cuda.device(self.device_index), _waiting_unnoticed():
            evicting = None
            if nbytes < self._evicting_bytes:
                evicting = torch.zeros(self._evicting_bytes // 4, dtype=torch.float32, device=self.device_index)
            yield _Timer(evicting)


class _Timer:
    def __init__(self, evicting: torch.Tensor | None) -> None:
        self._evicting, self._spin = evicting, _FIRST_SPIN
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]

    def __call__(self, launch: Callable[[], None]) -> Times:
        """The seconds of a first launch, and of each that follows it at once."""
        start, middle, end = self._events
        repeats = 1 if self._evicting is None else _WARM_LAUNCHES
        while True:
            torch_runtime.spin_gpu(self._spin)
            if self._evicting is not None:
                self._evicting.sum()  # reading leaves nothing in the cache that has to be written back
            start.record()
            launch()
            middle.record()
            for _ in range(repeats):
                launch()
            end.record()
            was_queued_in_time = not start.query()
            end.synchronize()
            if was_queued_in_time or self._spin >= _LONGEST_SPIN:
                return start.elapsed_time(middle) / 1e3, middle.elapsed_time(end) / 1e3 / repeats
            self._spin *= 2


@contextlib.contextmanager
def _waiting_unnoticed() -> Iterator[None]:
    """A program's first run is watched for waits, which would rule out its capture. These never come again."""
    watching = torch.cuda.get_sync_debug_mode()
    if watching:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if watching:
            torch.cuda.set_sync_debug_mode(watching)

"""The least time that moving some bytes can take, measured by a large copy."""

import functools
from dataclasses import dataclass

import torch

from meshfuse.bench.measure import device_seconds

_COPIED_BYTES = 1 << 30
_SAMPLES = 7


@dataclass(frozen=True)
class Floor:
    bytes_per_second: float
    least_seconds: float

    @staticmethod
    def of(device: torch.device, shrink: int = 1) -> "Floor":
        # Beyond a shrink of 4, the copy would fit in a CPU's cache.
        source = torch.ones(_COPIED_BYTES // min(shrink, 4), dtype=torch.uint8, device=device)
        target = torch.zeros_like(source)

        def fastest_copy(length: int) -> float:
            copy = functools.partial(target[:length].copy_, source[:length])
            return min(device_seconds(copy, device) for _ in range(_SAMPLES))

        return Floor(2 * source.nbytes / fastest_copy(len(source)), fastest_copy(1))

    def seconds(self, traffic: int) -> float:
        return max(traffic / self.bytes_per_second, self.least_seconds)

"""The speeds that predictions assume. They are fixed, so that every rank makes the same predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for a collective of no bytes
    bandwidth: float  # bytes that a rank sends in a second


@dataclass(frozen=True)
class Machine:
    name: str
    multiplications: float  # in a second, of float32
    narrow_multiplications: float  # of 16 bits or fewer
    bandwidth: float  # of memory
    near: Link  # within a host
    far: Link
    ranks_to_a_host: int
    overlap: float  # how much of a collective's time can pass behind compute that does not wait for it
    updates_all_at_once: bool  # whether PyTorch's optimizers use their `foreach` form

    def compute_time(self, multiplications: float, dtype: torch.dtype, nbytes: float) -> float:
        rate = self.narrow_multiplications if dtype.itemsize <= 2 else self.multiplications
        return max(multiplications / rate, nbytes / self.bandwidth)

    def link_among(self, ranks: Sequence[int]) -> Link:
        return self.near if len({rank // self.ranks_to_a_host for rank in ranks}) == 1 else self.far


# About 70% of an H100's peaks, with NVLink within a host and 400 Gb/s for each GPU between hosts.
GPUS = Machine(
    name="H100s, 8 to a host",
    multiplications=23e12,
    narrow_multiplications=350e12,
    bandwidth=2.3e12,
    near=Link(10e-6, 320e9),
    far=Link(30e-6, 40e9),
    ranks_to_a_host=8,
    overlap=0.9,
    updates_all_at_once=True,
)

# A core or two for each rank, which also do the communicating.
CPUS = Machine(
    name="CPU ranks, 8 to a host",
    multiplications=40e9,
    narrow_multiplications=40e9,
    bandwidth=10e9,
    near=Link(100e-6, 2e9),
    far=Link(200e-6, 1e9),
    ranks_to_a_host=8,
    overlap=0.0,
    updates_all_at_once=False,
)


def machine_for(device_type: str) -> Machine:
    return CPUS if device_type == "cpu" else GPUS

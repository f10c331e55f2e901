"""Waiting on the store for other ranks, and knowing when one of them will never come."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist

from meshfuse.collectives.name import BACKEND

if TYPE_CHECKING:
    from meshfuse.collectives.group import MeshfuseGroup

# For each of some global ranks, the end of a sentence that says why it will not come.
Reasons = dict[int, str]

_LOOK_SECONDS = 0.5
_PROBE_TAG = 0x6D67  # nothing is ever sent with it


class Gathering(Protocol):
    """Something in the store that is complete once all of `ranks` have done their part. Ranks are global."""

    ranks: Sequence[int]

    def is_complete(self) -> bool: ...

    def has_arrived(self, rank: int) -> bool: ...


def departures(ranks: Sequence[int]) -> Reasons:
    """Those of `ranks` that have died or left the default group. NCCL alone cannot tell."""
    if not dist.is_initialized():
        return {}
    world = dist.group.WORLD
    assert world is not None
    peers = [rank for rank in ranks if rank != world.rank()]
    if (group := ours(world)) and group.segment:
        return {rank: reason for rank in peers if (reason := group.segment.departure(rank))}
    backends = [world._get_backend(device) for device in world._device_types]
    gloo = next((backend for backend in backends if isinstance(backend, dist.ProcessGroupGloo)), None)
    return {rank: "died or left: Gloo has lost its connection" for rank in peers if gloo and _has_hung_up(gloo, rank)}


def wait_for(gathering: Gathering, seconds: float) -> Reasons:
    """Wait until the gathering is complete, or return why it cannot be. A late rank's reason is empty."""
    start = last_look = time.monotonic()
    # Polling, unlike the store's own wait, can be interrupted by Ctrl-C.
    while not gathering.is_complete():
        now = time.monotonic()
        is_overdue = now - start > seconds
        if is_overdue or now - last_look > _LOOK_SECONDS:
            last_look = now
            reasons = dict.fromkeys(gathering.ranks if is_overdue else (), "") | departures(gathering.ranks)
            # Arrivals are read last: a rank may arrive and then leave, and that is no fault.
            if reasons := {rank: reason for rank, reason in reasons.items() if not gathering.has_arrived(rank)}:
                return reasons
        time.sleep(min(0.001 + (now - start) / 10, 0.1))
    return {}


def ours(group: dist.ProcessGroup) -> "MeshfuseGroup | None":
    return group if group.name() == BACKEND else None  # type: ignore[return-value]


def _has_hung_up(gloo: dist.ProcessGroupGloo, rank: int) -> bool:
    """Gloo refuses a recv on a closed connection at once. Nobody waits for this one, so it has no deadline."""
    try:
        gloo.recv([torch.empty(1, dtype=torch.uint8, device="cpu")], rank, _PROBE_TAG)  # type: ignore[attr-defined]
    except RuntimeError:
        return True
    return False

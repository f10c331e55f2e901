"""Remembers which candidate won, so that later processes and all the ranks of a job use the same one.

The first to record a winner decides, on disk and among ranks. So nobody ever waits for another's measurement.
"""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch.distributed as dist

from meshfuse.support import cache, torch_runtime

_KIND = "measured choice"


@dataclass(frozen=True)
class Winner:
    """Names a candidate in a way that also holds for nearby sizes. With no `schedules`, it is the best guess."""

    schedules: str = ""
    repeat: int = 0  # earlier candidates with those schedules, which differ in numbers that are passed at launch
    measured: int = 0  # how many candidates were timed


def is_in_a_job() -> bool:
    """Whether other ranks may compute the same values. PyTorch's fake backend has none."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


@dataclass(frozen=True)
class Record:
    """Where the winner among one kernel's candidates is kept."""

    key: str  # a digest of all that it depends on
    is_for_all_ranks: bool

    @property
    def exists(self) -> bool:
        return self._known() is not None

    def winner(self, measure: Callable[[], Winner]) -> Winner:
        """Calls `measure` only if none is known."""
        entry = self._known() or cache.keep_first(self.key, _KIND, json.dumps(astuple(measure())).encode())
        if self.is_for_all_ranks:
            entry = _store().compare_set(self.key, "", entry.decode())
            if cache.fetch(self.key, _KIND) != entry:  # each machine has a disk of its own
                cache.put(self.key, _KIND, entry)
        return Winner(*json.loads(entry))

    def _known(self) -> bytes | None:
        if self.is_for_all_ranks and _store().check([self.key]):
            return _store().get(self.key)
        return cache.fetch(self.key, _KIND)


def _store() -> dist.Store:
    return dist.PrefixStore(f"meshfuse/{_KIND}", torch_runtime.default_store())

"""The memory that a group's ranks share, and what it tells each of them about the others.

It is one file. Each rank locks one byte of it, and since the kernel drops that lock however the process ends, a free
byte means a dead rank.
"""

import ctypes
import fcntl
import os
import struct
import weakref

import torch

from meshfuse.collectives.call import Call, unusable
from meshfuse.collectives.shm.memory import map_together
from meshfuse.collectives.shm.native import sync
from meshfuse.collectives.team import Team
from meshfuse.errors import CollectiveError
from meshfuse.support.log import logger

SLOT_BYTES = 1 << 20
CHANNEL_BYTES = 1 << 19

# A rank's header starts with the step counter and the two calls of `sync.ll`.
_HEADER_BYTES = 4096
_CALLS = 8
_DOORBELL = 128
_HAS_STOPPED = 256
_FAREWELL = 264
_CALL = struct.Struct("qq")
_LEFT = "left the group"

# A wait first spins for about 200 us, unless that would keep the awaited rank off its core.
_SPINS = 10_000
_SPINS_WHEN_CROWDED = 50


class Segment:
    """A header for each rank, then two slots for each, then a channel for each ordered pair.

    A page takes no memory until it is touched.
    """

    def __init__(self, team: Team) -> None:
        self.team = team
        self.failure: str | None = None
        self._slots = team.size * _HEADER_BYTES
        self._channels = self._slots + team.size * 2 * SLOT_BYTES
        self._file, self._memory = map_together(team, self._channels + team.size**2 * CHANNEL_BYTES)
        # Closing any descriptor of a file drops the process's locks on it, so this must be the only one.
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, team.rank)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        weakref.finalize(self, self._file.close).atexit = False
        self.address = self.bytes.data_ptr()
        self.sync = sync()

        cores = set().union(*team.exchange("shm/cores", sorted(os.sched_getaffinity(0))))
        self.spins = _SPINS if team.size <= len(cores) else _SPINS_WHEN_CROWDED

    def header(self, rank: int) -> int:
        return self.address + rank * _HEADER_BYTES

    def doorbell(self, rank: int) -> int:
        """A counter that advances whenever there is news in one of the rank's channels."""
        return self.header(rank) + _DOORBELL

    def slot(self, rank: int, half: int) -> int:
        return self.address + self._slots + (2 * rank + half) * SLOT_BYTES

    def channel(self, sender: int, receiver: int) -> int:
        return self.address + self._channels + (sender * self.team.size + receiver) * CHANNEL_BYTES

    def step(self, rank: int) -> int:
        return self.sync.peek(self.header(rank))

    def call(self, rank: int, step: int) -> Call:
        return _CALL.unpack(ctypes.string_at(self.header(rank) + _CALLS + step % 2 * _CALL.size, _CALL.size))

    def fate(self, rank: int) -> str | None:
        """What became of a peer, or None if it may yet arrive."""
        is_alive = self._holds_lock(rank)
        if self.sync.peek(self.header(rank) + _HAS_STOPPED):
            return ctypes.string_at(self.header(rank) + _FAREWELL).decode(errors="replace")
        return None if is_alive else "died"

    def departure(self, rank: int) -> str | None:
        """The fate of a peer that has died or left. One that only gave up on this group may still join others."""
        is_alive, fate = self._holds_lock(rank), self.fate(rank)
        return fate if fate == _LEFT or not is_alive else None

    def check(self) -> None:
        if self.failure is not None:
            raise unusable(self.failure)

    def fail(self, error: BaseException) -> None:
        """Break the group, and tell the peers why so that they need not wait for their deadline."""
        if self.failure is None:
            self.failure = str(error) if isinstance(error, CollectiveError) else repr(error)
            self._stop(f"gave up: {self.failure}")
            logger.error("group %s: %s", self.team.name, self.failure)

    def leave(self) -> None:
        if self.failure is None:
            self.failure = "it was destroyed"
            self._stop(_LEFT)

    def _stop(self, farewell: str) -> None:
        header = self.header(self.team.rank)
        text = farewell.replace("\n", "\n  ").encode(errors="replace")[: _HEADER_BYTES - _FAREWELL - 1]
        ctypes.memmove(header + _FAREWELL, text, len(text))
        self.sync.advance(header + _HAS_STOPPED)

    def _holds_lock(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return True
        return False

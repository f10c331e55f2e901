"""Carries news of a fault from a kernel to the host, and a request to stop the other way."""

import ctypes
import threading

from meshfuse.collectives.call import disagreement, late, stranded, unusable
from meshfuse.collectives.p2p.gpu import Gpu
from meshfuse.collectives.p2p.kernels import Fate, Report
from meshfuse.collectives.shm.segment import Segment
from meshfuse.collectives.team import Team
from meshfuse.errors import CollectiveError
from meshfuse.support.log import logger

_WATCH_SECONDS = 0.5


class Faults:
    """The host runs ahead of the GPU, so a fault is raised by some later call than the one that caused it."""

    def __init__(self, team: Team, gpu: Gpu) -> None:
        self._team = team
        address, self.device_address = gpu.pinned_zeros(ctypes.sizeof(Report))
        self._report = Report.from_address(address)
        self._failure: str | None = None
        self._fates: dict[int, str] = {}  # of the peers that have stopped
        self._is_closed = threading.Event()

    def check(self) -> None:
        if self._failure is not None:
            raise unusable(self._failure)
        if self._report.is_filed:
            error = self._reported_error()
            self._failure = str(error)
            raise error

    def fail(self, error: BaseException) -> None:
        """Break the group, and make any kernel that is waiting for a peer give up."""
        if self._failure is None:
            self._failure = str(error) if isinstance(error, CollectiveError) else repr(error)
        self._report.cancel = 1

    def watch(self, segment: Segment | None) -> None:
        """Log a fault soon after it happens, since there may be no later call to raise it.

        Also tell the kernels of any peer that the shared memory shows to have stopped.
        """
        threading.Thread(target=self._watch, args=(segment,), name="meshfuse P2P watchdog", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self, segment: Segment | None) -> None:
        while not self._report.is_filed and not self._is_closed.wait(_WATCH_SECONDS):
            for rank in range(self._team.size):
                if segment and rank != self._team.rank and (fate := segment.fate(rank)):
                    self._fates[self._team.global_ranks[rank]] = fate
                    self._report.has_stopped[rank] = 1
        if self._report.is_filed:
            logger.error("group %s: %s", self._team.name, self._reported_error())

    def _reported_error(self) -> CollectiveError:
        report = self._report
        calls = dict(zip(self._team.global_ranks, zip(report.codes, report.counts)))
        reasons = {}
        for rank, fate in zip(self._team.global_ranks, report.fates):
            if fate == Fate.LATE:
                reasons[rank] = late(report.timeout_ns / 1e9, calls[rank])
            elif fate == Fate.QUIT:
                reasons[rank] = "gave up; its own log says why"
            elif fate == Fate.STOPPED:
                reasons[rank] = self._fates[rank]
            elif fate == Fate.CANCELLED:
                reasons[rank] = "had not arrived when this rank stopped waiting"
        return stranded((report.code, report.count), reasons) if reasons else disagreement(calls)

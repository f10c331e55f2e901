"""Carries news of a fault from a kernel to the host, and a request to stop the other way."""

import ctypes
import threading

from meshfuse.collectives.call import disagreement, late, stranded, unusable
from meshfuse.collectives.p2p.gpu import Gpu
from meshfuse.collectives.p2p.kernels import Fate, Report
from meshfuse.collectives.team import Team
from meshfuse.errors import CollectiveError
from meshfuse.log import logger

_WATCH_SECONDS = 0.5


class Faults:
    """The host runs ahead of the GPU, so a fault is raised by some later call than the one that caused it."""

    def __init__(self, team: Team, gpu: Gpu) -> None:
        self.timeout = team.timeout
        self._team = team
        self._memory, self.device_address = gpu.pinned_zeros(ctypes.sizeof(Report))
        self._report = Report.from_address(self._memory.data_ptr())
        self._failure: str | None = None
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

    def watch(self) -> None:
        """Log a fault soon after it happens, since there may be no later call to raise it."""
        threading.Thread(target=self._watch, name="meshfuse P2P watchdog", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        while not self._report.is_filed and not self._is_closed.wait(_WATCH_SECONDS):
            pass
        if self._report.is_filed:
            logger.error("group %s: %s", self._team.name, self._reported_error())

    def _reported_error(self) -> CollectiveError:
        report = self._report
        calls = dict(zip(self._team.global_ranks, zip(report.codes, report.counts)))
        reasons = {}
        for rank, fate in zip(self._team.global_ranks, report.fates):
            if fate == Fate.LATE:
                reasons[rank] = late(self.timeout, calls[rank])
            elif fate == Fate.QUIT:
                reasons[rank] = "gave up; its own log says why"
            elif fate == Fate.CANCELLED:
                reasons[rank] = "had not arrived when this rank stopped waiting"
        return stranded((report.code, report.count), reasons) if reasons else disagreement(calls)

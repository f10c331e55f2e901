"""Keeps a rank's collectives in the order it called them, whichever thread ends up running each."""

import collections
import threading

from meshfuse.collectives.shm.background import Background
from meshfuse.collectives.window import Job
from meshfuse.collectives.work import HostWork, Promise


class Turns:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # held for the length of a collective
        self.waiting: collections.deque[tuple[Job, Promise]] = collections.deque()
        self._running_thread: int | None = None
        self._background = Background("meshfuse collectives")

    def submit(self, job: Job) -> HostWork:
        work = HostWork(self._lend_a_hand)
        if self._running_thread == threading.get_ident():
            # A callback of the last job is calling, and may wait for this one. Its turn is now on every rank.
            self._run(job, work.promise)
        else:
            self.waiting.append((job, work.promise))
            self._background.run(self._run_next)
        return work

    def catch_up(self) -> None:
        """With the lock held: run what was submitted before the caller's own collective."""
        while self.waiting and self._running_thread is None:
            self._run_next()

    def close(self) -> None:
        self._background.stop()

    def _lend_a_hand(self, promise: Promise) -> None:
        # If the lock is taken, the background thread is at work and will get there.
        while not promise.done() and self.lock.acquire(blocking=False):
            try:
                if not promise.done():
                    self._run_next()
            finally:
                self.lock.release()

    def _run_next(self) -> None:
        with self.lock:
            if self.waiting:
                self._run(*self.waiting.popleft())

    def _run(self, job: Job, promise: Promise) -> None:
        outer_thread, self._running_thread = self._running_thread, threading.get_ident()
        try:
            outputs = job()
        except BaseException as error:
            promise.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            promise.set_result(outputs)
        finally:
            self._running_thread = outer_thread

"""Compiles kernels ahead of their first launch, on a pool of threads. Both compilers release the GIL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MOST_THREADS = 8


@functools.cache
def _pool(pid: int) -> futures.Executor:
    """One for each process, since threads do not survive a fork."""
    return futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), thread_name_prefix="meshfuse-compile")


@functools.cache
def _unfinished(pid: int) -> set[futures.Future[Any]]:
    return set()


def wait_until_idle() -> None:
    """Until the pool has done all the work that it was given so far."""
    futures.wait(_unfinished(os.getpid()).copy())


class Job(Generic[T]):
    """Work that is done by the pool or by the thread that needs its result, whichever comes first.

    So a result never depends on the pool, which is gone in a forked child and once the main thread has ended.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._results: list[T] = []
        self._locks: dict[int, threading.Lock] = {}  # by process: a child must not wait for its parent's thread

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            future, unfinished = _pool(os.getpid()).submit(self.result), _unfinished(os.getpid())
            unfinished.add(future)
            future.add_done_callback(unfinished.discard)

    def result(self) -> T:
        """Work that failed in the pool is done again, and raises here."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not self._results:
                self._results.append(self._work())
        return self._results[0]

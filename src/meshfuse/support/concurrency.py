"""What makes data safe to share with the threads that compile kernels, and with a forked child."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """A property that is computed when first read. Threads that race all get the value that was ready first.

    On Python 3.11 `functools.cached_property` holds one lock for all instances, so two properties that read each
    other can deadlock.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))


def fork_safe_lock() -> AbstractContextManager[bool]:
    """A reentrant lock that a fork waits for, so that no child finds it held by a thread that is gone."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock

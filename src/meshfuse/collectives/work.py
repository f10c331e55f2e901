"""The handles that torch.distributed returns for an operation."""

import concurrent.futures
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from meshfuse.collectives.call import unfinished
from meshfuse.collectives.untraced import untraced

Promise = concurrent.futures.Future[list[torch.Tensor]]

_POLL_SECONDS = 0.0002


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Whether it was done in time. Polling a GPU, unlike `synchronize`, can be interrupted by Ctrl-C."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


@untraced
class Finished(dist.Work):
    """For a call that was not asynchronous."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result([])
        return future


FINISHED = Finished()


@untraced
class HostWork(dist.Work):
    """Work that a background thread will do, unless the caller comes to wait for it first.

    `lend_a_hand` does it on the calling thread, which saves two thread switches when the wait follows at once.
    """

    def __init__(self, lend_a_hand: Callable[[Promise], None]) -> None:
        super().__init__()
        self.promise = Promise()
        self.sender: int | None = None
        self.awaited_since: float | None = None  # by a caller that has no deadline of its own
        self._lend_a_hand = lend_a_hand

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch says "no timeout" with a zero.
        if not timeout:
            self.awaited_since = time.monotonic()
            self._lend_a_hand(self.promise)
        elif concurrent.futures.wait([self.promise], timeout.total_seconds()).not_done:
            raise unfinished(timeout.total_seconds())
        self.promise.result()
        return True

    def is_completed(self) -> bool:
        return self.promise.done()

    def result(self) -> list[torch.Tensor]:
        return self.promise.result()

    def get_future(self) -> torch.futures.Future:
        self.awaited_since = time.monotonic()
        done: torch.futures.Future = torch.futures.Future()
        self.promise.add_done_callback(done.set_result)
        # Raising in a callback, unlike `set_exception`, gives an error that C++ callers such as DDP can see.
        return done.then(lambda done: done.value().result())

    def _source_rank(self) -> int:
        if self.sender is None:
            raise ValueError("only a finished recv has a source rank")
        return self.sender


@untraced
class StreamWork(dist.Work):
    """Work that was just queued on the current CUDA stream. Waiting orders another stream after it."""

    def __init__(self, device: torch.device, outputs: list[torch.Tensor], check: Callable[[], None]) -> None:
        super().__init__()
        self._device = device
        self._outputs = outputs
        self._check = check
        self._event = torch.cuda.current_stream(device).record_event()
        self._future: torch.futures.Future = torch.futures.Future(devices=[device])
        self._future.set_result(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout the host waits too, as it does with NCCL."""
        seconds = timeout.total_seconds() if timeout else 0
        if seconds and not torch.cuda.is_current_stream_capturing() and not poll(self._event.query, seconds):
            raise unfinished(seconds)
        self._check()
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return self._event.query()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        return self._future

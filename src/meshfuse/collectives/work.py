"""The handles that torch.distributed returns for an operation."""

import concurrent.futures
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from meshfuse.collectives.untraced import untraced
from meshfuse.errors import CollectiveError

Promise = concurrent.futures.Future[list[torch.Tensor]]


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
        self._lend_a_hand = lend_a_hand

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch says "no timeout" with a zero.
        if not timeout:
            self._lend_a_hand(self.promise)
        elif concurrent.futures.wait([self.promise], timeout.total_seconds()).not_done:
            raise CollectiveError(f"the operation did not finish within {timeout.total_seconds():g} s")
        self.promise.result()
        return True

    def is_completed(self) -> bool:
        return self.promise.done()

    def result(self) -> list[torch.Tensor]:
        return self.promise.result()

    def get_future(self) -> torch.futures.Future:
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
        self._check()
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return self._event.query()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        return self._future

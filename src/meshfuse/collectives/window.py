"""What a device must offer for the algorithms in `transport.py` to run on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist

from meshfuse.collectives.call import Call
from meshfuse.collectives.reductions import Reduction

# An address and a number of bytes.
Piece = tuple[int, int]
NOTHING: Piece = (0, 0)

# One or more collectives, returning the tensors that they wrote.
Job = Callable[[], list[torch.Tensor]]


class Window(Protocol):
    """A fixed amount of memory through which ranks pass data, one step at a time.

    In a step every rank calls `publish` or `deal`, which waits for all the others and compares their calls. It may
    then read what they sent, until it takes its next step. Steps happen inside `with window:`, which orders one
    collective after the last and breaks the group if it is abandoned half way.
    """

    name: str
    device: torch.device
    show_limit: int  # the most bytes that `publish` can take
    publish_limit: int  # bytes in one step of a longer message
    deal_limit: int  # bytes for each rank in one step
    one_shot_limit: int  # bytes up to which each of three or more ranks should sum everything itself
    timeout: float | None  # seconds that a step may wait, in place of the group's timeout
    has_graphs: bool  # whether collectives may run that Python does not see, and overwrite `published`

    def __enter__(self) -> "Window": ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    def publish(self, call: Call, source: int, nbytes: int) -> None:
        """Send the same bytes to every rank."""

    def deal(self, call: Call, pieces: Sequence[Piece]) -> None:
        """Send piece i to rank i."""

    def collect(self, pieces: Sequence[Piece]) -> None:
        """Copy what rank i sent into piece i."""

    def compile(self, reduction: Reduction) -> Any:
        """A kernel for `combine`."""

    def combine(self, kernel: Any, target: int, own: int, nbytes: int) -> None:
        """Reduce what the other ranks sent, with this rank's part read from `own`."""

    def published(self) -> tuple[torch.Tensor, ...]:
        """The bytes where each rank's last publication lies. The same place gives the same tuple."""

    def submit(self, job: Job, tensors: Sequence[torch.Tensor]) -> dist.Work:
        """Run `job`, which uses `tensors`, in its turn and without holding up the caller."""

    def check(self) -> None:
        """Raise if the group is known to be broken."""

    def fail(self, error: BaseException) -> None:
        """Break the group."""

    def finish(self, seconds: float = math.inf) -> None:
        """Wait for every collective that this rank has begun, then `check`. A GPU's stream gets `seconds`."""

    def close(self, is_patient: bool = True) -> None:
        """If patient, give the collectives that are queued on a GPU a moment to finish."""

"""The window in shared memory: a rank writes into its own slot, and its peers read from there.

Steps alternate between two slots. A rank can start to fill one only after every peer has announced the step in
between, and so has finished reading it. That is why a step needs one meeting and not two.
"""

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshfuse.collectives.call import Call, disagreement, late, stranded
from meshfuse.collectives.reductions import Reduction
from meshfuse.collectives.shm.combine import compile_combine
from meshfuse.collectives.shm.native import Context, Verdict
from meshfuse.collectives.shm.segment import SLOT_BYTES, Segment
from meshfuse.collectives.shm.turns import Turns
from meshfuse.collectives.window import Job, Piece

_CACHE_LINE = 64
# Small enough that a step's source, slots and target all stay in a core's own cache.
_STEP_BYTES = 256 << 10


class SharedWindow:
    name = "SHM"
    device = torch.device("cpu")
    one_shot_limit = 128 << 10
    show_limit = SLOT_BYTES
    publish_limit = _STEP_BYTES
    has_graphs = False

    def __init__(self, segment: Segment) -> None:
        team = self._team = segment.team
        self.deal_limit = min(_STEP_BYTES, SLOT_BYTES // team.size // _CACHE_LINE * _CACHE_LINE)
        self.timeout: float | None = None
        self._segment = segment
        self._turns = Turns()
        self._publish, self._copy = segment.sync.publish, segment.sync.copy

        self._slots = [[segment.slot(rank, half) for rank in range(team.size)] for half in (0, 1)]
        self._slot_bytes = [tuple(map(self._view, slots)) for slots in self._slots]
        self._half = 0
        self._offset = 0  # where in each slot the last step put this rank's bytes
        self._settings = Context(segment.header(0), 2 * SLOT_BYTES, team.rank, team.size, segment.spins)
        self._context = ctypes.addressof(self._settings)

    def __enter__(self) -> "SharedWindow":
        turns = self._turns
        turns.lock.acquire()
        if turns.waiting or self._segment.failure:
            try:
                turns.catch_up()
                self.check()
            except BaseException:
                turns.lock.release()
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._segment.fail(error)
        self._turns.lock.release()

    def publish(self, call: Call, source: int, nbytes: int) -> None:
        self._half ^= 1
        self._offset = 0
        code, count = call
        if verdict := self._publish(
            self._context, code, count, self._slots[self._half][self._team.rank], source, nbytes
        ):
            self._keep_waiting(call, verdict)

    def deal(self, call: Call, pieces: Sequence[Piece]) -> None:
        next_slot = self._slots[self._half ^ 1][self._team.rank]
        for rank, (source, nbytes) in enumerate(pieces):
            if nbytes:
                self._copy(next_slot + rank * self.deal_limit, source, nbytes)
        self.publish(call, 0, 0)
        self._offset = self._team.rank * self.deal_limit

    def collect(self, pieces: Sequence[Piece]) -> None:
        for slot, (target, nbytes) in zip(self._slots[self._half], pieces):
            if nbytes:
                self._copy(target, slot + self._offset, nbytes)

    def compile(self, reduction: Reduction) -> Any:
        return compile_combine(reduction)

    def combine(self, kernel: Any, target: int, own: int, nbytes: int) -> None:
        kernel(self._context, self._slots[self._half][0] + self._offset, own, target, nbytes)

    def published(self) -> tuple[torch.Tensor, ...]:
        return self._slot_bytes[self._half]

    def submit(self, job: Job, tensors: Sequence[torch.Tensor]) -> dist.Work:
        self.check()
        return self._turns.submit(job)

    def check(self) -> None:
        self._segment.check()

    def fail(self, error: BaseException) -> None:
        self._segment.fail(error)

    def finish(self, seconds: float = math.inf) -> None:
        with self:
            pass

    def close(self, is_patient: bool = True) -> None:
        self._segment.leave()
        self._turns.close()

    def _view(self, slot: int) -> torch.Tensor:
        return self._segment.bytes.narrow(0, slot - self._segment.address, SLOT_BYTES)

    def _keep_waiting(self, call: Call, verdict: int) -> None:
        """Native code comes back every few tens of milliseconds, so that Python can look around."""
        segment, team = self._segment, self._team
        step = segment.step(team.rank)
        timeout = self.timeout or team.timeout
        deadline = time.monotonic() + timeout
        while verdict == Verdict.STALLED:
            self.check()
            reasons = {}
            for rank, name in enumerate(team.global_ranks):
                # The fate is read first: a peer may take the step and then leave, and that is no fault.
                fate = None if rank == team.rank else segment.fate(rank)
                last_step = segment.step(rank)
                if not _is_before(last_step, step):
                    continue
                if fate is not None:
                    reasons[name] = fate
                elif time.monotonic() > deadline:
                    reasons[name] = late(timeout, segment.call(rank, last_step))
            if reasons:
                raise stranded(call, reasons)
            verdict = segment.sync.meet(self._context)
        if verdict == Verdict.DISAGREED:
            raise disagreement({name: segment.call(rank, step) for rank, name in enumerate(team.global_ranks)})


def _is_before(step: int, other: int) -> bool:
    """Compares by difference, because the counters wrap."""
    return ctypes.c_int32(step - other).value < 0

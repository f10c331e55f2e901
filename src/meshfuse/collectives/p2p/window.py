"""The window in CUDA peer memory. A step is one kernel, and reading what it brought is another."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshfuse.collectives.call import OPS, Call, unfinished
from meshfuse.collectives.p2p import kernels
from meshfuse.collectives.p2p.faults import Faults
from meshfuse.collectives.p2p.gpu import Gpu
from meshfuse.collectives.p2p.kernels import BLOCKS, FIRST_INBOX, INBOX_BYTES, ONE_SHOT_BYTES, THREADS
from meshfuse.collectives.p2p.order import Order
from meshfuse.collectives.reductions import Reduction
from meshfuse.collectives.team import Team
from meshfuse.collectives.window import Job, Piece
from meshfuse.collectives.work import StreamWork, poll
from meshfuse.errors import CollectiveError

# Collectives that are queued when the group is destroyed get this long before they are cancelled.
_CLOSING_SECONDS = 2
_BYTES_PER_BLOCK = 16 * THREADS


class PeerWindow:
    name = "P2P"
    one_shot_limit = ONE_SHOT_BYTES
    show_limit = publish_limit = deal_limit = INBOX_BYTES

    def __init__(self, team: Team, gpu: Gpu) -> None:
        self.device = gpu.device
        self.timeout: float | None = None
        self.has_graphs = False
        self.faults = Faults(team, gpu)
        self._team = team
        self._gpu = gpu
        self._deal = gpu.load(kernels.step_source(), "deal")
        self._collect = gpu.load(kernels.step_source(), "collect")

        self._lock = threading.RLock()
        self._order = Order(gpu)
        self._side_stream = torch.cuda.Stream(self.device, priority=-1)

        self._address = gpu.allocate_zeros(FIRST_INBOX + team.size * INBOX_BYTES)
        self._inboxes: tuple[torch.Tensor, ...] = ()
        self._step = kernels.Step(report=self.faults.device_address, rank=team.rank, size=team.size)

    def export(self) -> bytes:
        return self._gpu.export(self._address)

    def attach(self, exports: Sequence[bytes]) -> None:
        for rank, exported in enumerate(exports):
            self._step.windows[rank] = self._address if rank == self._team.rank else self._gpu.open(exported)
        window = self._gpu.view(self._address, FIRST_INBOX + self._team.size * INBOX_BYTES)
        self._inboxes = window[FIRST_INBOX:].split(INBOX_BYTES)

    def __enter__(self) -> "PeerWindow":
        self.check()
        self._lock.acquire()
        try:
            self._order.begin()
        except BaseException:
            self._lock.release()
            raise
        self.has_graphs = self._order.has_graphs
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._order.end()
            else:
                self.fail(error)
        finally:
            self._lock.release()

    def publish(self, call: Call, source: int, nbytes: int) -> None:
        self.deal(call, [(source, nbytes)] * self._team.size)

    def deal(self, call: Call, pieces: Sequence[Piece]) -> None:
        self._step.code, self._step.count = call
        self._step.timeout_ns = int((self.timeout or self._team.timeout) * 1e9)
        self._launch_step(self._deal, BLOCKS, pieces)

    def collect(self, pieces: Sequence[Piece]) -> None:
        if longest := max(nbytes for _, nbytes in pieces):
            self._launch_step(self._collect, math.ceil(longest / _BYTES_PER_BLOCK), pieces)

    def compile(self, reduction: Reduction) -> Any:
        return self._gpu.load(kernels.combine_source(reduction.dtype), "combine"), OPS.index(reduction.op)

    def combine(self, kernel: Any, target: int, own: int, nbytes: int) -> None:
        if nbytes:
            function, op = kernel
            operands = kernels.Operands(self._address, own, target, nbytes, self._team.rank, self._team.size, op)
            self._gpu.launch(function, math.ceil(nbytes / _BYTES_PER_BLOCK), self._order.stream, operands)

    def published(self) -> tuple[torch.Tensor, ...]:
        return self._inboxes

    def submit(self, job: Job, tensors: Sequence[torch.Tensor]) -> dist.Work:
        side = self._side_stream
        side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(side):
            outputs = job()
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(side)
            return StreamWork(self.device, outputs, self.check)

    def check(self) -> None:
        self.faults.check()

    def fail(self, error: BaseException) -> None:
        self.faults.fail(error)

    def finish(self, seconds: float = math.inf) -> None:
        with self:
            if not poll(self._order.is_idle, seconds):
                raise unfinished(seconds)
            self.check()

    def close(self, is_patient: bool = True) -> None:
        """The window stays allocated: a peer may yet write to it, and freeing it would wait for the whole GPU."""
        if is_patient:
            poll(self._order.is_idle, _CLOSING_SECONDS)
        self.fail(CollectiveError("it was destroyed"))
        if is_patient:
            # Cancelled kernels tell their peers. The stream may also be stuck on something that is not ours.
            poll(self._order.is_idle, _CLOSING_SECONDS)
        self.faults.close()

    def _launch_step(self, kernel: Any, blocks: int, pieces: Sequence[Piece]) -> None:
        size = self._team.size
        self._step.addresses[:size], self._step.lengths[:size] = zip(*pieces)
        self._gpu.launch(kernel, blocks, self._order.stream, self._step)

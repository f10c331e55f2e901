"""The "meshfuse" process group: it chooses a transport for each device, and sends every call there."""

import atexit
import math
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuse.collectives import net, operations, switches
from meshfuse.collectives.name import BACKEND
from meshfuse.collectives.shm.mailbox import Mailbox
from meshfuse.collectives.shm.segment import Segment
from meshfuse.collectives.shm.window import SharedWindow
from meshfuse.collectives.team import Team, Unavailable
from meshfuse.collectives.transport import Transport
from meshfuse.collectives.untraced import untraced
from meshfuse.collectives.work import FINISHED
from meshfuse.support import log

_SUM = dist.ReduceOp.SUM
_CPU = torch.device("cpu")


def _collective(net_method: str, operation: Callable[..., list[Tensor]]) -> Callable[..., dist.Work]:
    """A `ProcessGroup` method that runs `operation` on our own transport if there is one, else `net_method` on NET."""

    def method(group: "MeshfuseGroup", *arguments: Any, **keywords: Any) -> dist.Work:
        tensors = list(_tensors_in(arguments))
        # torch.distributed always ends with an options object. The C++ class has shorthands too, which NET serves.
        is_standard = tensors and not keywords and hasattr(arguments[-1], "asyncOp")
        transport = group.transport(tensors[0].device) if is_standard and not tensors[0].is_sparse else None
        if transport is None:
            return getattr(group.net, net_method)(*arguments, **keywords)

        def job() -> list[Tensor]:
            # Like any backend we write behind autograd's back. This mode may write to every kind of tensor.
            with torch.inference_mode():
                return operation(transport, *arguments)

        if arguments[-1].asyncOp:
            return transport.window.submit(job, tensors)
        job()
        return FINISHED

    return method


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


@untraced
class MeshfuseGroup(dist.ProcessGroup):
    def __init__(self, team: Team, nccl_options: Any) -> None:
        super().__init__(team.rank, team.size)  # type: ignore[call-arg]
        self._team = team
        self.segment: Segment | None = None
        self._mailbox: Mailbox | None = None
        self._shm = self._choose(_CPU, self._connect_shm, "Gloo")
        self._p2p: Transport | None = None
        self._has_tried_p2p = False
        self.net = net.connect(self._team, self, nccl_options)

        self._process_id = os.getpid()
        atexit.register(self._close)

    def transport(self, device: torch.device) -> Transport | None:
        """SHM, P2P, or None for NET. The first call for a GPU is a collective, since only now is the GPU known."""
        if device.type == "cpu":
            return self._shm
        if device.type != "cuda":
            return None
        if not self._has_tried_p2p:
            self._p2p = self._choose(device, lambda: self._connect_p2p(device), "NCCL")
            self._has_tried_p2p = True
        return self._p2p

    def allreduce(self, *arguments: Any, **keywords: Any) -> dist.Work:
        # The commonest call takes a few microseconds, so the general route would double its time.
        if self._shm and len(arguments) == 2:
            tensors, options = arguments
            is_blocking = type(options) is dist.AllreduceOptions and not options.asyncOp
            if is_blocking and options.reduceOp == _SUM and len(tensors) == 1:
                (tensor,) = tensors
                if tensor.is_cpu and operations.is_dense(tensor):
                    self._shm.sum_in_place(tensor)
                    return FINISHED
        return self._allreduce(*arguments, **keywords)

    _allreduce = _collective("allreduce", operations.all_reduce)
    allreduce_coalesced = _collective("allreduce_coalesced", operations.all_reduce)
    reduce = _collective("reduce", operations.reduce)
    broadcast = _collective("broadcast", operations.broadcast)
    allgather = _collective("allgather", operations.all_gather)
    reduce_scatter = _collective("reduce_scatter", operations.reduce_scatter)
    gather = _collective("gather", operations.gather)
    gather_single = _collective("gather_single", operations.gather_single)
    scatter = _collective("scatter", operations.scatter)
    alltoall = _collective("alltoall", operations.all_to_all)

    # torch 2.13 renamed these five.
    all_gather_single = _allgather_base = _collective("_allgather_base", operations.all_gather_single)
    reduce_scatter_single = _reduce_scatter_base = _collective("_reduce_scatter_base", operations.reduce_scatter_single)
    all_to_all_single = alltoall_base = _collective("alltoall_base", operations.all_to_all_single)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "allgather_into_tensor_coalesced", operations.all_gather_coalesced
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_tensor_coalesced", operations.reduce_scatter_coalesced
    )

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:  # type: ignore[override]
        """The hosts meet, each after its own work on the GPU is done, as with NCCL."""
        if not isinstance(opts, dist.BarrierOptions):
            timeout, opts = opts or timeout, dist.BarrierOptions()
            opts.timeout = timeout or opts.timeout
        # torch says "the group's timeout" with a negative one.
        seconds = opts.timeout.total_seconds() if opts.timeout > timedelta(0) else None
        if self._p2p:
            self._p2p.window.finish(seconds or math.inf)
        elif self._has_tried_p2p:
            torch.cuda.synchronize()

        shm = self._shm
        if shm is None:
            opts.device = _CPU
            opts.device_ids = []
            return self.net.barrier(opts)

        def job() -> list[Tensor]:
            shm.barrier(seconds)
            return []

        return shm.window.submit(job, [])

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if self._mailbox and tensors[0].is_cpu:
            return self._mailbox.send(*tensors, receiver=dstRank, tag=tag)
        return self.net.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if self._mailbox and tensors[0].is_cpu:
            return self._mailbox.recv(*tensors, sender=srcRank, tag=tag)
        return self.net.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        if self._mailbox and tensors[0].is_cpu:
            return self._mailbox.recv(*tensors, sender=None, tag=tag)
        return self.net.recv_anysource(tensors, tag)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "MeshfuseGroup | None":
        """A group of some of this one's ranks, or None on the others. Like this one it serves every device."""
        parent, ranks = self._team, list(ranks)
        if not ranks or len(set(ranks) & set(range(parent.size))) != len(ranks):
            raise ValueError(f"split_group needs distinct ranks from 0 to {parent.size - 1}, but got {ranks}")
        if parent.rank not in ranks:
            return None
        name = group_name or f"{parent.name}:split:{ranks}"
        store = dist.PrefixStore(f"split/{name}/{ranks[0]}", parent.store)
        global_ranks = [parent.global_ranks[rank] for rank in ranks]
        team = Team(name, ranks.index(parent.rank), global_ranks, store, timeout or parent.read_timeout())
        is_for_nccl = dist.is_nccl_available() and isinstance(opts, dist.ProcessGroupNCCL.Options)
        group = MeshfuseGroup(team, opts if is_for_nccl else None)
        group._set_group_name(name)  # type: ignore[arg-type]
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    splitGroup = split_group  # what C++ calls

    def get_group_store(self) -> dist.Store:
        return self._team.store

    def getBackendName(self) -> str:
        return BACKEND

    def shutdown(self) -> None:
        self._close()
        self.net.shutdown()

    def abort(self) -> None:
        self._close(is_patient=False)
        self.net.abort()

    def _close(self, is_patient: bool = True) -> None:
        atexit.unregister(self._close)
        if os.getpid() != self._process_id:
            return  # a forked child is exiting, and the rank goes on
        for transport in filter(None, (self._p2p, self._shm)):
            transport.window.close(is_patient)
        if self._mailbox:
            self._mailbox.close()

    def _choose(self, device: torch.device, connect: Callable[[], Transport], library: str) -> Transport | None:
        subject = f"group {self._team.name} of {self._team.size} ranks, on {device}"
        try:
            transport = connect()
        except Unavailable as reason:
            log.logger.info("%s: NET (%s), because %s", subject, library, reason)
            return None
        log.logger.info("%s: %s, because all ranks can map each other's memory", subject, transport.window.name)
        return transport

    def _connect_shm(self) -> Transport:
        self._team.require("shm/switch", switches.shm_is_off())
        self._team.require_one_machine("shm")
        segment = self.segment = Segment(self._team)
        self._mailbox = Mailbox(segment)
        return Transport(self._team, SharedWindow(segment))

    def _connect_p2p(self, device: torch.device) -> Transport:
        self._team.require("p2p/switch", switches.p2p_is_off())
        self._team.require_one_machine("p2p")
        self._team.require("p2p/vendor", "the GPU is not NVIDIA's" if torch.version.hip else None)
        # Imported here because only CUDA builds of torch come with cuda.bindings.
        from meshfuse.collectives.p2p.connect import connect

        return connect(self._team, device, self.segment)

"""Runs the collectives of compiled programs: on our transport where there is one, else through torch.distributed.

Every tensor here is dense, and results come before operands.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from meshfuse.collectives.direct import Transport, one_step_limit, transport_for
from meshfuse.collectives.work import FINISHED
from meshfuse.errors import CollectiveError
from meshfuse.graph.ops.collective import Collective, Team

# Handing a smaller message to another thread or stream takes longer than sending it.
_LEAST_BACKGROUND_BYTES = 256 << 10
_TRANSFER_TAG = 0x6D66  # keeps our messages apart from the user's own

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def channel_for(collective: Collective) -> "GroupChannel | RoutedChannel | TransferChannel":
    if collective.is_routed:
        return RoutedChannel(collective)
    return TransferChannel(collective) if collective.team.group is None else GroupChannel(collective)


def perform(collective: Collective, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Run a collective once, outside any program."""
    channel_for(collective).run(*results, *operands)


def find_group(name: str) -> dist.ProcessGroup:
    try:
        return _resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        raise CollectiveError(
            f"this program communicates on the process group {name!r}, which does not exist: has it been destroyed?"
        ) from None


def can_show(collective: Collective, device: torch.device, nbytes: int) -> bool:
    """Whether `GroupChannel.show` is likely to find its peers' memory. Asking communicates nothing."""
    if collective.team.group is None or collective.team.size == 1 or not dist.is_initialized():
        return False
    return 0 < nbytes <= one_step_limit(find_group(collective.team.group), device)


class GroupChannel:
    """A collective on a process group. `run` blocks, and `start` returns something to `wait` for."""

    def __init__(self, collective: Collective) -> None:
        assert collective.team.group is not None
        self._collective = collective
        self._name = collective.team.group
        self._group: Any = None
        self._transport: Transport | None = None
        self._direct: Any = None

    def run(self, result: Tensor, operand: Tensor) -> None:
        if self._connect(operand):
            self._direct(result, operand)
        else:
            self._through_torch(result, operand, is_async=False)

    def start(self, result: Tensor, operand: Tensor) -> dist.Work:
        transport = self._connect(operand)
        if transport is None:
            return self._through_torch(result, operand, is_async=True)

        if max(result.nbytes, operand.nbytes) < _LEAST_BACKGROUND_BYTES:
            self._direct(result, operand)
            return FINISHED

        def job() -> list[Tensor]:
            with torch.inference_mode():  # another thread may run this, with autograd on
                self._direct(result, operand)
            return [result]

        return transport.window.submit(job, [result, operand])

    def show(self, operand: Tensor) -> Sequence[Tensor]:
        """One term for each rank, whose sum is the all-reduce. They last until the group's next collective.

        To its peers this rank does an ordinary all-reduce, so ranks need not agree on which ones to fuse.
        """
        transport = self._connect(operand)
        if transport and operand.nbytes <= transport.one_step_limit:
            return transport.show(operand)
        total = torch.empty_like(operand)
        self.run(total, operand)
        nothing = torch.full_like(operand, -0.0)  # the one number whose addition changes no bit
        return [total] + [nothing] * (self._collective.team.size - 1)

    def show_copies(self, operand: Tensor) -> Sequence[Tensor]:
        return [term.clone() for term in self.show(operand)]

    def _connect(self, tensor: Tensor) -> Transport | None:
        """Not before the first run, since connecting GPUs is itself a collective. A name may pass to a new group."""
        group = find_group(self._name)
        if group is not self._group:
            self._transport = transport_for(group, tensor.device)
            self._direct = self._transport and _bound(self._collective, self._transport)
            self._group = group
        return self._transport

    def _through_torch(self, result: Tensor, operand: Tensor, is_async: bool) -> Any:
        collective = self._collective
        if not result.numel() and not collective.counts:
            return FINISHED
        options = {"group": self._group, "async_op": is_async}
        if collective.reduction:
            options["op"] = getattr(dist.ReduceOp, collective.reduction.upper())
        match collective.kind:
            case "all_reduce":
                return dist.all_reduce(_filled(result, operand), **options)
            case "broadcast":
                return dist.broadcast(_bytes(_filled(result, operand)), collective.root, **options)
            case "reduce_scatter":
                return _reduce_scatter(_flat(result), _flat(operand), **options)
            case "all_gather":
                return _all_gather(_bytes(result), _bytes(operand), **options)
        splits = [[count * result.itemsize for count in counts] for counts in collective.counts]
        arriving, leaving = splits or (None, None)
        return dist.all_to_all_single(_bytes(result), _bytes(operand), arriving, leaving, **options)


def _bound(collective: Collective, transport: Transport) -> Callable[[Tensor, Tensor], None]:
    """The transport's method, as a function of the result and the operand."""
    if collective.root is not None:
        root = collective.team.group_ranks.index(collective.root)
        return lambda result, operand: transport.broadcast(_filled(result, operand), root)
    if collective.counts:
        return lambda result, operand: transport.all_to_all_uneven(result, operand, *collective.counts)
    method = getattr(transport, collective.kind)
    return functools.partial(method, op=collective.reduction) if collective.reduction else method


class RepeatedGather(GroupChannel):
    """A small all-gather from one tensor into another, the same two each time."""

    def __init__(self, team: Team, result: Tensor, operand: Tensor) -> None:
        super().__init__(Collective("all_gather", team))
        self._result, self._operand = result, operand
        self._prepared: Any = None

    def repeat(self) -> None:
        if find_group(self._name) is not self._group:
            transport = self._connect(self._operand)
            self._prepared = transport and transport.prepare_all_gather(self._result, self._operand)
        if self._prepared:
            self._prepared()
        else:
            self.run(self._result, self._operand)


class RoutedChannel:
    """An all-to-all whose counts of rows change from call to call."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective

    def run(self, *tensors: Tensor) -> None:
        self._for_call(*tensors).run(*tensors[:2])

    def start(self, *tensors: Tensor) -> dist.Work:
        return self._for_call(*tensors).start(*tensors[:2])

    def _for_call(self, result: Tensor, operand: Tensor, rows: Tensor) -> GroupChannel:
        leaving, arriving = (rows * operand.size(1)).tolist()
        return GroupChannel(replace(self._collective, counts=(tuple(arriving), tuple(leaving))))


class TransferChannel:
    """Sends and receives on the default group."""

    def __init__(self, collective: Collective) -> None:
        rank = collective.team.rank
        routes = [(sender, rank) for sender in collective.senders] + [(rank, to) for to in collective.receivers]
        self._rank = rank
        # NCCL runs a rank's messages one at a time. If all ranks follow one order, none can block another for good.
        self._messages = sorted((sender, receiver, number) for number, (sender, receiver) in enumerate(routes))

    def run(self, *tensors: Tensor) -> None:
        self.start(*tensors).wait()

    def start(self, *tensors: Tensor) -> "_Works":
        return _Works(
            dist.isend(_bytes(tensors[number]), receiver, tag=_TRANSFER_TAG)
            if sender == self._rank
            else dist.irecv(_bytes(tensors[number]), sender, tag=_TRANSFER_TAG)
            for sender, receiver, number in self._messages
        )


class _Works(list[Any]):
    def wait(self) -> None:
        for work in self:
            work.wait()


def _filled(result: Tensor, operand: Tensor) -> Tensor:
    """For a collective that works in place."""
    return result if result is operand else _flat(result).copy_(_flat(operand))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    """Gloo and NCCL know few dtypes, and need none to move data."""
    return _flat(tensor).view(torch.uint8)

"""Send and recv over shared memory. They involve two ranks only, so they run beside the collectives, not in turn."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfuse.collectives.call import Call, disagreement, dtype_of, encode, stranded
from meshfuse.collectives.operations import dense, is_dense
from meshfuse.collectives.shm.background import Background
from meshfuse.collectives.shm.channel import Channel, Envelope
from meshfuse.collectives.shm.segment import Segment
from meshfuse.collectives.work import HostWork, Promise


@dataclass(eq=False)
class _Request:
    """A send or a recv that the user asked for."""

    call: Call
    tensor: Tensor
    peer: int | None  # None for a recv from anyone
    tag: int
    work: HostWork


@dataclass(eq=False)
class _Message:
    """Bytes on their way through a channel. An arrival has no request if a recv with a later tag is waiting."""

    peer: int
    envelope: Envelope
    buffer: Tensor
    request: _Request | None
    moved: int = 0

    def move(self, transfer: Callable[[int, int], int]) -> bool:
        """Move one cell's worth, and return whether that was the last."""
        self.moved += transfer(self.buffer.data_ptr() + self.moved, self.buffer.nbytes - self.moved)
        return self.moved == self.buffer.nbytes


class Mailbox:
    def __init__(self, segment: Segment) -> None:
        team = self._team = segment.team
        self._segment = segment
        self._to = [Channel(segment, team.rank, peer) for peer in range(team.size)]
        self._from = [Channel(segment, peer, team.rank) for peer in range(team.size)]
        self._background = Background("meshfuse send and recv")

        self._lock = threading.RLock()  # guards all below
        self._open: list[_Request] = []
        self._unmatched: list[_Request] = []
        self._leaving: dict[int, collections.deque[_Message]] = collections.defaultdict(collections.deque)
        self._arriving: dict[int, _Message] = {}
        self._early: list[_Message] = []
        self._is_background_busy = False

    def send(self, tensor: Tensor, *, receiver: int, tag: int) -> HostWork:
        request = self._request("send", tensor, receiver, tag)
        message = _Message(receiver, Envelope(tag, request.call), dense(tensor), request)
        with self._lock:
            self._open.append(request)
            self._leaving[receiver].append(message)
        return self._start(request)

    def recv(self, tensor: Tensor, *, sender: int | None, tag: int) -> HostWork:
        request = self._request("recv", tensor, sender, tag)
        with self._lock:
            self._open.append(request)
            self._unmatched.append(request)
        return self._start(request)

    def close(self) -> None:
        self._segment.leave()
        self._segment.sync.advance(self._segment.doorbell(self._team.rank))
        self._background.stop()

    def _request(self, kind: str, tensor: Tensor, peer: int | None, tag: int) -> _Request:
        self._segment.check()
        if peer is not None and not 0 <= peer < self._team.size:
            raise ValueError(f"{kind} names rank {peer}, in a group of {self._team.size} ranks")
        call = encode(kind, tensor.dtype), tensor.numel()
        return _Request(call, tensor, peer, tag, HostWork(self._lend_a_hand))

    def _start(self, request: _Request) -> HostWork:
        self._poll(is_stalled=False)
        with self._lock:
            if self._open and not self._is_background_busy:
                self._is_background_busy = True
                self._background.run(lambda: self._drive(self._release_background, spins=0))
        return request.work

    def _release_background(self) -> bool:
        """Whether the background thread may stop, which it then must."""
        with self._lock:
            self._is_background_busy = self._is_background_busy and bool(self._open)
            return not self._is_background_busy

    def _lend_a_hand(self, promise: Promise) -> None:
        self._drive(promise.done, self._segment.spins)

    def _drive(self, is_done: Callable[[], bool], spins: int) -> None:
        """Move every open request along."""
        sync, doorbell = self._segment.sync, self._segment.doorbell(self._team.rank)
        is_stalled = False
        while not is_done():
            rings = sync.peek(doorbell)
            self._poll(is_stalled)
            if is_done():
                return
            is_stalled = not sync.wait_for(doorbell, rings + 1, spins)

    def _poll(self, is_stalled: bool) -> None:
        with self._lock:
            try:
                self._segment.check()
                # Fates are read first: a peer may send and then leave, and that is no fault.
                fates = self._fates() if is_stalled else {}
                self._push()
                self._pull()
                for request in self._open:
                    self._check_peers(request, fates)
            except BaseException as error:
                self._segment.fail(error)
                while self._open:
                    self._open.pop().work.promise.set_exception(error)
                if not isinstance(error, Exception):
                    raise

    def _push(self) -> None:
        for receiver, messages in list(self._leaving.items()):
            channel = self._to[receiver]
            while messages and not channel.is_full():
                message = messages[0]
                if message.move(functools.partial(channel.write, message.envelope)):
                    self._finish(messages.popleft())

    def _pull(self) -> None:
        self._deliver_early()
        for sender, channel in enumerate(self._from):
            while self._is_awaited(sender) and not channel.is_empty():
                if sender not in self._arriving:
                    self._arriving[sender] = self._accept(sender, channel.next_envelope())
                if self._arriving[sender].move(channel.read):
                    message = self._arriving.pop(sender)
                    if message.request:
                        self._finish(message)
                    else:
                        self._early.append(message)
                        self._deliver_early()

    def _is_awaited(self, sender: int) -> bool:
        return sender in self._arriving or any(request.peer in (sender, None) for request in self._unmatched)

    def _accept(self, sender: int, envelope: Envelope) -> _Message:
        request = self._match(sender, envelope)
        if request and is_dense(request.tensor):
            return _Message(sender, envelope, dense(request.tensor), request)
        _, count = envelope.call
        return _Message(sender, envelope, torch.empty(count, dtype=dtype_of(envelope.call), device="cpu"), request)

    def _deliver_early(self) -> None:
        for message in list(self._early):
            if message.request is None and (request := self._match(message.peer, message.envelope)):
                message.request = request
                self._early.remove(message)
                self._finish(message)

    def _match(self, sender: int, envelope: Envelope) -> _Request | None:
        """Take the oldest recv that this message is for."""
        for request in self._unmatched:
            if request.peer in (sender, None) and request.tag == envelope.tag:
                if envelope.call != (encode("send", request.tensor.dtype), request.tensor.numel()):
                    names = self._team.global_ranks
                    raise disagreement({names[sender]: envelope.call, names[self._team.rank]: request.call})
                self._unmatched.remove(request)
                request.peer = request.work.sender = sender
                return request
        return None

    def _finish(self, message: _Message) -> None:
        request = message.request
        assert request is not None
        is_recv = request.work.sender is not None
        if is_recv and message.buffer is not request.tensor:
            with torch.inference_mode():
                request.tensor.copy_(message.buffer.view(request.tensor.shape))
        self._open.remove(request)
        request.work.promise.set_result([request.tensor])

    def _fates(self) -> dict[int, str | None]:
        return {rank: self._segment.fate(rank) for rank in range(self._team.size) if rank != self._team.rank}

    def _check_peers(self, request: _Request, fates: dict[int, str | None]) -> None:
        team = self._team
        peers = [rank for rank in range(team.size) if rank != team.rank] if request.peer is None else [request.peer]
        is_hopeless = all(fates.get(peer) for peer in peers)
        # As with Gloo the clock starts at the wait, so a recv may be posted long before its message is due.
        since = request.work.awaited_since
        if is_hopeless or (since is not None and time.monotonic() > since + team.timeout):
            silence = f"did not answer tag {request.tag} within {team.timeout:g} s"
            raise stranded(request.call, {team.global_ranks[peer]: fates.get(peer) or silence for peer in peers})

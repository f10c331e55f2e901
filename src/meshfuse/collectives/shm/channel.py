"""A one-way queue in shared memory from one rank to another."""

import ctypes
import struct
from typing import NamedTuple

from meshfuse.collectives.call import Call
from meshfuse.collectives.shm.segment import CHANNEL_BYTES, Segment

# Two counters, each on a cache line of its own, then a ring of cells. A cell is an envelope and a part of a message.
_WRITTEN = 0
_READ = 128
_RING = 256
_CELLS = 4
_CELL_BYTES = (CHANNEL_BYTES - _RING) // _CELLS
_ENVELOPE_BYTES = 64
_PAYLOAD_BYTES = _CELL_BYTES - _ENVELOPE_BYTES
_ENVELOPE = struct.Struct("qqq")


class Envelope(NamedTuple):
    tag: int
    call: Call


class Channel:
    def __init__(self, segment: Segment, sender: int, receiver: int) -> None:
        self._sync = segment.sync
        self._address = segment.channel(sender, receiver)
        self._sender_doorbell = segment.doorbell(sender)
        self._receiver_doorbell = segment.doorbell(receiver)

    def is_full(self) -> bool:
        return self._backlog() == _CELLS

    def is_empty(self) -> bool:
        return self._backlog() == 0

    def write(self, envelope: Envelope, source: int, remaining: int) -> int:
        """Fill one cell, and return how many of the remaining bytes it took."""
        cell, nbytes = self._cell(_WRITTEN), min(remaining, _PAYLOAD_BYTES)
        ctypes.memmove(cell, _ENVELOPE.pack(envelope.tag, *envelope.call), _ENVELOPE.size)
        self._sync.copy(cell + _ENVELOPE_BYTES, source, nbytes)
        self._sync.advance(self._address + _WRITTEN)
        self._sync.advance(self._receiver_doorbell)
        return nbytes

    def next_envelope(self) -> Envelope:
        tag, code, count = _ENVELOPE.unpack(ctypes.string_at(self._cell(_READ), _ENVELOPE.size))
        return Envelope(tag, (code, count))

    def read(self, target: int, remaining: int) -> int:
        """Empty one cell, and return how many of the remaining bytes it held."""
        nbytes = min(remaining, _PAYLOAD_BYTES)
        self._sync.copy(target, self._cell(_READ) + _ENVELOPE_BYTES, nbytes)
        self._sync.advance(self._address + _READ)
        self._sync.advance(self._sender_doorbell)
        return nbytes

    def _backlog(self) -> int:
        return (self._sync.peek(self._address + _WRITTEN) - self._sync.peek(self._address + _READ)) % 2**32

    def _cell(self, counter: int) -> int:
        return self._address + _RING + self._sync.peek(self._address + counter) % _CELLS * _CELL_BYTES

"""The meetings that some ranks hold after each trace, on any backend, and why a rank is missing from one."""

import atexit
import contextlib
import hashlib
import json
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from meshfuse.collectives.keys import Exchange, Handshake
from meshfuse.collectives.presence import Gathering, Reasons, departures, our_group_of, wait_for
from meshfuse.errors import CollectiveError

_REPORT_SECONDS = 0.5

# For each default group, and each set of its ranks.
_rolls: "weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Roll]]" = weakref.WeakKeyDictionary()


def roll_of(ranks: Sequence[int], store: dist.Store) -> "Roll":
    """`store` is the default group's. Its timeout is how long a meeting waits for a rank that may yet come."""
    rolls, key = _rolls.setdefault(dist.group.WORLD, {}), tuple(ranks)
    if key not in rolls:
        rolls[key] = Roll(key, store)
    return rolls[key]


class Roll:
    """A rank's position is how many meetings it has attended, and how many calls it has begun since the last.

    A peer that is further on, and has not answered, skipped the meeting. One that is slow to compile is never ahead.
    """

    def __init__(self, ranks: tuple[int, ...], store: dist.Store) -> None:
        self.calls = 0
        self._meetings = 0
        self._ranks, self._rank = ranks, dist.get_rank()
        self._store = store
        self._handshake: Handshake | None = None
        self._keys: dist.Store | None = None
        self._last_seen = self._last_reported = self._position

    def meet(self, answer: str) -> list[str]:
        """Every rank's answer."""
        with self._attending(answer) as answers:
            try:
                self._wait_for(answers)
            except CollectiveError:
                answers.withdraw(self._rank)  # the missing ranks' next meeting is still this one
                raise
            return answers.values()

    def tell(self, answer: str) -> None:
        """Attend without waiting for the answers. The first meeting must still wait for the handshake."""
        with self._attending(answer):
            pass

    def report_standstill(self) -> None:
        """Post this rank's position once it has stopped changing. A rank that keeps running costs the store nothing."""
        position = self._position
        if position == self._last_seen != self._last_reported:
            self._report(position)
        self._last_seen = position

    @property
    def _position(self) -> list[int]:
        return [self._meetings, self.calls]

    @contextlib.contextmanager
    def _attending(self, answer: str) -> Iterator[Exchange]:
        try:
            answers = Exchange(self._keys or self._shake_hands(), self._ranks, f"meeting {self._meetings}")
            answers.post(self._rank, answer)
            yield answers
        except dist.DistNetworkError as error:  # the store may have lived in a rank's process
            raise self._failure(departures(self._ranks) or {0: "or the launcher has closed the store"}) from error
        # In this order the reporting thread never sees a position that the rank has not reached.
        self.calls = 0
        self._meetings += 1

    def _shake_hands(self) -> dist.Store:
        if self._handshake is None:
            name = hashlib.sha256(repr(self._ranks).encode()).hexdigest()[:16]
            store = dist.PrefixStore(f"meshfuse/programs/{name}", self._store)
            self._handshake = Handshake(store, self._ranks, self._rank)
        self._wait_for(self._handshake)
        self._keys = self._handshake.keys
        self._report(self._position)
        if len(self._ranks) > 1:
            _Reporter(self)
        return self._keys

    def _wait_for(self, gathering: Gathering) -> None:
        seconds = self._store.timeout.total_seconds()  # type: ignore[attr-defined]
        if reasons := wait_for(gathering, seconds, self._obstacles):
            late = f"did not arrive within {seconds:g} s"
            raise self._failure({rank: reason or late for rank, reason in reasons.items()})

    def _obstacles(self, ranks: Sequence[int]) -> Reasons:
        reasons: Reasons = {}
        if self._keys and (positions := Exchange(self._keys, ranks, "position")).is_complete():
            ahead = [rank for rank, theirs in zip(ranks, positions.values()) if json.loads(theirs) > self._position]
            reasons |= dict.fromkeys(ahead, "has gone on with a program that it compiled before")
        if group := our_group_of(ranks):
            reasons |= group.obstacles()
        return reasons | departures(ranks)

    def _report(self, position: list[int]) -> None:
        assert self._keys is not None
        Exchange(self._keys, self._ranks, "position").post(self._rank, json.dumps(position))
        self._last_reported = position

    def _failure(self, reasons: Reasons) -> CollectiveError:
        """The error, which also goes to any peer that is waiting for this rank on SHM or P2P."""
        lines = [
            f"rank {self._rank} compiled a program, but ranks {sorted(reasons)} did not:",
            *(f"  rank {rank} {reason}" for rank, reason in reasons.items()),
            "Every rank of a mesh must make the same calls, with the same shapes, strides and constants.",
        ]
        error = CollectiveError("\n".join(lines))
        if group := our_group_of(self._ranks):
            group.give_up(error)
        return error


class _Reporter:
    """A thread that speaks for a rank while it is blocked in a collective. It ends with the roll or the store."""

    def __init__(self, roll: Roll) -> None:
        self._report = weakref.WeakMethod(roll.report_standstill)
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="meshfuse position", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, as the next meeting will say
            while not self._is_stopped.wait(_REPORT_SECONDS) and (report := self._report()):
                report()
                del report  # which would keep the roll alive
        atexit.unregister(self._stop)

    def _stop(self) -> None:
        """A thread that is inside the store when Python shuts down aborts the process."""
        self._is_stopped.set()
        self._thread.join(_REPORT_SECONDS)

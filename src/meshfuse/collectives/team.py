"""The ranks of a group, and how they compare notes through the store before they have any other way to talk."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from meshfuse.collectives.keys import Exchange, Handshake
from meshfuse.collectives.presence import Gathering, wait_for
from meshfuse.errors import CollectiveError


class Unavailable(Exception):
    """A transport cannot serve this group. Every rank raises it, with the same reason."""


class Team:
    """Making one waits for all its ranks. Its `store` is empty at first, whatever the given one holds."""

    def __init__(
        self, name: str, rank: int, global_ranks: Sequence[int], store: dist.Store, timeout: timedelta
    ) -> None:
        self.name = name
        self.rank = rank
        self.size = len(global_ranks)
        self.global_ranks = tuple(global_ranks)  # what messages call the ranks
        self.read_timeout: Callable[[], timedelta] = lambda: timeout

        handshake = Handshake(store, self.global_ranks, self.global_ranks[rank])
        self._wait_for(handshake)
        self.store = handshake.keys

    @property
    def timeout(self) -> float:
        """In seconds. The user may change it at any time."""
        return self.read_timeout().total_seconds()

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, which must fit in JSON. Each topic is used once."""
        exchange = Exchange(self.store, self.global_ranks, topic)
        exchange.post(self.global_ranks[self.rank], json.dumps(value))
        self._wait_for(exchange)
        return [json.loads(answer) for answer in exchange.values()]

    def require(self, topic: str, objection: str | None) -> None:
        """Go on only if no rank objects, so that all fall back together."""
        for rank, theirs in zip(self.global_ranks, self.exchange(topic, objection)):
            if theirs is not None:
                raise Unavailable(f"on rank {rank}, {theirs}")

    @contextlib.contextmanager
    def together(self, activity: str, failure: type[Exception]) -> Iterator[None]:
        """Go on only if the block raises no `failure` on any rank."""
        objection = None
        try:
            yield
        except failure as error:
            objection = f"{activity} failed: {error}"
        self.require(activity, objection)

    def require_one_machine(self, topic: str) -> None:
        machine = socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()
        machines = {tuple(theirs) for theirs in self.exchange(f"{topic}/machine", machine)}
        if len(machines) > 1:
            raise Unavailable(f"the ranks are on {len(machines)} machines")

    def _wait_for(self, gathering: Gathering) -> None:
        seconds = self.timeout
        reasons = wait_for(gathering, seconds)
        if reasons:
            late = f"did not join group {self.name} within {seconds:g} s"
            lines = [f"  rank {rank} {reason or late}" for rank, reason in reasons.items()]
            raise CollectiveError("\n".join([f"group {self.name} cannot be set up:", *lines]))

"""The ranks of a group, and how they compare notes through the store before they have any other way to talk."""

import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from meshfuse.errors import CollectiveError


class Unavailable(Exception):
    """A transport cannot serve this group. Every rank raises it, with the same reason."""


@dataclass(frozen=True)
class Team:
    name: str
    rank: int
    global_ranks: tuple[int, ...]  # what messages call the ranks
    store: dist.Store
    timeout: float  # seconds

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, which must fit in JSON. Each topic is used once."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        start = time.monotonic()
        # Polling, unlike the store's own wait, can be interrupted by Ctrl-C.
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if waited > self.timeout:
                missing = [f"rank {rank}" for rank, key in zip(self.global_ranks, keys) if not self.store.check([key])]
                raise CollectiveError(f"{', '.join(missing)} did not join group {self.name} within {self.timeout:g} s")
            time.sleep(min(0.001 + waited / 10, 0.1))
        return [json.loads(answer) for answer in self.store.multi_get(keys)]

    def require(self, topic: str, objection: str | None) -> None:
        """Go on only if no rank objects, so that all fall back together."""
        for rank, theirs in zip(self.global_ranks, self.exchange(topic, objection)):
            if theirs is not None:
                raise Unavailable(f"on rank {rank}, {theirs}")

    def require_one_machine(self, topic: str, switch: str) -> None:
        """`switch` names the environment variable that turns the transport off."""
        is_off = os.environ.get(switch, "0") not in ("", "0")
        self.require(f"{topic}/switch", f"{switch} is set" if is_off else None)
        machine = socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()
        machines = {tuple(theirs) for theirs in self.exchange(f"{topic}/machine", machine)}
        if len(machines) > 1:
            raise Unavailable(f"the ranks are on {len(machines)} machines")

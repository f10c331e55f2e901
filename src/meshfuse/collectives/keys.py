"""The ways in which ranks gather in a store, which may hold the keys of earlier groups and of dead processes."""

import secrets
from collections.abc import Sequence

import torch.distributed as dist


class Handshake:
    """Gives some ranks keys that nobody has used before. `keys` is ready once this is complete.

    Each rank posts a random greeting. The first rank answers with a random prefix, under the greeting's own name, so
    an answer cannot be older than its question. Counting arrivals would fail once a rank had died half way.
    """

    keys: dist.Store

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        self.ranks = ranks
        self._store = store
        self._rank = rank
        self._is_first = rank == ranks[0]
        self._secret = secrets.token_hex(12)  # the first rank's prefix, or another's greeting
        self._awaited = set(ranks[1:] if self._is_first else ranks[:1])
        if self._is_first:
            self.keys = dist.PrefixStore(self._secret, store)
        else:
            store.set(f"greeting/{rank}", self._secret)

    def is_complete(self) -> bool:
        take_turn = self._answer if self._is_first else self._read_answer
        self._awaited = {rank for rank in self._awaited if not take_turn(rank)}
        return not self._awaited

    def has_arrived(self, rank: int) -> bool:
        if self._is_first:
            return rank == self._rank or self.keys.check([f"answered/{rank}"])
        return self._store.check([f"answer/{self._secret}" if rank == self.ranks[0] else f"greeting/{rank}"])

    def _answer(self, rank: int) -> bool:
        """Answer the rank's latest greeting, and return whether it has heard."""
        if not self._store.check([f"greeting/{rank}"]):
            return False
        # Read first: once the rank has heard, its next greeting is for another handshake.
        greeting = self._store.get(f"greeting/{rank}").decode()
        if self.has_arrived(rank):
            return True
        self._store.set(f"answer/{greeting}", self._secret)
        return False

    def _read_answer(self, first_rank: int) -> bool:
        if not self.has_arrived(first_rank):
            return False
        self.keys = dist.PrefixStore(self._store.get(f"answer/{self._secret}").decode(), self._store)
        self.keys.set(f"answered/{self._rank}", "")
        return True


class Exchange:
    """One value from each rank, under a topic that is new to the store."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], topic: str) -> None:
        self.ranks = ranks
        self._store = store
        self._keys = {rank: f"{topic}/{rank}" for rank in ranks}

    def post(self, rank: int, value: str) -> None:
        self._store.set(self._keys[rank], value)

    def is_complete(self) -> bool:
        return self._store.check(list(self._keys.values()))

    def has_arrived(self, rank: int) -> bool:
        return self._store.check([self._keys[rank]])

    def values(self) -> list[str]:
        return [value.decode() for value in self._store.multi_get(list(self._keys.values()))]

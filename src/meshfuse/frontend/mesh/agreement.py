"""Ranks compare their programs through the store before the first collective, where a difference could only hang."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from datetime import timedelta

import torch.distributed as dist

from meshfuse.errors import CollectiveError, ShardingError
from meshfuse.frontend.mesh.meshes import sharding_error
from meshfuse.frontend.torch_internals import default_store

_FAILED = "failed: "
_DEVICE_INDEX = re.compile(r"(?<=device\(type=)('\w+'), index=\d+")


def digest_of(texts: Iterable[str]) -> str:
    """Each rank has its own GPU, which is no difference between programs."""
    return hashlib.sha256(_DEVICE_INDEX.sub(r"\1", "\n".join(texts)).encode()).hexdigest()


class Meeting:
    """One rank's attendance at the next meeting of some ranks. There is one for each trace."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks, self._rank = ranks, dist.get_rank()
        self._store = dist.PrefixStore(f"meshfuse/programs/{digest_of(map(str, ranks))[:16]}", default_store())
        self._number = self._store.add(f"meetings of {self._rank}", 1)

    def excuse(self, error: ShardingError) -> None:
        """Tell the others at once why this rank will not come."""
        self._store.set(self._key(self._rank), f"{_FAILED}{error}")

    def agree_on(self, digest: str) -> None:
        self._store.set(self._key(self._rank), digest)
        patience: timedelta = default_store().timeout  # type: ignore[attr-defined]
        try:
            self._store.wait([self._key(rank) for rank in self._ranks], patience)
        except RuntimeError as error:
            absent = [rank for rank in self._ranks if not self._store.check([self._key(rank)])]
            raise CollectiveError(
                f"rank {self._rank} compiled a program, but ranks {absent} did not within {patience}. "
                "Every rank of a mesh must make the same calls, with the same shapes, strides and constants."
            ) from error

        ranks_by_answer: dict[str, list[int]] = {}
        for rank in self._ranks:
            ranks_by_answer.setdefault(self._store.get(self._key(rank)).decode(), []).append(rank)
        for answer, ranks in ranks_by_answer.items():
            if answer.startswith(_FAILED):
                raise ShardingError(f"ranks {ranks} cannot make this call: {answer.removeprefix(_FAILED)}")
        if len(ranks_by_answer) > 1:
            groups = "; ".join(f"ranks {ranks} have {answer[:8]}" for answer, ranks in ranks_by_answer.items())
            raise sharding_error(
                f"the ranks compiled different programs: {groups}. Shapes, dtypes, placements, `requires_grad` and "
                "Python values must be the same on all. MESHFUSE_DUMP=folder writes out each rank's program."
            )

    def _key(self, rank: int) -> str:
        return f"{self._number}/{rank}"

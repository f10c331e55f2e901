"""Ranks compare their programs through the store before the first collective, where a difference could only hang."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from meshfuse.collectives.roll import roll_of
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
        # A rank outside the meshes takes no part in the program, and nobody waits for it.
        self._ranks = ranks if dist.get_rank() in ranks else [dist.get_rank()]
        self._roll = roll_of(self._ranks, default_store())

    def excuse(self, error: ShardingError) -> None:
        """Tell the others why this rank will not come."""
        with contextlib.suppress(CollectiveError):  # the caller has a better error to raise
            self._roll.tell(f"{_FAILED}{error}")

    def agree_on(self, digest: str) -> None:
        ranks_by_answer: dict[str, list[int]] = {}
        for rank, answer in zip(self._ranks, self._roll.meet(digest)):
            ranks_by_answer.setdefault(answer, []).append(rank)
        for answer, ranks in ranks_by_answer.items():
            if answer.startswith(_FAILED):
                raise ShardingError(f"ranks {ranks} cannot make this call: {answer.removeprefix(_FAILED)}")
        if len(ranks_by_answer) > 1:
            groups = "; ".join(f"ranks {ranks} have {answer[:8]}" for answer, ranks in ranks_by_answer.items())
            raise sharding_error(
                f"the ranks compiled different programs: {groups}. Shapes, dtypes, placements, `requires_grad` and "
                "Python values must be the same on all. MESHFUSE_DUMP=folder writes out each rank's program."
            )

    def count_call(self) -> None:
        """For each call of the agreed program, before its first collective. A peer that traces instead hears of it."""
        self._roll.calls += 1

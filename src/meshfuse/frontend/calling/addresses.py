"""Notices quickly that a call's tensors lie where they did before, as a model's hundreds of weights do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshfuse.support.torch_runtime import are_at


@dataclass(frozen=True)
class Addresses:
    """Where the arguments at some positions lay in one call."""

    positions: list[int]
    by_position: list[int | None]

    @staticmethod
    def of(args: Sequence[Any], positions: Sequence[int]) -> "Addresses":
        by_position: list[int | None] = [None] * len(args)
        for position in positions:
            by_position[position] = args[position].data_ptr()
        return Addresses(list(positions), by_position)

    def hold_for(self, args: list[Any]) -> bool:
        return are_at(args, self.by_position, self.positions)

    def shared_with(self, other: "Addresses") -> "Addresses":
        """Only those that are the same in both calls."""
        same = [position for position in self.positions if self.by_position[position] == other.by_position[position]]
        return Addresses(same, self.by_position)

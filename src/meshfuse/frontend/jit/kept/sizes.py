"""Dynamo's record of the sizes and numbers that a frame has seen, by which one that changes becomes symbolic.

A loaded trace must have the symbols that tracing would give now, and leave the record as tracing would. Otherwise what
runs would depend on what the cache holds, and two ranks could come to compile different programs.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.pgo import CodeId, auto_unset, get_code_state


class SizesSeen:
    """The record of one frame, as it was when this was made."""

    def __init__(self, frame: Any) -> None:
        closure = () if torch.__version__ < "2.13" else (frame.closure,)
        self._record = get_code_state()[CodeId.make(frame.f_code, *closure)].automatic_dynamic
        self._before = {name: copy.copy(seen) for name, seen in self._record.items()}

    def fixed_sizes(self, name: str, shape: Sequence[int]) -> list[int | None]:
        """The shape of the tensor of that name, with None for each size that has changed."""
        earlier = self._before[name].size if name in self._before else auto_unset
        if earlier is auto_unset:
            return [*shape]
        if not isinstance(earlier, tuple) or len(earlier) != len(shape):
            return [None] * len(shape)
        return [size if size == other else None for size, other in zip(shape, earlier)]

    def has_changed(self, name: str, number: int | float) -> bool:
        earlier = self._before[name].scalar if name in self._before else auto_unset
        return earlier is not auto_unset and earlier != number

    def latest(self, names: Collection[str]) -> dict[str, Any]:
        return {name: seen for name, seen in self._record.items() if name in names}

    def update(self, latest: dict[str, Any]) -> None:
        self._record.update(latest)

"""`FullyShard`, and the record of which parameters have it. A DTensor's own placements cannot say so."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_ATTRIBUTE = "_meshfuse_gathered_axes"


@dataclass(frozen=True)
class FullyShard:
    """For `distribute`: stored as `Shard(dim)`, gathered for each use, and with its gradient reduce-scattered."""

    dim: int = 0


class _Record:
    """A module's attribute, so that it follows the module's copies, and outlasts a parameter that is replaced."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.__setstate__({"parameters": parameters, "axes": {}})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parameters: dict[str, Any] = state["parameters"]
        self.axes: dict[str, tuple[int, ...]] = state["axes"]
        _records.add(self)


_records: weakref.WeakSet[_Record] = weakref.WeakSet()


def note_gathered_axes(owner: nn.Module, name: str, axes: tuple[int, ...]) -> None:
    if axes:
        vars(owner).setdefault(_ATTRIBUTE, _Record(owner._parameters)).axes[name] = axes


def gathered_axes(x: torch.Tensor) -> tuple[int, ...]:
    """The axes of its mesh along which it is fully sharded."""
    found = (
        axes for record in list(_records) for name, axes in record.axes.items() if record.parameters.get(name) is x
    )
    return next(found, ())

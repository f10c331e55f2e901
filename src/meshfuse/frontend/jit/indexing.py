"""Indexing by a 0-dim integer tensor."""

from collections.abc import Sequence
from typing import Any

import torch


def with_scalar_indices_applied(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Eager reads a 0-dim integer index as a Python number, which a trace cannot. Look it up on the device instead."""
    entries = list(index) if type(index) is tuple else [index]
    if not any(map(_is_scalar_index, entries)):
        return x, index
    dim = 0
    for entry in entries:
        if _is_scalar_index(entry):
            x = torch.ops.aten.index(x, [None] * dim + [entry])
        else:
            dim += x.dim() - dim - _dims_after_ellipsis(entries) if entry is ... else _dims_indexed(entry)
    return x, tuple(entry for entry in entries if not _is_scalar_index(entry))


def _is_scalar_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dim() == 0 and entry.dtype in (torch.int32, torch.int64)


def _dims_indexed(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 0 if entry is None or isinstance(entry, bool) else 1


def _dims_after_ellipsis(entries: Sequence[Any]) -> int:
    start = next(number for number, entry in enumerate(entries) if entry is ...)
    return sum(map(_dims_indexed, entries[start + 1 :]))

"""Indexing by a 0-dim integer tensor.

Eager reads such an index as a Python number and returns a view. A trace cannot read it, so the slice is looked up on
the device instead. That makes a copy, which is kept in step with its source for as long as the function runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.frontend.torch_internals import count_writes, pytree, traced_storage_id


@dataclass
class _Slice:
    source: torch.Tensor
    index: list[torch.Tensor | None]
    copy: torch.Tensor
    is_grad_enabled: bool
    source_writes: int = 0  # both counts are from when the two last agreed
    copy_writes: int = 0

    def mark_in_step(self) -> None:
        self.source_writes, self.copy_writes = count_writes(self.source), count_writes(self.copy)


class ScalarIndexing:
    """The slices taken in one pass over a function."""

    def __init__(self) -> None:
        self._slices: dict[int | None, _Slice] = {}  # by the storage of the copy, which its views share

    def apply(self, x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
        """Takes the 0-dim entries of `index` out of x, and returns what is left of both."""
        entries = list(index) if type(index) is tuple else [index]
        if not any(map(_is_scalar_index, entries)):
            return x, index
        dim = 0
        for entry in entries:
            if _is_scalar_index(entry):
                x = self._select(x, dim, entry)
            else:
                dim += x.dim() - dim - _dims_after_ellipsis(entries) if entry is ... else _dims_indexed(entry)
        return x, tuple(entry for entry in entries if not _is_scalar_index(entry))

    def before_use(self, tree: Any) -> None:
        """A slice shows what has been written to its source."""
        for each in self._slices_in(tree):
            self.before_use(each.source)
            if count_writes(each.source) != each.source_writes:
                with torch.set_grad_enabled(each.is_grad_enabled):
                    each.copy.copy_(torch.ops.aten.index(each.source, each.index))
                each.mark_in_step()

    def after_use(self, tree: Any) -> None:
        """What has been written to a slice reaches its source."""
        for each in self._slices_in(tree):
            if count_writes(each.copy) != each.copy_writes:
                torch.ops.aten.index_put_(each.source, each.index, each.copy)
                each.mark_in_step()
                self.after_use(each.source)

    def _select(self, x: torch.Tensor, dim: int, position: torch.Tensor) -> torch.Tensor:
        """The result has the strides of eager's view, since they decide whether `contiguous` and `reshape` copy."""
        source = x
        for repeated in (other for other in range(x.dim()) if other != dim and x.stride(other) == 0):
            source = source.narrow(repeated, 0, min(x.shape[repeated], 1))
        index = [*[None] * dim, position.clone()]  # the function may go on to change the position
        copy, view = torch.ops.aten.index(source, index), source.select(dim, 0)
        if copy.stride() != view.stride():
            copy = copy.new_empty_strided(view.shape, view.stride()).copy_(copy)
        taken = self._slices[traced_storage_id(copy)] = _Slice(source, index, copy, torch.is_grad_enabled())
        taken.mark_in_step()
        return copy if source is x else copy.expand_as(x.select(dim, 0))

    def _slices_in(self, tree: Any) -> list[_Slice]:
        storages = map(traced_storage_id, pytree.tree_leaves(tree)) if self._slices else ()
        return [self._slices[storage] for storage in storages if storage in self._slices]


def _is_scalar_index(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.dim() == 0 and entry.dtype in (torch.int32, torch.int64)


def _dims_indexed(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 0 if entry is None or isinstance(entry, bool) else 1


def _dims_after_ellipsis(entries: Sequence[Any]) -> int:
    start = next(number for number, entry in enumerate(entries) if entry is ...)
    return sum(map(_dims_indexed, entries[start + 1 :]))

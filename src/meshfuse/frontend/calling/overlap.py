"""Arguments that share memory with one that is written.

A program is right only if they share it as they did when it was traced, and Dynamo's guards do not see to that.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from meshfuse.frontend.calling.addresses import Addresses
from meshfuse.frontend.torch_internals import storage_id, view_base
from meshfuse.frontend.tracing.convention import Convention

_MANY_TENSORS = 32  # for which remembering their addresses is quicker than asking for their storages


def check_of_overlap(convention: Convention, inputs: Sequence[Any]) -> Callable[[list[Any]], bool] | None:
    """Tells whether the program that was traced with `inputs` is right for a call's. None if it is right for any."""
    positions = [position for position, value in enumerate(inputs) if _has_storage(value)]
    if not convention.mutated_inputs or len(positions) < 2:
        return None
    if convention.inputs != len(inputs):
        # AOTAutograd has replaced some by their common base, and the program knows where each lies in that.
        traced = _places(inputs, positions)
        return lambda args: _places(args, positions) == traced
    written = frozenset(convention.mutated_inputs)
    has_fixed_sizes = not any(isinstance(value, int | torch.SymInt) for value in inputs)
    if has_fixed_sizes and len(positions) >= _MANY_TENSORS:
        return _RememberingCheck(positions, written)
    return lambda args: _are_apart(args, positions, written)


def _are_apart(args: Sequence[Any], positions: Sequence[int], written: Collection[int]) -> bool:
    storages = set(map(storage_id, map(args.__getitem__, positions)))
    return len(storages) == len(positions) or not any_overlap({at: args[at] for at in positions}, written)


class _RememberingCheck:
    """Tensors of fixed sizes that were apart stay so while they keep their addresses. Only the others are looked at."""

    def __init__(self, positions: Sequence[int], written: frozenset[int]) -> None:
        self._positions, self._written = positions, written
        self._latest: Addresses | None = None
        self._known: tuple[Addresses, list[int]] | None = None  # with the positions that are then still to be checked

    def __call__(self, args: list[Any]) -> bool:
        known = self._known
        if known and known[0].hold_for(args):
            return _are_apart(args, known[1], self._written)
        if not _are_apart(args, self._positions, self._written):
            return False
        latest = Addresses.of(args, self._positions)
        fixed, self._latest = latest.shared_with(self._latest or latest), latest
        if self._written.issubset(fixed.positions):
            moving = sorted({*self._positions}.difference(fixed.positions))
            self._known = fixed, moving and [*moving, *self._written]
        return True


def any_overlap(tensors: dict[int, torch.Tensor], written: Collection[int]) -> bool:
    """Whether a tensor whose key is in `written` may have an element in common with another."""
    return any(
        _may_overlap(tensors[first], tensors[second])
        for group in _by_storage(tensors)
        for first, second in itertools.combinations(group, 2)
        if first in written or second in written
    )


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _by_storage(tensors: dict[int, torch.Tensor]) -> Iterator[list[int]]:
    groups: dict[int, list[int]] = {}
    for key, tensor in tensors.items():
        groups.setdefault(storage_id(tensor), []).append(key)
    return (group for group in groups.values() if len(group) > 1)


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.numel() or not second.numel():
        return False
    start, other_start = (x.storage_offset() * x.element_size() for x in (first, second))
    if start + _span(first) <= other_start or other_start + _span(second) <= start:
        return False
    # They may still take turns, as the keys and the values of one cache do.
    for period in {stride * first.element_size() for stride in first.stride() if stride}:
        distance = (other_start - start) % period
        if _span(first, period) <= distance and _span(second, period) <= period - distance:
            return False
    return True


def _span(x: torch.Tensor, period: int | None = None) -> int:
    """The bytes from its first element to the end of its last, leaving out dims that step by multiples of `period`."""
    steps = [(extent, stride * x.element_size()) for extent, stride in zip(x.shape, x.stride())]
    return x.element_size() + sum((extent - 1) * step for extent, step in steps if period is None or step % period)


def _places(args: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    groups = _by_storage({position: args[position] for position in positions})
    return [[(at, _place(args[at]), _place(view_base(args[at]))) for at in group] for group in groups]


def _place(tensor: torch.Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

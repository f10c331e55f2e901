"""Giving one tensor's splits, merges and order to other tensors."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import ParallelType
from meshfuse.nvfuser.exprs import Merge, Split, Transform

if TYPE_CHECKING:
    from meshfuse.nvfuser.values import TensorView

Matches = dict[IterDomain, IterDomain]  # from one tensor's axes to another's
Origins = dict[IterDomain, frozenset[IterDomain]]  # for each axis, the reference's axes that it carries something of


def transform_like(reference: TensorView, selected: Collection[TensorView], loops: int | None = None) -> None:
    """Replays the first `loops` loops of `reference`, or all, on the selected tensors that it reaches through them."""
    counts = {reference: loops}
    for source, target in _spanning_tree(reference, selected):
        counts[target] = replay(source, target, counts[source])


def _spanning_tree(reference: TensorView, selected: Collection[TensorView]) -> Iterator[tuple[TensorView, TensorView]]:
    """Reaches each tensor by the path that loses the fewest of the reference's axes, as a reduction loses one."""
    consumers, arrivals = reference.fusion.consumers(), itertools.count()
    reached: set[TensorView] = set()
    origins = {axis: frozenset([axis]) for axis in (*reference.domains.root, *reference.domains.logical)}
    pending = [(0, next(arrivals), reference, reference, origins)]
    while pending:
        _, _, source, tensor, origins = heapq.heappop(pending)
        if tensor in reached:
            continue
        reached.add(tensor)
        if tensor is not reference:
            yield source, tensor
        for neighbour in (*tensor.producers(), *consumers.get(tensor, ())):
            if neighbour in selected and neighbour not in reached:
                carried = _carried_to(neighbour, _matches(tensor, neighbour), origins)
                if kept := len(frozenset().union(*carried.values())):
                    heapq.heappush(pending, (-kept, next(arrivals), tensor, neighbour, carried))


def _carried_to(target: TensorView, matches: Matches, origins: Origins) -> Origins:
    carried = {theirs: origins[ours] for ours, theirs in matches.items() if ours in origins}
    reshaping = target.domains.transforms(target.domains.root, target.domains.logical)
    for transform in (*reshaping, *reversed(reshaping)):
        axes = [*transform.operands, *transform.results]
        carried |= dict.fromkeys(axes, frozenset().union(*(carried.get(axis, ()) for axis in axes)))
    return carried


def _matches(source: TensorView, target: TensorView) -> Matches:
    """One of the two is an operand of the other. If it is there twice, the first time counts."""
    is_forward = source in target.producers()
    producer, consumer = (source, target) if is_forward else (target, source)
    pairs: Matches = {}
    for axis in consumer.domains.root:
        if earlier := next((each for each in axis.producers if each.owner is producer and each not in pairs), None):
            pairs[earlier] = axis
    return pairs if is_forward else {axis: earlier for earlier, axis in pairs.items()}


def replay(source: TensorView, target: TensorView, loops: int | None = None) -> int | None:
    """Makes the first `loops` loops of `source`, or all, the outer loops of its neighbour. Returns how many it got."""
    matches, wanted = _matches(source, target), source.domains.loop[:loops]
    domains = target.domains
    reshaping = domains.transforms(domains.root, domains.logical)
    free = list(domains.logical)  # the axes that nothing replayed so far has used
    for transform in source.domains.transforms(list(matches), wanted):
        operands = [matches[axis] for axis in transform.operands if axis in matches]
        if len(operands) < len(transform.operands):
            if operands and isinstance(transform, Merge):  # the other one is a broadcast axis that the target lacks
                matches[transform.results[0]] = operands[0]
        elif (done := _already_done(transform, operands)) and done in reshaping:
            matches.update(zip(transform.results, done.results))
        elif all(axis in free for axis in operands):
            done = done or _redo(transform, operands, target)
            matches.update(zip(transform.results, done.results))
            free = [axis for axis in free if axis not in operands] + done.results

    outer = list(dict.fromkeys(matches[axis] for axis in wanted if matches.get(axis) in free))
    for axis in outer:
        _undo(axis, target)
    inner = _as_transformed_before(target, [axis for axis in free if axis not in outer])
    domains.set_loop(outer + inner, "transform")
    return None if loops is None else len(outer)


def _already_done(transform: Transform, operands: list[IterDomain]) -> Transform | None:
    """An equal transform is kept, and with it the parallel types of its results."""
    done = operands[0].used_by
    return done if done and done.signature == transform.signature and done.operands == operands else None


def _redo(transform: Transform, operands: list[IterDomain], target: TensorView) -> Transform:
    for axis in operands:
        _require_undistributed(axis, target)
        axis.parallel_type = ParallelType.serial
    match transform:
        case Split():
            return operands[0].split(transform.factor, transform.is_inner)
        case Merge():
            return operands[0].merge(operands[1])
    return operands[0].swizzle(operands[1])


def _undo(axis: IterDomain, target: TensorView) -> None:
    if axis.used_by:
        _require_undistributed(axis, target)
        axis.used_by = None


def _require_undistributed(axis: IterDomain, target: TensorView) -> None:
    if axis.is_distributed and not axis.is_reduction():
        raise RuntimeError(
            f"transform_like() would undo the place of {axis} of {target.name} on a mesh or a stream. "
            "Split the reference in the same way first, or leave that tensor out of `selected_tensors`."
        )


def _as_transformed_before(target: TensorView, axes: list[IterDomain]) -> list[IterDomain]:
    """The axes that the source says nothing about keep their own transforms and their order."""
    before = target.domains.loop
    for transform in target.domains.transforms(target.domains.logical, before):
        if all(axis in axes and axis.used_by is transform for axis in transform.operands):
            axes = [axis for axis in axes if axis not in transform.operands] + transform.results
    for axis in axes:
        axis.used_by = None
    return sorted(axes, key=lambda axis: before.index(axis) if axis in before else len(before))

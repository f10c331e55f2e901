"""The tensors that exist only in a schedule. Each stands for a value of the definition at an earlier or later stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain, Kind, carried, count_elements
from meshfuse.nvfuser.enums import CacheOp, LoadStoreOpType, MemoryType
from meshfuse.nvfuser.exprs import BroadcastOp, Expr, LoadStoreOp, Merge, Split, SqueezeOp
from meshfuse.nvfuser.scheduling import replay

if TYPE_CHECKING:
    from meshfuse.nvfuser.values import TensorView

# Ops that nvFuser records as several


def reduce_then_broadcast(result: TensorView, reduced_domain: Sequence[IterDomain]) -> None:
    """For `keepdim=True`."""
    reduction = result.companion(reduced_domain, "r")
    _take_over(reduction, result)
    BroadcastOp("broadcast", [reduction], [result])
    for kept, earlier in zip(result.axes, reduction.domains.logical):
        kept.producers = () if earlier.is_reduction() else (earlier,)


def spell_out_reshape(result: TensorView) -> None:
    """Drops the operand's axes of extent 1, merges and splits the rest, and then adds the result's axes of extent 1."""
    (source,) = result.producers()
    assert result.made_by is not None
    if not count_elements(source.axes) or not count_elements(result.axes):  # no sizes to go by
        result.domains.root = [carried(axis).adopted_by(result) for axis in source.axes]
        return
    if any(axis.size == 1 for axis in source.axes):
        squeezed = result.companion([axis for axis in source.axes if axis.size != 1], "s")
        SqueezeOp("squeeze", [source], [squeezed])
        result.made_by.replace(source, squeezed)
        source = squeezed
    if any(axis.size == 1 for axis in result.axes):
        kept = [axis for axis in result.axes if axis.size != 1]
        core = result.companion([IterDomain(axis.size, axis.kind) for axis in kept], "v")
        _take_over(core, result)
        BroadcastOp("broadcast", [core], [result])
        for axis, earlier in zip(kept, core.axes):
            axis.producers = (earlier,)
        result = core
    _derive_logical_axes(result, source)


def _derive_logical_axes(result: TensorView, source: TensorView) -> None:
    """Merges the operand's axes until the next logical axis divides them, and splits that one off."""
    root: list[IterDomain] = []
    unused, rest = iter(source.axes), None
    for axis in result.axes:
        if rest is None:
            first = next(unused)
            if first.size == axis.size:
                axis.producers = (first,)
                root.append(axis)
                continue
            root.append(rest := carried(first).adopted_by(result))
        assert axis.size is not None
        while (count_elements([rest]) or 0) % axis.size:
            root.append(inner := carried(next(unused)).adopted_by(result))
            is_last = count_elements([rest, inner]) == axis.size
            rest = (Merge(rest, inner, axis) if is_last else rest.merge(inner)).results[0]
        rest = None if rest is axis else _split_off(rest, axis, result)
    result.domains.root = root


def _split_off(whole: IterDomain, outer: IterDomain, result: TensorView) -> IterDomain:
    """Returns what is left, which may be the next logical axis."""
    assert whole.size is not None and outer.size is not None
    following = result.axes[result.axes.index(outer) + 1]
    is_following = following.size == whole.size // outer.size
    inner = following if is_following else IterDomain(whole.size // outer.size, Kind.ITERATION).adopted_by(result)
    Split(whole, [outer, inner], outer.size, is_inner=False)
    return inner


# What a schedule adds


def cache_before(tensor: TensorView, op_type: LoadStoreOpType) -> TensorView:
    """The cache takes over the computation, and `tensor` becomes a copy of it."""
    if tensor.made_by is None:
        raise RuntimeError(f"Error adding cacheBefore {tensor!r}: it is an input, which only `cache_after` can cache")
    _begin_caching("cache_before", op_type, tensor, *tensor.producers())
    cache, _ = _twin_before(tensor)
    _copy(cache, tensor, op_type)
    domains = tensor.domains
    domains.root, domains.logical = list(tensor.axes), list(tensor.axes)
    domains.loop = [axis for axis in domains.loop if not axis.is_reduction()]
    return cache


def cache_after(tensor: TensorView, op_type: LoadStoreOpType, cache_op: CacheOp) -> TensorView:
    """The ops that read `tensor` read the cache instead."""
    consumers = tensor.fusion.consumers().get(tensor)
    if not consumers:
        raise RuntimeError(f"Error adding cacheAfter {tensor!r}: it has no further uses that lead to an output")
    if not isinstance(cache_op, CacheOp):
        raise arguments.incompatible("cache_after", f"`cache_op` takes a CacheOp, not {cache_op!r}")
    _begin_caching("cache_after", op_type, tensor, *(consumers if tensor.made_by is None else ()))
    cache = _copy_after(tensor, op_type)
    cached = dict(zip(tensor.axes, cache.axes))
    for consumer in consumers:
        assert consumer.made_by is not None
        consumer.made_by.replace(tensor, cache)
        for axis in consumer.domains.root:
            axis.producers = tuple(cached.get(producer, producer) for producer in axis.producers)
    return cache


def cache_fork(tensor: TensorView) -> TensorView:
    """A copy becomes the output, so that the ops that read `tensor` need not read global memory."""
    fusion = tensor.fusion
    if tensor not in fusion.outputs() or tensor in fusion.forks or not fusion.consumers()[tensor]:
        raise RuntimeError(f"Error adding cacheFork {tensor!r}: it must be an output with subsequent uses")
    _begin_caching("cache_fork", LoadStoreOpType.set, tensor)
    tensor.memory_type = MemoryType.local
    fusion.forks[tensor] = _copy_after(tensor, LoadStoreOpType.set)
    return fusion.forks[tensor]


def rfactor(tensor: TensorView, indices: Sequence[int]) -> TensorView:
    tensor.fusion.require_open()
    domains = tensor.domains
    chosen = [tensor.axis(index) for index in arguments.integers("rfactor", "axes", indices)]
    if not chosen or not all(axis.is_reduction() for axis in chosen):
        raise RuntimeError(
            f"Cannot rfactor axes that are not reduction axes. rfactor() of {tensor.name} was given {chosen}"
        )
    if domains.fixed:
        raise RuntimeError(f"Cannot rfactor {tensor.name} after inlining it")
    reduced = [axis for axis in domains.loop if axis.is_reduction()]
    left = [axis for axis in reduced if axis not in chosen]
    partial, twins = _twin_before(tensor)
    partial.domains.logical = [twins[axis] for axis in (*tensor.axes, *reduced)]
    for axis in left:
        twins[axis].kind = Kind.ITERATION
        axis.producers, axis.made_by = (twins[axis],), None
    partial.axes = [twins[axis] for axis in (*tensor.axes, *left)]
    Expr("finish_reduction", [partial], [tensor])
    domains.root, domains.logical = [*tensor.axes, *left], [*tensor.axes, *left]
    domains.loop = [axis for axis in domains.loop if axis not in chosen]
    return partial


def _begin_caching(method: str, op_type: LoadStoreOpType, *neighbours: TensorView) -> None:
    if not isinstance(op_type, LoadStoreOpType):
        raise arguments.incompatible(method, f"`op_type` takes a LoadStoreOpType, not {op_type!r}")
    if inlined := next((tensor for tensor in neighbours if tensor.domains.inlined), None):
        raise RuntimeError(f"Caching computed-at tensors is not allowed: call {method} before inlining {inlined.name}")
    neighbours[0].fusion.begin_hand_scheduling()


def _take_over(earlier: TensorView, tensor: TensorView) -> None:
    assert tensor.made_by is not None
    tensor.made_by.replace(tensor, earlier)


def _copy(source: TensorView, result: TensorView, op_type: LoadStoreOpType) -> None:
    LoadStoreOp("set", [source], [result]).op_type = op_type


def _copy_after(tensor: TensorView, op_type: LoadStoreOpType) -> TensorView:
    copy = tensor.companion(tensor.axes)
    _copy(tensor, copy, op_type)
    replay.replay(tensor, copy)
    return copy


def _twin_before(tensor: TensorView) -> tuple[TensorView, dict[IterDomain, IterDomain]]:
    """A tensor with the op and all the axes of `tensor`, whose own axes then follow from the twin's."""
    twin, domains = tensor.companion([]), tensor.domains
    transforms = domains.all_transforms()
    twins = {}
    for axis in (*domains.root, *domains.logical, *(result for each in transforms for result in each.results)):
        if axis not in twins:
            twins[axis] = IterDomain(axis.size, axis.kind, axis.producers, axis.parallel_type).adopted_by(twin)
    for transform in transforms:
        transform.between([twins[axis] for axis in transform.operands], [twins[axis] for axis in transform.results])
    twin.domains.root, twin.domains.logical, twin.domains.loop, twin.axes = (
        [twins[axis] for axis in axes] for axes in (domains.root, domains.logical, domains.loop, tensor.axes)
    )
    _take_over(twin, tensor)
    for axis in tensor.axes:
        axis.producers, axis.made_by = (twins[axis],), None
    return twin, twins

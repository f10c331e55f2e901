"""Reads and writes through index tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import ORDINARY, STORABLE
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers
from meshfuse.graph.builder import Tensor, broadcast_shapes
from meshfuse.graph.combiners import MAX, MIN, PRODUCT, SUM, Simple
from meshfuse.graph.ir import (
    BAD_INDEX,
    Accumulate,
    Accumulation,
    Check,
    Gather,
    Iota,
    Scatter,
    Shape,
    looked_up,
    positions,
)
from meshfuse.graph.symbolic import Size


def is_not_empty(x: torch.Tensor) -> bool:
    """Every index into an empty tensor is bad, and eager knows how to say so."""
    return x.dim() > 0 and not any(isinstance(extent, int) and extent == 0 for extent in x.shape)


def can_look_up(x: torch.Tensor, index: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return is_not_empty(x) and index.dtype in (torch.int32, torch.int64)


def placed_at(index: Tensor, first_dim: int, shape: Shape) -> Tensor:
    """An index tensor broadcast to `shape`, with its own dims starting at `first_dim`."""
    trailing = len(shape) - first_dim - index.rank
    return index.reshape(index.shape + (1,) * trailing).expand(shape)


def in_range(index: Tensor, extent: Size, wraps: bool = False) -> Tensor:
    """For `accumulated`: an index that fails at run time where it is out of range, and is left out there."""
    index, limit = index.to(torch.int64), index.size(extent)
    index = index.unless(index < 0, index + limit) if wraps else index
    is_valid = (index >= 0) & (index < limit)
    return index.builder.tensor(Check(BAD_INDEX), [index, is_valid], index.type).where(is_valid, -1)


def accumulated(combiner: Simple, base: Tensor, at: Sequence[Size], values: Tensor, *indices: Tensor) -> Tensor:
    """A 16-bit base that starts out constant, as a gradient's does, is kept in float32 and so rounds only once."""
    if base.dtype == torch.bool:
        combiner = {SUM: MAX, PRODUCT: MIN}.get(combiner, combiner)
    if 0 in values.shape:
        return base
    base = base if base.constant is None else base.widened()
    operands = [base, values.to(base.dtype), *(index.expand(values.shape) for index in indices)]
    return base.builder.tensor(Accumulate(tuple(at), Accumulation(combiner)), operands, base.type)


def one_in_each_line(base: Tensor, dim: int, values: Tensor, index: Tensor) -> Tensor:
    """Adds a value to each line of a constant along `dim`, where both have extent 1. As a map, this fuses."""
    places = base.builder.iota(positions(base.shape)[dim], base.shape, base.device)
    start = base.slice(dim, 0, 1)
    sums = (start.widened() + values.to(base.dtype).widened()).to(base.dtype)
    return sums.expand(base.shape).where(places.equals(index.expand(base.shape)), base)


@lowers(aten.embedding.default, when=can_look_up, dtypes=STORABLE)
def embedding(site: Site, weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    at = (looked_up(0, weight.shape[0]), positions(site.shape)[-1])
    return site.builder.tensor(Gather(at, wraps=False), [weight, placed_at(indices, 0, site.shape)], site.type)


def index_along(dim: int, x: Tensor, walked: Shape) -> tuple[Size, ...]:
    return tuple(looked_up(0, x.shape[d]) if d == dim % x.rank else at for d, at in enumerate(positions(walked)))


@lowers(
    aten.index_select.default, when=lambda x, dim, index: can_look_up(x, index) and index.dim() < 2, dtypes=STORABLE
)
def index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    placed = placed_at(index, dim % x.rank, site.shape)
    return site.builder.tensor(Gather(index_along(dim, x, site.shape), wraps=False), [x, placed], site.type)


def has_same_rank(x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return can_look_up(x, index) and x.dim() == index.dim()


@lowers(aten.gather.default, when=has_same_rank, dtypes=STORABLE)
def gather(site: Site, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return site.builder.tensor(Gather(index_along(dim, x, site.shape), wraps=False), [x, index], site.type)


def _can_scatter(x: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return has_same_rank(x, *args, **kwargs) and (x.is_cuda or x.dtype in ORDINARY)


@lowers(aten.scatter.src, aten.scatter.value, when=_can_scatter, dtypes=STORABLE, converts_numbers=True)
def scatter(site: Site, x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    if 0 in index.shape:
        return x
    values = site.as_tensor(src, site.dtype)
    values = values.view(index.shape, positions(index.shape)) if values.rank else values.expand(index.shape)
    return site.builder.tensor(Scatter(index_along(dim, x, index.shape)), [x, values, index], site.type)


def has_integer_indices(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> bool:
    given = [index for index in indices if index is not None]
    return bool(given) and all(can_look_up(x, index) for index in given)


def advanced_indexing(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Shape, tuple[Size, ...], list[Tensor]]:
    """The shape of x[indices], the index into x, and the index tensors at that shape."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    common = broadcast_shapes(*(index.shape for index in given.values()))
    # The indexed dims keep their place if they are neighbours, and otherwise move to the front.
    first = min(given) if max(given) - min(given) < len(given) else 0
    kept = [dim for dim in range(x.rank) if dim not in given]
    extents = [x.shape[dim] for dim in kept]
    shape = (*extents[:first], *common, *extents[first:])
    walk = positions(shape)
    at = dict(zip(kept, walk[:first] + walk[first + len(common) :]))
    at.update({dim: looked_up(number, x.shape[dim]) for number, dim in enumerate(given)})
    placed = [placed_at(index.expand(common), first, shape) for index in given.values()]
    return shape, tuple(at[dim] for dim in range(x.rank)), placed


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, when=has_integer_indices, dtypes=STORABLE)
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    _, at, placed = advanced_indexing(x, indices)
    return site.builder.tensor(Gather(at, wraps=True), [x, *placed], site.type)


def _fills_under_mask(indices: Sequence[Any], values: Any) -> bool:
    given = [index for index in indices if index is not None]
    return len(given) == 1 and given[0].dtype == torch.bool and all(str(extent) == "1" for extent in values.shape)


def _can_put(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False) -> bool:
    if accumulate:
        return x.dtype in ORDINARY and has_integer_indices(x, indices)
    if torch.are_deterministic_algorithms_enabled():  # of two values for one element, either may win
        return False
    return has_integer_indices(x, indices) or _fills_under_mask(indices, values)


def _picks_from_each_row(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> bool:
    """Whether it is the gradient of `x[arange(len(x)), labels]`."""
    if x.constant is None or x.dtype == torch.bool or x.rank != 2 or len(indices) != 2:
        return False
    rows, labels = indices
    if rows is None or labels is None or not rows.shape == labels.shape == values.shape == x.shape[:1]:
        return False
    return rows.node.op == Iota(positions(rows.shape)[0])


@lowers(aten.index_put.default, aten._unsafe_index_put.default, when=_can_put, dtypes=STORABLE)
def index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = values.to(site.dtype)
    if _fills_under_mask(indices, values):
        dim, mask = next((dim, index) for dim, index in enumerate(indices) if index is not None)
        return x.unless(placed_at(mask, dim, x.shape), values.reshape(()))
    if accumulate and _picks_from_each_row(x, indices, values):
        assert indices[1]
        chosen = in_range(indices[1], x.shape[1], wraps=True)
        return one_in_each_line(x, 1, values.reshape((x.shape[0], 1)), chosen.reshape((x.shape[0], 1)))
    if accumulate:
        indices = [index and in_range(index, x.shape[dim], wraps=True) for dim, index in enumerate(indices)]
    shape, at, placed = advanced_indexing(x, indices)
    if 0 in shape:
        return x
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    if accumulate:
        return accumulated(SUM, x, at, values, *placed)
    return site.builder.tensor(Scatter(at, wraps=True), [x, values, *placed], site.type)

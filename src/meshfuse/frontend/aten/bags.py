"""`embedding_bag`: each bag is a segment of the rows that are looked up."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.indexing import accumulated, can_look_up, placed_at
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.frontend.aten.scatters import occurrences, summed_by_row
from meshfuse.frontend.aten.taps import has_elements
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import MAX, MIN, SUM, Simple
from meshfuse.graph.ir import Check, Gather, Shape, looked_up, position
from meshfuse.graph.symbolic import Size

_SUM, _MEAN, _MAX = range(3)  # its `mode`


def _bag_of_each(offsets: Tensor, entries: Size) -> Tensor:
    (bags,) = occurrences(offsets.to(torch.int64), entries).scan(SUM, 0)
    return bags - 1


def _can_bag(weight: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    is_flat = indices.dim() == offsets.dim() == 1 and weight.dim() == 2
    is_filled = is_flat and has_elements(indices) and guard_or_false(offsets.numel() > 1)
    return is_filled and can_look_up(weight, indices) and can_look_up(weight, offsets)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, when=_can_bag, dtypes=FLOATS)
def embedding_bag(
    site: Site,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor]:
    """Returns the bags, and for backward the bag of each index, the size of each bag, and where its maxima are."""
    builder, (entries,), (bags, features) = site.builder, indices.shape, site.shape
    indices, shape = indices.to(torch.int64), (entries, features)
    starts, stops = _ends_of_bags(offsets.to(torch.int64), bags, entries)
    is_used = indices.differs(padding_idx) if padding_idx >= 0 else site.as_tensor(True, torch.bool).expand((entries,))
    lookup = Gather((looked_up(0, weight.shape[0]), position(1, shape)), wraps=False)
    rows = builder.tensor(lookup, [weight, placed_at(indices, 0, shape)], replace(weight.type, shape=shape)).widened()
    if per_sample_weights is not None:
        rows *= placed_at(per_sample_weights.widened(), 0, shape)

    def by_bag(combiner: Simple, values: Tensor) -> Tensor:
        used = values.where(placed_at(is_used, 0, values.shape), combiner.neutral(values.dtype))
        return builder.segments(combiner, [(used, starts, stops)])

    sizes = by_bag(SUM, indices.filled(1)) if padding_idx >= 0 else stops - starts
    is_filled, bag = placed_at(sizes > 0, 0, site.shape), _bag_of_each(offsets, entries)
    result, winners = by_bag(MAX if mode == _MAX else SUM, rows), sizes
    if mode == _MEAN:
        result /= placed_at(sizes.map(P.maximum, 1).to(result.dtype), 0, site.shape)
    if mode == _MAX:
        own_bag = placed_at(bag.map(P.maximum, 0).map(P.minimum, bag.size(bags - 1)), 0, shape)
        first = by_bag(MIN, rows.places(0).unless(rows < result.take(0, own_bag), rows.size(entries)))
        winners = placed_at(indices, 0, shape).take(0, first.map(P.minimum, rows.size(entries - 1))).where(is_filled, 0)
        result = result.where(is_filled, 0)
    return [result, *(_fitted(x, type.shape) for x, type in zip((bag, sizes, winners), site.results[1:]) if type)]


def _ends_of_bags(offsets: Tensor, bags: Size, entries: Size) -> tuple[Tensor, Tensor]:
    ends = offsets.builder.cat([offsets, offsets.size(entries).reshape((1,))], 0)
    starts, stops = ends.slice(0, 0, bags), ends.slice(0, 1, bags)
    is_valid = (
        (starts.equals(0) | (starts.places(0) > 0)) & (starts >= 0) & (starts <= stops) & (stops <= ends.size(entries))
    )
    check = Check("the offsets of an embedding bag must start at 0, never decrease, and stay within the indices")
    return starts.where(is_valid, 0), offsets.builder.tensor(check, [stops, is_valid], stops.type).where(is_valid, 0)


def _fitted(x: Tensor, shape: Shape) -> Tensor:
    """By device and mode, eager leaves a result that it does not need empty, or gives it a spare element."""
    if 0 in shape:
        return x.builder.full(0, replace(x.type, shape=shape))
    return x.padded(0, 0, shape[0] - x.shape[0], 0)


def _is_dense_and_unscaled(*args: Any) -> bool:
    """Eager's scaling by frequency differs between devices."""
    scale_grad_by_freq, _, sparse = args[7:10]
    return not (scale_grad_by_freq or sparse) and has_elements(args[1]) and has_elements(args[0])


def _gradient_of_entries(grad: Tensor, offsets: Tensor, entries: Size, sizes: Tensor | None = None) -> Tensor:
    bags, features = grad.shape
    grad = grad.widened()
    if sizes is not None:
        grad /= placed_at(sizes.slice(0, 0, bags).map(P.maximum, 1).to(grad.dtype), 0, grad.shape)
    bag = placed_at(_bag_of_each(offsets, entries), 0, (entries, features))
    is_in_a_bag = (bag >= 0) & (bag < bag.size(bags))
    return grad.take(0, bag.where(is_in_a_bag, 0)).where(is_in_a_bag, 0)


@lowers(aten._embedding_bag_backward.default, when=_is_dense_and_unscaled, dtypes=FLOATS)
def embedding_bag_backward(site: Site, grad: Tensor, indices: Tensor, offsets: Tensor, *args: Any) -> Tensor:
    _, sizes, winners, rows, _, mode, _, per_sample_weights, *padding = args
    if mode == _MAX:
        is_filled = placed_at(sizes.slice(0, 0, grad.shape[0]) > 0, 0, grad.shape)
        at = (looked_up(0, rows), position(1, grad.shape))
        return accumulated(SUM, site.builder.full(0, site.type), at, grad, winners.where(is_filled, -1))
    entries = _gradient_of_entries(grad, offsets, indices.shape[0], sizes if mode == _MEAN else None)
    if per_sample_weights is not None:
        entries *= placed_at(per_sample_weights.widened(), 0, entries.shape)
    return summed_by_row(site, entries, indices, padding[0] if padding else -1, by_frequency=False)


@lowers(
    aten._embedding_bag_per_sample_weights_backward.default, when=lambda grad, *args: _can_bag(*args[:3]), dtypes=FLOATS
)
def per_sample_weights_backward(
    site: Site,
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    entries = _gradient_of_entries(grad, offsets, indices.shape[0])
    lookup = Gather((looked_up(0, weight.shape[0]), position(1, entries.shape)), wraps=False)
    rows = site.builder.tensor(lookup, [weight.widened(), placed_at(indices, 0, entries.shape)], entries.type)
    return (entries * rows).reduce(SUM, [1]).reshape(site.shape).unless(indices.equals(padding_idx), 0)

"""Views, and the ops that only move elements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import STORABLE
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Scatter, Shape, TensorType, position, positions
from meshfuse.graph.symbolic import Size, hint, is_nonnegative, larger, smaller


@lowers(aten.alias.default, aten.detach.default, aten.expand.default, aten.lift_fresh.default, is_view=True)
def broadcast(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.expand(site.shape)


@lowers(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze, is_view=True)
def reshape(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.reshape(site.shape)


@lowers(aten.permute.default, is_view=True)
def permute(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute([dim % x.rank for dim in dims]) if x.rank else x


@lowers(aten.transpose.int, aten.t.default, is_view=True)
def transpose(site: Site, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    dims = list(range(x.rank))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return x.permute(dims)


def _has_known_sign(index: Any) -> bool:
    """Tracing has guarded on the sign of any index that has a hint."""
    return not isinstance(index, torch.SymInt) or index.node.has_hint() or bool(index.node.expr.is_nonnegative)


def _from_front(index: Size, extent: Size) -> Size:
    return index + extent if hint(index) < 0 and not is_nonnegative(index) else index


def _slice_start(start: Size | None, extent: Size) -> Size:
    return smaller(larger(_from_front(start or 0, extent), 0), extent)


@lowers(aten.slice.Tensor, is_view=True, when=lambda x, dim=0, start=None, *_, **__: _has_known_sign(start))
def slice_(site: Site, x: Tensor, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1) -> Tensor:
    dim %= x.rank
    return x.slice(dim, _slice_start(start, x.shape[dim]), site.shape[dim], step)


def _inserted(index: Sequence[Size], dim: int, entry: Size) -> tuple[Size, ...]:
    return (*index[:dim], entry, *index[dim:])


def _is_in_range(x: torch.Tensor, dim: int, index: Any) -> bool:
    """The fake ops of some releases do not check. With symbolic sizes these comparisons become guards."""
    extent = x.shape[dim]
    return _has_known_sign(index) and guard_or_false(-extent <= index) and guard_or_false(index < extent)


@lowers(aten.select.int, is_view=True, when=_is_in_range)
def select(site: Site, x: Tensor, dim: int, index: Size) -> Tensor:
    dim %= x.rank
    return x.view(site.shape, _inserted(positions(site.shape), dim, _from_front(index, x.shape[dim])))


@lowers(aten.unbind.int, is_view=True)
def unbind(site: Site, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(site, x, dim, index) for index in range(len(site.results))]


@lowers(aten.split_with_sizes.default, aten.split.Tensor, is_view=True)
def split(site: Site, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    dim %= x.rank
    pieces = []
    start: Size = 0
    for result in filter(None, site.results):
        pieces.append(x.slice(dim, start, result.shape[dim]))
        start += result.shape[dim]
    return pieces


@lowers(aten.unfold.default, is_view=True, when=lambda x, *_: x.dim() > 0)
def unfold(site: Site, x: Tensor, dimension: int, size: Size, step: Size) -> Tensor:
    *index, inside = positions(site.shape)
    index[dimension] = index[dimension] * step + inside
    return x.view(site.shape, index)


def _diagonal_index(shape: Shape, offset: int, dim1: int, dim2: int) -> list[Size]:
    *others, along = positions(shape)
    rank = len(shape) + 1
    diagonal = {dim1 % rank: along + max(-offset, 0), dim2 % rank: along + max(offset, 0)}
    return [diagonal[dim] if dim in diagonal else others.pop(0) for dim in range(rank)]


@lowers(aten.diagonal.default, is_view=True)
def diagonal(site: Site, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return x.view(site.shape, _diagonal_index(site.shape, offset, dim1, dim2))


@lowers(aten.flip.default, dtypes=STORABLE)
def flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = x.flipped(dim % x.rank)
    return x


@lowers(aten.repeat.default, dtypes=STORABLE)
def repeat(site: Site, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    extents = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = x.reshape(tuple(size for extent in extents for size in (1, extent)))
    return spaced.expand(tuple(size for pair in zip(repeats, extents) for size in pair)).reshape(site.shape)


@lowers(aten.cat.default, dtypes=STORABLE)
def cat(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # An empty 1-D tensor may stand among tensors of any rank.
    pieces = [piece.to(site.dtype) for piece in tensors if piece.shape != (0,)]
    return site.builder.cat(pieces, dim % len(site.shape))


def _pads_by_known_signs(x: torch.Tensor, pad: Sequence[Any], value: Any = 0) -> bool:
    static = [width for width in pad if isinstance(width, int)]
    signs_known = all(isinstance(width, int) or width.node.expr.is_nonnegative for width in pad)
    return signs_known and (min(static, default=0) >= 0 or all(isinstance(extent, int) for extent in x.shape))


@lowers(aten.constant_pad_nd.default, when=_pads_by_known_signs, dtypes=STORABLE, converts_numbers=True)
def pad(site: Site, x: Tensor, pad: Sequence[Size], value: Operand = 0) -> Tensor:
    filler = site.as_tensor(value, site.dtype)
    for dim, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2]):
        (cut_before, before), (cut_after, after) = (_crop_or_pad(width) for width in (before, after))
        kept = x.slice(dim, cut_before, x.shape[dim] - cut_before - cut_after)
        first, last = (filler.expand((*x.shape[:dim], width, *x.shape[dim + 1 :])) for width in (before, after))
        x = site.builder.cat([first, kept, last], dim)
    return x


def _crop_or_pad(width: Size) -> tuple[Size, Size]:
    return (-width, 0) if isinstance(width, int) and width < 0 else (0, width)


def _scatter(site: Site, base: Tensor, values: Tensor, index: Sequence[Size]) -> Tensor:
    values = values.to(site.dtype)
    if 0 in values.shape:
        return base
    if values.shape == base.shape and tuple(index) == positions(base.shape):
        return values
    return site.builder.tensor(Scatter(tuple(index)), [base, values], TensorType(base.shape, site.dtype, base.device))


def _has_known_start(base: Any, src: Any, dim: int = 0, start: Any = None, *args: Any, **kwargs: Any) -> bool:
    return _has_known_sign(start)


@lowers(aten.slice_scatter.default, when=_has_known_start, dtypes=STORABLE)
def slice_scatter(
    site: Site, base: Tensor, src: Tensor, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Tensor:
    dim %= base.rank
    index = list(positions(src.shape))
    index[dim] = _slice_start(start, base.shape[dim]) + position(dim, src.shape) * step
    return _scatter(site, base, src, index)


@lowers(aten.select_scatter.default, when=lambda base, src, dim, index: _is_in_range(base, dim, index), dtypes=STORABLE)
def select_scatter(site: Site, base: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    dim %= base.rank
    return _scatter(site, base, src, _inserted(positions(src.shape), dim, _from_front(index, base.shape[dim])))


@lowers(aten.diagonal_scatter.default, dtypes=STORABLE)
def diagonal_scatter(site: Site, base: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _scatter(site, base, src, _diagonal_index(src.shape, offset, dim1, dim2))

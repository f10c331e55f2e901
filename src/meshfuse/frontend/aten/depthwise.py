"""Small depthwise convolutions, with each tap written out. The result is a map, so it fuses like any other."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.frontend.aten.taps import for_each_dim, has_elements
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import SUM
from meshfuse.graph.ir import Shape
from meshfuse.graph.ops.library import bias_gradient
from meshfuse.graph.symbolic import hint, larger, product

_MOST_TAPS = 9


def is_small_depthwise(x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> bool:
    stride, padding, dilation, is_transposed, _, groups = settings[:6]
    if is_transposed or not all(
        isinstance(size, int) for size in (*weight.shape, *stride, *padding, *dilation, groups)
    ):
        return False
    if x.is_cuda and x.dim() == 4 and guard_or_false(x.stride(1) == 1):
        return False  # cuDNN's kernels for channels-last are quicker than ours
    is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1) and x.dim() == weight.dim() <= 4
    is_alike = x.dtype == weight.dtype == getattr(bias, "dtype", x.dtype) and min(padding) >= 0
    return is_depthwise and is_alike and set(stride) == {1} and weight[0].numel() <= _MOST_TAPS and has_elements(x)


def _shifted(x: Tensor, shape: Shape, starts: Sequence[int]) -> Tensor:
    """The part of x that has this shape and starts at this place in its last dims, with zeros outside x."""
    for dim, start in enumerate(starts, 2):
        before, after = max(-start, 0), larger(start + shape[dim] - x.shape[dim], 0)
        x = x.padded(dim, before, after, 0).slice(dim, start + before, shape[dim])
    return x


def _taps(weight: Tensor, padding: Sequence[int], dilation: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
    """How far from a result's own position each lies, and its weight for every channel."""
    channels, _, *sizes = weight.shape
    by_tap = weight.reshape((channels, product(sizes))).permute([1, 0])
    by_tap = by_tap if len(sizes) == 1 else by_tap.stored()  # vectors may run along the channels
    steps = list(zip(for_each_dim(dilation, len(sizes)), for_each_dim(padding, len(sizes))))
    for number, tap in enumerate(itertools.product(*(range(hint(size)) for size in sizes))):
        starts = [at * apart - margin for at, (apart, margin) in zip(tap, steps)]
        yield starts, by_tap.slice(0, number, 1).reshape((channels, *[1] * len(sizes))).widened()


def _in_rows(x: Tensor, example: torch.Tensor) -> Tensor:
    """A convolution of one dim gives contiguous rows. Copying a transposed operand once is better than once a tap."""
    return x.stored() if example.dim() == 3 and not guard_or_false(example.stride(-1) <= 1) else x


def _sum_of_products(pairs: Iterator[tuple[Tensor, Tensor]], start: Tensor) -> Tensor:
    return functools.reduce(lambda total, pair: pair[0].widened().map(P.fma, pair[1], total), pairs, start)


@lowers(aten.convolution.default, when=is_small_depthwise, dtypes=FLOATS)
def convolution(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, *settings: Any) -> Tensor:
    x = _in_rows(x, site.examples[0])
    start = site.wide(0) if bias is None else bias.widened().reshape((*bias.shape, *[1] * (x.rank - 2)))
    return _sum_of_products(((_shifted(x, site.shape, at), tap) for at, tap in _taps(weight, *settings[:2])), start)


@lowers(
    aten.convolution_backward.default,
    when=lambda grad, x, weight, bias, *rest: is_small_depthwise(x, weight, None, *rest),
    dtypes=FLOATS,
)
def convolution_backward(site: Site, grad: Tensor, x: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
    """All the gradients walk over the positions of x, and so can share one reading."""
    grad, x = _in_rows(grad, site.examples[0]), _in_rows(x, site.examples[1])
    pairs = [(_shifted(grad, x.shape, [-at for at in starts]), tap) for starts, tap in _taps(weight, *args[2:4])]
    others = [0, *range(2, x.rank)]
    by_tap = [(shifted.widened() * x.widened()).reduce(SUM, others).reshape((x.shape[1], 1)) for shifted, _ in pairs]
    return [
        _sum_of_products(iter(pairs), site.wide(0)),
        site.builder.cat(by_tap, 1).reshape(weight.shape),
        bias_gradient(grad),
    ]

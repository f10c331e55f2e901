"""Tensors made from nothing: constants, ranges and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.dtypes import FLOATS, INTEGERS, NUMBERS, STORABLE, overflows
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import ARGMAX
from meshfuse.graph.ir import Check, Shape, position, positions
from meshfuse.graph.symbolic import Expr, flatten


def _is_ordinary(*args: Any, pin_memory: bool | None = None, generator: Any = None, **kwargs: Any) -> bool:
    return not pin_memory and generator is None


_EMPTY = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_EMPTY_STRIDED = (aten.empty_strided.default, aten.empty_permuted.default, aten.new_empty_strided.default)
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
_FULL = (aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default, aten.fill)


@lowers(*_EMPTY, *_EMPTY_STRIDED, *_ZEROS, when=_is_ordinary, dtypes=STORABLE)
def zeros(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return site.builder.full(0, site.type)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default, when=_is_ordinary, dtypes=STORABLE)
def ones(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return site.builder.full(1, site.type)


@lowers(*_FULL, when=_is_ordinary, dtypes=STORABLE, converts_numbers=True)
def full(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return site.as_tensor(args[-1], site.dtype)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step, when=_is_ordinary, dtypes=NUMBERS)
def arange(site: Site, *bounds: Operand, **kwargs: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    place = position(0, site.shape)
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return site.iota(start + place * step, site.shape)
    if not site.dtype.is_floating_point:
        dtype = torch.int64
    else:
        dtype = torch.float64 if site.dtype == torch.float32 and not site.on_cuda else site.wide_dtype
    return site.iota(place, site.shape).to(dtype) * site.as_tensor(step, dtype) + site.as_tensor(start, dtype)


def _random_words(site: Site, shape: Shape, count: int) -> list[Tensor]:
    """`count` times 32 random bits an element, which depend only on the seed and the element's row-major position."""
    seed = site.draw_seed(site.type.device)
    places = [flatten(positions(shape), shape) * count + word for word in range(count)]
    return [seed.map(P.philox, site.iota(place // 4, shape), site.iota(place % 4, shape)) for place in places]


def _uniforms(site: Site, dtype: torch.dtype, count: int = 1) -> list[Tensor]:
    """In [0, 1), with as many bits as `dtype` holds, so that none rounds up to 1."""
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    if bits <= 32:
        words = _random_words(site, site.shape, count)
        return [(word >> (32 - bits)).to(torch.int32).to(torch.float32) * 2.0**-bits for word in words]
    words = _random_words(site, site.shape, 2 * count)
    joined = [((high >> (64 - bits)) << 32) | low for high, low in zip(words[::2], words[1::2])]
    return [word.to(dtype) * 2.0**-bits for word in joined]


@lowers(aten.rand.default, aten.rand_like.default, when=_is_ordinary, dtypes=FLOATS)
def rand(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    return _uniforms(site, site.dtype)[0]


def _is_an_interval(x: torch.Tensor, low: float = 0, high: float = 1, generator: Any = None) -> bool:
    return generator is None and low <= high


@lowers(aten.uniform.default, when=_is_an_interval, dtypes=FLOATS)
def uniform(site: Site, x: Tensor, low: float = 0, high: float = 1, generator: None = None) -> Tensor:
    drawn = rand(site).map(P.fma, high - low, low).to(site.dtype)
    return drawn.unless(drawn.equals(high), low)


@lowers(aten.randn.default, aten.randn_like.default, when=_is_ordinary, dtypes=FLOATS)
def randn(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    """By the Box-Muller transform."""
    radius, turn = _uniforms(site, site.wide_dtype, 2)
    return ((1 - radius).map(P.log) * -2).map(P.sqrt) * (turn * (2 * math.pi)).map(P.cos)


def _is_a_bell(x: torch.Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> bool:
    return generator is None and std >= 0


@lowers(aten.normal_functional.default, when=_is_a_bell, dtypes=FLOATS)
def normal(site: Site, x: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Tensor:
    return randn(site).map(P.fma, std, mean)


def _is_a_range(*args: Any, **kwargs: Any) -> bool:
    low, high = _range_of(args)
    dtype = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], torch.Tensor) else torch.int64)
    is_fixed = isinstance(low, int) and isinstance(high, int)
    fits = is_fixed and dtype in INTEGERS and not overflows(low, dtype) and not overflows(high - 1, dtype)
    return (
        _is_ordinary(**kwargs)
        and (fits or (dtype == torch.int64 and not is_fixed))
        and guard_or_false(high > low)
        and guard_or_false(high - low < 2**63)
    )


def _range_of(args: Sequence[Any]) -> tuple[Any, Any]:
    ends = [arg for arg in args if not isinstance(arg, torch.Tensor | Tensor | list | tuple)]
    return (0, *ends)[-2:]  # type: ignore[return-value]


@lowers(
    aten.randint.default,
    aten.randint.low,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    when=_is_a_range,
    dtypes=INTEGERS,
)
def randint(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    """The remainder of 64 bits, which favours no value noticeably."""
    (low, high), (first, second) = _range_of(args), _random_words(site, site.shape, 2)
    span = site.as_tensor(high - low, torch.int64).bits_as(torch.uint64)
    return ((first << 32) | second).bits_as(torch.uint64).map(P.rem, span).bits_as(torch.int64) + site.as_tensor(
        low, torch.int64
    )


def _draws_one(p: torch.Tensor, num_samples: Any, replacement: bool = False, generator: Any = None) -> bool:
    is_filled = p.dim() in (1, 2) and p.dtype in FLOATS and guard_or_false(p.shape[-1] > 0)
    return generator is None and is_filled and guard_or_false(num_samples == 1)


@lowers(aten.multinomial.default, when=_draws_one)
def multinomial(site: Site, p: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each class has a clock that rings after an exponential time, sooner if it is likelier. The first to ring wins."""
    p, dim = p.widened(), p.rank - 1
    check = Check("probability tensor contains either `inf`, `nan` or element < 0")
    p = site.builder.tensor(check, [p, (p >= 0) & (p < math.inf)], p.type)
    (word,) = _random_words(site, p.shape, 1)
    # Short times decide, and all 32 bits reach them. The largest word must not round up to 1.
    uniform = ((word.to(p.dtype) + 0.5) * 2.0**-32).map(P.minimum, 1 - torch.finfo(p.dtype).eps)
    rate = (p / -(-uniform).map(P.log1p)).unless(p.equals(0), -math.inf)
    best, winner = (rate.reduce(ARGMAX, [dim], p.places(dim), part=part) for part in (0, 1))
    check = Check("invalid multinomial distribution (sum of probabilities <= 0)")
    return site.builder.tensor(check, [winner, best > -math.inf], winner.type)


@lowers(aten.bernoulli.p, when=lambda x, p, generator=None: generator is None and 0 <= p <= 1)
def bernoulli(site: Site, x: Tensor, p: Operand, generator: None = None) -> Tensor:
    return _uniforms(site, torch.float32)[0] < site.as_tensor(p, torch.float32)


@lowers(aten.native_dropout.default, when=lambda x, p, train: isinstance(p, int | float), dtypes=FLOATS)
def dropout(site: Site, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, site.as_tensor(True, torch.bool)
    kept = bernoulli(site, x, 1 - p)
    return dropout_backward(site, x, kept, 1 / (1 - p) if p < 1 else 0), kept


@lowers(aten.native_dropout_backward.default, dtypes=FLOATS)
def dropout_backward(site: Site, grad: Tensor, mask: Tensor, scale: Operand) -> Tensor:
    return site.wide(grad) * site.wide(scale).where(mask, 0)

"""Random numbers from a given seed and offset, for which PyTorch has no op.

The new op is lowered to the primitive behind all of meshfuse's random numbers, so it fuses as they do.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfuse.frontend.aten.rules import Site, lowers
from meshfuse.graph import builder, primitives

_ODD_SCRAMBLER = 0x2545F4914F6CDD1D  # spreads neighbouring offsets over unrelated keys
_FLOAT_BITS = 24


@torch.library.custom_op("meshfuse::random_words", mutates_args=())
def _random_words(key: Tensor, places: Tensor) -> Tensor:
    """32 random bits for each place in the stream that `key` names."""
    assert primitives.philox.reference is not None
    return primitives.philox.reference(key, places >> 2, places & 3)


@_random_words.register_fake
def _random_words_like(key: Tensor, places: Tensor) -> Tensor:
    return torch.empty_like(places)


@lowers(torch.ops.meshfuse.random_words.default)
def _lower_random_words(site: Site, key: builder.Tensor, places: builder.Tensor) -> builder.Tensor:
    return key.map(primitives.philox, places >> 2, places & 3)


def key_of(seed: Tensor, offset: Tensor) -> Tensor:
    return seed + offset * _ODD_SCRAMBLER


def uniform(key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Floats or doubles in [0, 1)."""
    places = torch.arange(math.prod(shape)).view(list(shape))
    if dtype == torch.float32:
        return (_random_words(key, places) >> (32 - _FLOAT_BITS)).to(dtype) * 2.0**-_FLOAT_BITS
    high, low = _random_words(key, 2 * places), _random_words(key, 2 * places + 1)
    return (((high >> 11) << 32) | low).to(dtype) * 2.0**-53


def normal(key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    radius, turn = uniform(key, [*shape, 2], dtype).unbind(-1)
    return torch.sqrt(-2 * torch.log(1 - radius)) * torch.cos(2 * math.pi * turn)

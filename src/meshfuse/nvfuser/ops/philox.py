"""Random numbers from a key, and the keys that torch's generator gives out.

Every draw takes one 64-bit key from the generator, and its numbers follow from that key alone. So a draw is replayed
by working out which key the generator gave for a seed and an offset.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshfuse.frontend.aten import factories, seeded
from meshfuse.frontend.aten.rules import Site, lowers
from meshfuse.graph import builder, primitives

_ODD_SCRAMBLER = 0x2545F4914F6CDD1D  # spreads neighbouring offsets over unrelated keys
_FLOAT_BITS = 24
_MOST_REPLAYED_ON_CPU = 1 << 16  # draws; the CPU's generator cannot skip ahead, so it must make each one

_library = torch.library.Library("meshfuse", "FRAGMENT")


def _define(schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshfuse::{name}", fake, lib=_library)
    return getattr(torch.ops.meshfuse, name).default


# Numbers from a key. Kernels make them by the rules for `torch.rand` and `torch.randn`, which these match.


def _words(key: Tensor, places: Tensor) -> Tensor:
    """32 random bits for each place in the stream that `key` names."""
    assert primitives.philox.reference is not None
    return primitives.philox.reference(key, places >> 2, places & 3)


def _uniform(key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Floats or doubles in [0, 1)."""
    places = torch.arange(math.prod(shape), device=key.device).view(list(shape))
    if dtype == torch.float32:
        return (_words(key, places) >> (32 - _FLOAT_BITS)).to(dtype) * 2.0**-_FLOAT_BITS
    high, low = _words(key, 2 * places), _words(key, 2 * places + 1)
    return (((high >> 11) << 32) | low).to(dtype) * 2.0**-53


def _normal(key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    radius, turn = _uniform(key, [*shape, 2], dtype).unbind(-1)
    return torch.sqrt(-2 * torch.log(1 - radius)) * torch.cos(2 * math.pi * turn)


def _define_draw(name: str, run: Callable[..., Tensor], rule: Callable[[Site], builder.Tensor]) -> Any:
    schema = f"{name}(Tensor key, SymInt[] shape, ScalarType dtype) -> Tensor"
    draw = _define(schema, run, lambda key, shape, dtype: key.new_empty(shape, dtype=dtype))

    @lowers(draw)
    def lower(site: Site, key: builder.Tensor, *_: Any) -> builder.Tensor:
        return rule(replace(site, draw_seed=lambda device: key))

    return draw


uniform = _define_draw("uniform_from_key", _uniform, factories.rand)
normal = _define_draw("normal_from_key", _normal, factories.randn)


# Keys


def next_key() -> Tensor:
    """From the generator of the default device, whose offset it advances by one."""
    return seeded.seeds(1, torch.empty(()).device)[0]


def key_of(seed: Tensor, offset: Tensor) -> Tensor:
    """A key that has nothing to do with the generator's."""
    return seed + offset * _ODD_SCRAMBLER


def replayed_key(seed: Tensor, offset: Tensor) -> Tensor:
    """What `next_key` gives after `torch.manual_seed(seed)` and `offset` earlier calls."""
    return key_on_cuda(seed, offset) if seed.is_cuda else _key_on_cpu(seed, offset)


def key_on_cuda(seed: Tensor, offset: Tensor) -> Tensor:
    """CUDA's generator is Philox too. `randint` joins its first two words, and adds the lowest integer."""
    high, low = (_random_words(seed, offset * 4 + word) for word in (0, 1))
    return ((high << 32) | low) ^ seeded.LOWEST_SEED


def _replay_on_cpu(seed: Tensor, offset: Tensor) -> Tensor:
    if not 0 <= int(offset) < _MOST_REPLAYED_ON_CPU:
        return key_of(seed, offset)
    generator = torch.Generator().manual_seed(int(seed))
    return seeded.draw_seeds(int(offset) + 1, seed.device, generator)[-1].clone()


_key_on_cpu = _define("key_on_cpu(Tensor seed, Tensor offset) -> Tensor", _replay_on_cpu, lambda seed, _: seed.clone())
_random_words = _define("random_words(Tensor key, Tensor places) -> Tensor", _words, lambda _, places: places.clone())


@lowers(_random_words)
def _lower_random_words(site: Site, key: builder.Tensor, places: builder.Tensor) -> builder.Tensor:
    return key.map(primitives.philox, places >> 2, places & 3)

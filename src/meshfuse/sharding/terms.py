"""The terms of a partial value, and their reduction with eager's result whichever library carries it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import MAX, MIN, SUM, Combiner, Simple
from meshfuse.graph.ir import Shape
from meshfuse.graph.ops.collective import Team
from meshfuse.sharding.placement import AVERAGE

# Gloo or NCCL cannot reduce these.
_CARRIERS = {torch.bool: torch.uint8, torch.int16: torch.int32}


def neutral_like(x: Tensor, combiner: Combiner, shape: Shape | None = None) -> Tensor:
    """The term that changes nothing. For a sum that is -0.0, since adding 0.0 would lose the sign of a zero."""
    is_float_sum = combiner in (SUM, AVERAGE) and x.dtype.is_floating_point
    value = -0.0 if is_float_sum else combiner.identity((x.dtype,))[0]
    return x.builder.full(value, replace(x.type, shape=x.shape if shape is None else shape))


def reduced_by(x: Tensor, combiner: Combiner, team: Team, collective: Callable[[Tensor, str], Tensor]) -> Tensor:
    """`collective` takes this rank's term and the name of a reduction."""
    if combiner is AVERAGE:
        return (collective(x, SUM.name).widened() / team.size).to(x.dtype)
    if combiner in (MAX, MIN) and x.dtype.is_floating_point:
        # The libraries compare with `<`, which keeps or drops a NaN depending on which rank has it.
        wide = x.widened()
        integer = torch.int32 if wide.dtype == torch.float32 else torch.int64
        extreme = torch.iinfo(integer).max if combiner is MAX else torch.iinfo(integer).min
        keys = _flip_negatives(wide.bits_as(integer)).unless(wide.is_nan(), extreme)
        return _flip_negatives(collective(keys, combiner.name)).bits_as(wide.dtype).to(x.dtype)
    return collective(x.to(_CARRIERS.get(x.dtype, x.dtype)), combiner.name).to(x.dtype)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Between the bits of floats and integers in the same order. The greatest and the least integer become NaNs."""
    return bits.unless(bits < 0, bits ^ torch.iinfo(bits.dtype).max)


def combined(terms: Sequence[Tensor], combiner: Combiner) -> Tensor:
    """Of terms that are all at hand."""
    assert isinstance(combiner, Simple)
    result = functools.reduce(lambda left, right: left.map(combiner.primitive, right), (x.widened() for x in terms))
    return (result / len(terms) if combiner is AVERAGE else result).to(terms[0].dtype)

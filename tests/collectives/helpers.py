"""Inputs that every rank can compute for every other, the results they should give, and ways to see a fault."""

import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from meshfuse.collectives.direct import transport_for
from meshfuse.errors import CollectiveError

on_our_ranks = functools.partial(on_ranks, backends=["meshfuse"], seconds=60)
on_both_devices = functools.partial(on_our_ranks, devices=["cpu", "cuda"], seconds=30)

_COMBINERS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def inputs(world, *shape, dtype=torch.float32, seed=0):
    """One tensor for each rank, on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = dtype if dtype.itemsize >= 4 else torch.float32
        return [torch.randn(shape, generator=generator, dtype=drawn).to(dtype) for _ in range(world.size)]
    low, high = (0, 2) if dtype == torch.bool else (-(2**40) if dtype.is_signed else 0, 2**40)
    return [torch.randint(low, high, shape, generator=generator).to(dtype) for _ in range(world.size)]


def mine(world, tensors):
    return tensors[world.rank].to(world.device, copy=True)


def reduced(tensors, op="sum"):
    """In rank order, in float32 or wider, rounded once."""
    dtype = tensors[0].dtype
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.float32 if dtype.itemsize < 4 else dtype
    else:
        wide = torch.int64
    total = functools.reduce(_COMBINERS[op], [tensor.to(wide) for tensor in tensors])
    if op == "avg":
        total = torch.div(total, len(tensors), rounding_mode="trunc" if wide == torch.int64 else None)
    return total.to(dtype)


def assert_same(actual, expected):
    if actual.dtype.is_floating_point and actual.dtype.itemsize == 1:
        actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def hasty_group(world, seconds):
    """A group with a short deadline, which starts to count only once the group is set up."""
    group = dist.new_group()
    dist.all_reduce(torch.ones(1, device=world.device), group=group)
    transport_for(group, world.device).window.finish()
    group.set_timeout(timedelta(seconds=seconds))
    return group


def failure_of(call, world, group=None):
    """The message. On a GPU a fault surfaces after the call, at the latest when the host waits."""
    transport = transport_for(group or dist.group.WORLD, world.device)
    with pytest.raises(CollectiveError) as caught:
        call()
        transport.window.finish()
    return str(caught.value)

"""Inputs that every rank can compute for every other, and the results they should give."""

import functools

import torch
from ranks import on_ranks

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

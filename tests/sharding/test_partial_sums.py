"""A sum over ranks rounds once, when it is complete. Here each rank's term fits no 16-bit float, and the total does."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from on_mesh import check, kinds, place, whole
from ranks import on_ranks
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import Replicate, Shard

import meshfuse as mf

EXACT = {"rtol": 0, "atol": 0}


def cancelling(world, dtype):
    """Six rows that add up to 1. The sum of the first three overflows float16, and rounds in bfloat16."""
    return torch.tensor([49152.0, 49152, 1, -49152, -49152, 0], dtype=dtype, device=world.device)[:, None].repeat(1, 4)


def by_rows(world, x):
    return x, world.mesh(), [Shard(0)]


@on_ranks(2, 2)
def test_a_sum_is_complete_before_it_is_narrowed(world):
    def function(x):
        first, second = ((x * scale).sum(0) for scale in (2, 3))
        return x.sum(0).half(), x.bfloat16().sum(0), x.half().sum(), first.bfloat16() + second.bfloat16()

    check(function, by_rows(world, cancelling(world, torch.float32)), **EXACT)


@on_ranks(2, 2)
def test_float16_products_are_summed_in_float32(world):
    def function(x):
        ones = torch.ones(3, 6, dtype=x.dtype, device=x.device)
        batch = ones[None], x[None]
        matrices = ones @ x + (2 * ones) @ x, torch.addmm(x[2], ones, x), torch.addmm(x[2], ones, x, beta=2, alpha=3)
        vectors = x.T @ ones[0], x[:, 0] @ ones[0]
        return *matrices, *vectors, torch.bmm(*batch), torch.baddbmm(x[2], *batch), F.conv1d(x[None], ones[..., None])

    check(function, by_rows(world, cancelling(world, torch.float16)), **EXACT)


@on_ranks(2, 2)
def test_a_float16_product_is_scattered_if_only_a_piece_is_wanted(world):
    mesh, x = world.mesh(), cancelling(world, torch.float16)

    def function(x, ones):
        return mf.shard(ones @ x, mesh, [Shard(1)])

    report, _ = check(function, by_rows(world, x), x.new_ones(3, 6), **EXACT)
    assert kinds(report) == ["reduce_scatter"]


def gradients(function, world, seed, *parameters):
    """Of replicated parameters, where `function` makes rows that are sharded."""
    mesh = world.mesh()
    placed = [place(parameter.requires_grad_(), mesh, [Replicate()]) for parameter in parameters]
    result = mf.jit(function)(*placed)
    return [whole(x) for x in torch.autograd.grad(result, placed, place(seed, mesh, [Shard(0)]))]


@on_ranks(2, 2)
def test_gradients_of_tables_and_biases_are_summed_in_float32(world):
    rows = functools.partial(mf.shard, mesh=world.mesh(), placements=[Shard(0)])

    def look_up(table):
        return F.embedding(rows(torch.zeros(6, dtype=torch.int64, device=table.device)), table)

    def convolve(weight, bias):
        return F.conv1d(rows(weight.new_ones(6, 1, 1)), weight, bias)[..., 0]

    for dtype in (torch.float16, torch.bfloat16):
        seed = cancelling(world, dtype)
        (of_table,) = gradients(look_up, world, seed, seed.new_zeros(1, 4))
        of_weight, of_bias = gradients(convolve, world, seed, seed.new_zeros(4, 1, 1), seed.new_zeros(4))
        assert of_table.tolist() == [[1] * 4] and of_bias.tolist() == [1] * 4
        assert dtype == torch.bfloat16 or of_weight.flatten().tolist() == [1] * 4


@on_ranks(2, 2)
def test_lookups_in_sharded_tables_are_added_in_eagers_order(world):
    def function(table, indices):
        return table[indices] + table[indices + 3] + table[indices + 2]

    indices = torch.zeros(2, dtype=torch.int64, device=world.device)
    check(function, by_rows(world, cancelling(world, torch.bfloat16)), indices, **EXACT)


@on_ranks(2, 2)
def test_all_reduces_are_not_merged_across_a_cast(world):
    def function(a, b):
        first, second = (functional.all_reduce(x, "sum", dist.group.WORLD) for x in (a, b))
        return first.half() + second.half()

    term = cancelling(world, torch.float32).chunk(2)[world.rank].sum(0)
    assert torch.compile(function, backend=mf.backend)(term, term * 2).tolist() == [3] * 4

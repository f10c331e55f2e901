"""A small all-reduce is the load step of the kernel that follows it."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks, reduced
from ranks import on_ranks
from streams.helpers import outline

import meshfuse


def total(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


def add_and_norm(summed, residual, weight):
    hidden = summed + residual
    return hidden, F.rms_norm(hidden, weight.shape, weight)


@on_both_devices(seconds=90)
def test_all_reduce_residual_and_norm_are_one_kernel_with_the_bits_of_two_steps(world, programs):
    fused = meshfuse.jit(lambda x, *others: add_and_norm(total(x), *others))
    after_the_sum = meshfuse.jit(add_and_norm)
    for dtype in (torch.bfloat16, torch.float32):
        residual, weight = (inputs(world, *shape, dtype=dtype)[0].to(world.device) for shape in ((5, 200), (200,)))
        cases = [inputs(world, 5, 200, dtype=dtype, seed=seed) for seed in range(1, 6)]
        operands = [mine(world, tensors) for tensors in cases]
        results = [fused(x, residual, weight) for x in operands]  # back to back, so that slots are used again
        assert outline(programs[-1]) == ["show", "kernel"]
        for tensors, actual in zip(cases, results):
            summed = reduced(tensors).to(world.device)
            torch.testing.assert_close(actual, after_the_sum(summed, residual, weight), rtol=0, atol=0)


@pytest.mark.parametrize("follower", [torch.sigmoid, lambda x: x.T.softmax(-1), lambda x: x.sum(-1)])
@on_both_devices(most=2, seconds=90)
def test_any_kernel_can_follow(world, programs, follower):
    tensors = inputs(world, 8, 33)
    actual = meshfuse.jit(lambda x: follower(total(x)))(mine(world, tensors))
    torch.testing.assert_close(actual.cpu(), follower(reduced(tensors)))
    assert outline(programs[0]) == ["show", "kernel"]
    assert programs[0].report().kernels[0].name.startswith("fused_all_reduce_")


@on_both_devices(most=3, seconds=90)
def test_terms_that_outlive_the_next_collectives_are_copied(world, programs):
    def function(x, y, z):
        return total(x) * total(y) * total(z)

    cases = [inputs(world, 40, seed=seed) for seed in range(3)]
    actual = meshfuse.jit(function)(*(mine(world, tensors) for tensors in cases))
    assert_same(actual, reduced(cases[0]) * reduced(cases[1]) * reduced(cases[2]))


@on_both_devices(most=3, seconds=90)
def test_a_message_that_outgrows_the_window_keeps_its_bits(world, programs):
    compiled = meshfuse.jit(lambda x: total(x) * 2)
    for count in (10, 20, (1 << 20) + 3):
        tensors = [x.index_fill(0, torch.tensor([0]), -0.0) for x in inputs(world, count)]
        actual = compiled(mine(world, tensors))
        assert_same(actual.view(torch.int32), (reduced(tensors) * 2).view(torch.int32))
    assert [outline(program) for program in programs] == [["show", "kernel"]] * 2


@on_our_ranks(most=2)
def test_a_peer_may_call_an_ordinary_all_reduce_and_must_agree_on_its_size(world):
    compiled = meshfuse.jit(lambda x: total(x) + 0)

    def all_reduce(x):
        return compiled(x) if world.rank == 0 else dist.all_reduce(x) or x

    assert all_reduce(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(meshfuse.CollectiveError, match=r"rank 1 called all_reduce\(sum, float32, 4 elements\)"):
        all_reduce(torch.ones(3 + world.rank))


@on_ranks(2, 2, backends=["gloo", "meshfuse"])
def test_other_all_reduces_stay_whole(world, programs):
    rows = 4 if world.backend == "gloo" else 1 << 15
    tensors = inputs(world, rows, 8)
    assert_same(meshfuse.jit(lambda x: total(x) * 2)(mine(world, tensors)), reduced(tensors) * 2)
    assert outline(programs[0]) == ["all_reduce", "kernel"]


@on_our_ranks(most=2)
def test_compiled_programs_skip_the_process_group(world, monkeypatch):
    compiled = meshfuse.jit(lambda x: functional.all_gather_tensor(total(x), 0, dist.group.WORLD) + 1)
    for method in ("allreduce", "all_gather_single", "_allgather_base"):
        monkeypatch.setattr(type(dist.group.WORLD), method, lambda *_: pytest.fail("the group was called"))
    assert compiled(torch.ones(1)).tolist() == [3, 3]

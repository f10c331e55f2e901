"""What counts as replicated is checked to be equal on all ranks, in every call."""

import os
import signal
from unittest import mock

import pytest
import torch
from harness import on_devices
from on_mesh import assert_holds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshfuse as mf
from meshfuse.frontend.mesh import equality
from meshfuse.frontend.mesh.checksums import checksum

BACKENDS = ["gloo", "meshfuse"]


@on_devices
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_a_checksum_tells_values_and_places_but_not_layouts(target, dtype):
    x = (torch.arange(5000).view(50, 100) % 7 % 3).to(target, dtype)
    changed, swapped = x.clone(), x.clone()
    changed[-1, -1] = not x[-1, -1]
    swapped[0, :2] = x[0, :2].flip(0)
    others = [changed, swapped, x[:0], x[0, 1]] + ([] if dtype is torch.bool else [-x])
    assert len({checksum(each, 0).item() for each in (x, *others)} | {checksum(x, 1).item()}) == len(others) + 2
    assert checksum(x.t().contiguous().t(), 0) == checksum(x, 0)


@on_ranks(most=2, backends=BACKENDS, devices=["cpu", "cuda"])
def test_each_ranks_own_batch_is_refused_with_the_remedy(world):
    mesh = world.mesh()
    torch.manual_seed(0)
    model = mf.jit(mf.distribute(nn.Linear(4, 4), mesh, {}))
    batch = torch.full((2, 4), float(world.rank), device=world.device)
    with pytest.raises(mf.ShardingError, match=r"values of `input`: ranks \[0\] against ranks \[1\].*from_local"):
        model(batch)
    model(DTensor.from_local(batch, mesh, [Shard(0)])).sum().backward()
    assert_holds(model.weight.grad, torch.full((4, 4), 2.0, device=world.device))
    for _ in range(2):
        assert_holds(model(torch.zeros_like(batch)), model.bias.to_local().expand(2, 4))


@on_ranks(least=4, most=4)
def test_later_calls_are_checked_on_any_mesh(world):
    first, rest = DeviceMesh("cpu", [0]), DeviceMesh("cpu", [1, 2, 3])
    grid = world.mesh(2, 2)
    functions = [
        lambda x: mf.shard(x * 2, grid, [Shard(0), Replicate()]),
        lambda x: mf.shard(mf.shard(x, first, [Replicate()]) * 2, rest, [Shard(0)]),
    ]
    for compiled in map(mf.jit, functions):
        x = torch.ones(6)
        assert_holds(compiled(x), x * 2)
        if world.rank == 3:
            x[4] = 0
        with pytest.raises(mf.ShardingError, match=r"values of `x`: ranks \[0, 1, 2\] against ranks \[3\]"):
            compiled(x)
        assert_holds(compiled(x.fill_(3)), x * 2)


@on_ranks(most=2)
def test_numbers_traces_and_constants_are_compared(world):
    weight = place(torch.ones(4), world.mesh(), [Shard(0)])
    scaled = mf.jit(lambda weight, scale: (weight * scale).sum())
    for scale in (1, 2, 3, 0.5, 0.25):
        assert_holds(scaled(weight, scale), torch.tensor(4.0 * scale))
    calls = [
        ("values of `scale`", lambda: scaled(weight, world.rank + 5)),
        ("values of `scale`", lambda: scaled(weight, world.rank + 0.75)),
        ("different programs", lambda: scaled(weight, [2, 0.25][world.rank])),
        ("different programs", lambda: mf.jit(lambda x: x * torch.tensor([world.rank + 1.0] * 4))(weight)),
    ]
    for problem, call in calls:
        with pytest.raises(mf.ShardingError, match=problem):
            call()


@on_ranks(most=2)
def test_an_unchanged_tensor_is_read_once_and_an_overwritten_one_never(world):
    weight, table = place(torch.ones(100), world.mesh(), [Shard(0)]), torch.ones(100)  # too long to be read as a list
    compiled = mf.jit(lambda weight, table, out: out.copy_(weight * table).sum())
    with mock.patch.object(equality, "checksum", wraps=checksum) as counted:
        for _ in range(3):
            assert_holds(compiled(weight, table, torch.full((100,), float(world.rank))), torch.tensor(100.0))
    assert counted.call_count == 1


@on_ranks(most=2, backends=BACKENDS)
def test_a_rank_may_trace_alone_if_its_program_is_the_same(world):
    weight = place(torch.ones(4), world.mesh(), [Shard(0)])
    compiled = mf.jit(lambda weight, note: weight.sum() * (2 if note else 3))
    for note in ("a", "ab"[world.rank]):
        assert_holds(compiled(weight, note), torch.tensor(8.0))
    with pytest.raises(mf.ShardingError, match="different programs"):
        compiled(weight, "a" * world.rank)


@on_ranks(most=2, backends=BACKENDS, seconds=60, killed_rank=1)
def test_a_rank_that_dies_before_the_first_call_is_named(world):
    weight = place(torch.ones(4), world.mesh(), [Shard(0)])
    torch.distributed.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(mf.CollectiveError, match="rank 1 died"):
        mf.jit(torch.sum)(weight)


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_distribute_gives_buffers_the_first_ranks_values(world):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Identity()).to(world.device)
    model[0].running_mean += world.rank + 1
    model[0].num_batches_tracked += world.rank
    model[1].register_buffer("tied", model[0].running_mean)
    model[1].register_buffer("mask", torch.tensor([world.rank, 1]).bool().expand(3, 2), persistent=False)
    mf.distribute(model, world.mesh(), {})
    assert model[1].tied is model[0].running_mean and model[1].tied.tolist() == [1, 1]
    assert model[0].num_batches_tracked == 0 and model[1].mask.tolist() == [[False, True]] * 3
    assert "1.mask" not in model.state_dict()

"""`stream` on a mesh: one chunk's collective travels while the next chunk is multiplied."""

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from streams.helpers import loops, outline
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import meshfuse
from meshfuse import shard, stream
from meshfuse.collectives.channel import GroupChannel

everywhere = on_ranks(2, 2, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])


def randn(world, *shape):
    return torch.randn(shape, dtype=torch.float64).to(world.device)


def compare(function, mesh, *placed):
    """Runs it on (tensor, placement) pairs, and checks the result and every gradient against one device's."""
    plain = [tensor.requires_grad_() for tensor, _ in placed]
    sharded = [distribute_tensor(tensor.detach(), mesh, [place]).requires_grad_() for tensor, place in placed]
    actual, expected = meshfuse.jit(function)(*sharded).full_tensor(), function(*plain)
    torch.testing.assert_close(actual, expected)
    gradients = torch.autograd.grad(actual.sin().sum(), sharded)
    torch.testing.assert_close([g.full_tensor() for g in gradients], torch.autograd.grad(expected.sin().sum(), plain))


@everywhere
def test_a_tensor_parallel_mlp_reduces_each_chunk_in_both_passes(world, programs):
    mesh = world.mesh()

    def mlp(x, up, down):
        y = F.linear(F.gelu(F.linear(stream(x, 0, 4), up)), down)
        return shard(y, mesh, [Replicate()])

    x, up, down = randn(world, 10, 6), randn(world, 8, 6), randn(world, 6, 8)
    compare(mlp, mesh, (x, Replicate()), (up, Shard(0)), (down, Shard(1)))
    (forward,), (backward,) = map(loops, programs)
    assert outline(forward)[-3:] == ["mm", "start all_reduce", "wait"]
    assert outline(backward)[-4:] == ["mm", "start all_reduce", "addmm", "wait"]  # a weight's gradient hides the wait


@pytest.mark.parametrize("place", ["input", "result"])
@everywhere
def test_an_all_gather_feeds_a_matmul_chunk_by_chunk(world, programs, place):
    mesh = world.mesh()

    def column_parallel(x, w):
        y = F.linear(shard(stream(x, 0, 3) if place == "input" else x, mesh, [Replicate()]), w)
        return stream(y, 0, 3) if place == "result" else y

    compare(column_parallel, mesh, (randn(world, 14, 6), Shard(0)), (randn(world, 8, 6), Shard(0)))
    assert outline(loops(programs[0])[0])[:3] == ["start all_gather", "wait", "mm"]


@everywhere
def test_a_matmul_feeds_a_reduce_scatter_chunk_by_chunk(world, programs):
    mesh = world.mesh()

    def row_parallel(x, w):
        return shard(F.linear(stream(x, 0, 2), w), mesh, [Shard(0)])

    compare(row_parallel, mesh, (randn(world, 12, 6), Shard(1)), (randn(world, 8, 6), Shard(1)))
    assert outline(loops(programs[0])[0])[-3:] == ["mm", "start reduce_scatter", "wait"]


@on_ranks(3, 3, backends=["gloo", "meshfuse"])
def test_uneven_shards_keep_their_collectives_whole(world, programs):
    def row_parallel(x, w):
        return F.linear(stream(x, 0, 2), w).tanh()

    compare(row_parallel, world.mesh(), (randn(world, 5, 4), Shard(1)), (randn(world, 8, 4), Shard(1)))
    assert not any("wait" in outline(loop) for program in programs for loop in loops(program))


@on_ranks(2, 2, backends=["gloo", "meshfuse"])
def test_the_next_matmul_runs_before_a_late_peer_joins_the_first_all_reduce(world, monkeypatch):
    """Rank 1 holds back until rank 0 has multiplied two chunks. Without overlap both would wait for ever."""
    mesh, x, w = world.mesh(), randn(world, 4 * 256, 8), randn(world, 256, 8)
    compiled = meshfuse.jit(lambda x, w: shard(F.linear(stream(x, 0, 4), w), mesh, [Replicate()]))
    arguments = [distribute_tensor(tensor, mesh, [Shard(1)]) for tensor in (x, w)]
    compiled(*arguments)

    start = GroupChannel.start

    def counted_start(*tensors):
        if world.rank == 1:
            world.store.wait(["rank 0 multiplied 2"])
        world.store.set(f"rank {world.rank} multiplied {world.store.add(f'count {world.rank}', 1)}", "")
        return start(*tensors)

    monkeypatch.setattr(GroupChannel, "start", counted_start)
    torch.testing.assert_close(compiled(*arguments).to_local(), F.linear(x, w))

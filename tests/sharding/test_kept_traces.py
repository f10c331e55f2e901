"""On a mesh, each rank loads its own trace, whatever the others do."""

import pytest
import torch
from kept_traces import traced_frames
from on_mesh import assert_holds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

import meshfuse as mf

pytestmark = pytest.mark.keeps_traces


@pytest.fixture
def use_folder(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path / name))


def _start(mesh, placement, lengths=(3,)):
    """Calls a new jitted function, differentiates one of its two results, and returns how much was traced."""
    torch.compiler.reset()
    torch.manual_seed(0)

    def function(x, weight):
        y = mf.shard(x @ weight, mesh, [Replicate()])
        return y.tanh(), y + 1

    compiled = mf.jit(function)
    with traced_frames() as traced:
        for length in lengths:
            x = torch.randn(length, 4).to(mesh.device_type)
            weight = torch.randn(4, 4).to(mesh.device_type).requires_grad_()
            placed = place(weight, mesh, [placement])
            actual, expected = compiled(x, placed)[0], function(x, weight)[0]
            assert actual.device_mesh == mesh
            assert_holds(actual, expected)
            actual.sum().backward()
            expected.sum().backward()
            assert_holds(placed.grad, weight.grad)
    return len(traced)


@on_ranks(most=2, backends=["meshfuse"], devices=["cpu", "cuda"])
def test_ranks_start_warm_together_or_alone(world, use_folder):
    mesh = world.mesh()
    use_folder("first")
    assert [_start(mesh, Shard(0)), _start(mesh, Shard(0))] == [1, 0]
    if world.rank == 1:
        use_folder("empty")
    assert _start(mesh, Shard(0), lengths=(3, 5)) == 1 + world.rank


@on_ranks(most=2)
def test_other_placements_and_meshes_are_misses(world, use_folder):
    use_folder("cache")

    def start(ranks, placement, wanted):
        torch.compiler.reset()
        mesh, x = DeviceMesh("cpu", ranks), torch.arange(4.0).view(2, 2)
        with traced_frames() as traced:
            result = mf.jit(lambda x: mf.shard(x + 1, mesh, wanted))(place(x, mesh, [placement]))
        assert list(result.placements) == wanted
        assert_holds(result, x + 1)
        return len(traced)

    assert [start([0, 1], Shard(0), [Shard(0)]) for _ in range(2)] == [1, 0]
    assert start([0, 1], Shard(1), [Shard(0)]) == 1
    assert start([0, 1], Shard(0), [Shard(1)]) == 1
    assert start([1], Shard(0), [Shard(0)]) == 1


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_whole_step_starts_warm_and_knows_what_is_fully_sharded(world, use_folder):
    mesh = world.mesh(1, 2, names=("model", "data"))
    use_folder("cache")

    def train(placement):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4, bias=False).to(world.device), torch.randn(2, 4).to(world.device)
        expected = model.weight.detach() - x.sum(0)
        mf.distribute(model, mesh["data"], {"weight": [placement]})
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)

        def step(x):
            model(mf.shard(x, mesh["data"], [Shard(0)])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with traced_frames() as traced:
            mf.jit(step)(x)
        assert_holds(model.weight, expected)
        return len(traced)

    assert [train(mf.FullyShard()), train(mf.FullyShard()), train(Shard(0))] == [1, 0, 1]

"""Mistakes are named, with the user's line, and never hang."""

import pytest
import torch
from on_mesh import assert_holds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshfuse as mf

on_two_ranks = on_ranks(most=2)


def refusal(call, problem):
    """The message, which must quote a line of this file."""
    with pytest.raises(mf.ShardingError, match=problem) as raised:
        call()
    assert f'File "{__file__}", line' in str(raised.value)
    return str(raised.value)


@on_two_ranks
def test_bad_annotations(world):
    mesh, x = world.mesh(), torch.randn(4, 6)
    beyond = DeviceMesh("cpu", [0, 5], _init_backend=False)
    mistakes = {
        r"cannot shard dim 2 .* shape \[4, 6\]": (mesh, [Shard(2)]),
        "cannot shard dim -3": (mesh, [Shard(-3)]),
        "one placement for each of the 1 axes of its mesh, but has 2": (mesh, [Shard(0), Replicate()]),
        "has rank 5, but this job has only ranks 0 to 1": (beyond, [Shard(0)]),
        "must be a DeviceMesh, not a list": ([0, 1], [Shard(0)]),
        "must be a list": (mesh, Shard(0)),
        "has the placement 0": (mesh, [0]),
        "mixes kinds of Partial": (world.mesh(1, 2), [Partial("sum"), Partial("max")]),
    }
    for problem, where in mistakes.items():

        def function(x, where=where):
            return mf.shard(x * 2, *where)

        calls = [function, mf.jit(function), lambda x: mf.explain(function, x)]
        for call in calls[:2] if where[0] is beyond else calls:  # Dynamo cannot trace a mesh with no process group
            assert "return mf.shard(x * 2, *where)" in refusal(lambda: call(x), problem)  # noqa: B023


@pytest.mark.parametrize(
    ("dim", "chunks", "problem"),
    [(2, 2, r"cannot stream dim 2 of a tensor of shape \[4, 6\]"), (0, 0, "at least 1, not 0"), (0, 2.0, "not 2.0")],
)
def test_bad_streams(dim, chunks, problem):
    message = refusal(lambda: mf.jit(lambda x: mf.stream(x, dim, chunks))(torch.randn(4, 6)), problem)
    assert "mf.stream(x, dim, chunks)" in message


@pytest.mark.parametrize("write", [lambda y: y.add_(1), lambda y: y[0].zero_(), lambda y: nn.ReLU(inplace=True)(y)])
def test_writing_to_an_annotation(write):
    def function(x):
        y = mf.stream(x * 2, 0, 2)
        write(y)
        return y

    assert "y = mf.stream(" in refusal(lambda: mf.jit(function)(torch.randn(4, 6)), "written to in place")


@on_two_ranks
def test_annotations_under_torch_compile(world):
    mesh, x = world.mesh(), torch.randn(4, 6)
    streamed = torch.compile(lambda x: mf.stream(x, 0, 2) + 1, backend=mf.backend, fullgraph=True)
    torch.testing.assert_close(streamed(x), x + 1)
    sharded = torch.compile(lambda x: mf.shard(x, mesh, [Shard(0)]) + 1, backend=mf.backend)
    refusal(lambda: sharded(x), "not under torch.compile")


@on_two_ranks
def test_a_local_shard_of_the_wrong_shape(world):
    mesh, double = world.mesh(), mf.jit(lambda rows: rows * 2)

    def with_rows(count):
        return DTensor.from_local(torch.ones(count, 6), mesh, [Shard(0)], shape=(5, 6), stride=(6, 1))

    # Rank 0's is right, and it hears of rank 1's.
    refusal(lambda: double(with_rows(3)), r"`rows` .* on rank 1 its local shard must have shape \[2, 6\], not \[3, 6\]")
    assert_holds(double(with_rows(3 - world.rank)), torch.full((5, 6), 2.0))
    refusal(lambda: double(with_rows(4)), r"not \[4, 6\]")


@on_ranks(least=3, most=3)
def test_ranks_with_different_programs_are_named(world):
    mesh, is_odd = world.mesh(), world.rank == 1
    x = place(torch.ones(6, 4), mesh, [Shard(0)])
    calls = [
        lambda: mf.jit(lambda x: x.sum() * (2 + is_odd))(x),
        lambda: mf.jit(lambda x: mf.shard(x, mesh, [Shard(1) if is_odd else Replicate()]))(x),
        lambda: mf.jit(lambda x, y: x.sum() + y)(x, torch.ones(3 + is_odd)),
    ]
    for call in calls:
        refusal(call, r"different programs: ranks \[0, 2\] against ranks \[1\]")
    assert_holds(mf.jit(torch.sum)(x), torch.tensor(24.0))


@on_two_ranks
def test_bad_plans_leave_the_module_as_it_was(world):
    mesh, model = world.mesh(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    mistakes = {
        r"'\*.wieght' matches no parameter": {"*.wieght": [Shard(0)]},
        "cannot shard dim 1 of the parameter `1.bias`": {"1.*": [Shard(1)]},
        "0.weight and 1.weight, which are one parameter": {"0.weight": [Shard(0)], "1.weight": [Shard(1)]},
        "`0.bias` cannot be Partial": {"0.bias": [Partial()]},
    }
    for problem, plan in mistakes.items():
        refusal(lambda plan=plan: mf.distribute(model, mesh, plan), problem)
        assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    mf.distribute(model, mesh, {})
    refusal(lambda: mf.distribute(model, mesh, {}), "already a DTensor")


@on_two_ranks
def test_what_a_mesh_cannot_repeat(world):
    x = place(torch.randn(4, 6, requires_grad=True), world.mesh(), [Shard(0)])
    refusal(lambda: mf.jit(lambda y: y.mul_(2))(x + 1), "updates an argument that requires grad")
    refusal(lambda: mf.jit(lambda a, b: a.add_(b))(x.detach(), x.detach()), "shares memory with another")
    with pytest.raises(mf.MeshfuseError, match="double backward"):
        torch.autograd.grad(mf.jit(torch.exp)(x).sum(), x, create_graph=True)

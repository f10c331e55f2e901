"""What PyTorch builds on a process group."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks, reduced
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from meshfuse.collectives.direct import transport_for

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_both_devices(most=3)
def test_data_parallel_training_matches_one_process(world, transport, wrapper):
    reference = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 2)).double()
    model = copy.deepcopy(reference).to(world.device)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    else:
        fully_shard(model[0], mesh=world.mesh())
        fully_shard(model, mesh=world.mesh())
    batches = inputs(world, 4, 7, dtype=torch.float64)

    train(model, mine(world, batches))
    train(reference, torch.cat(batches))

    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        torch.testing.assert_close(whole.cpu(), expected)


@on_both_devices()
def test_dtensor_redistributes(world, transport):
    mesh, tensors = world.mesh(), inputs(world, 7, 5)
    sharded = distribute_tensor(mine(world, tensors), mesh, [Shard(0)])
    assert_same(sharded.redistribute(mesh, [Shard(1)]).full_tensor(), tensors[0])

    partial = DTensor.from_local(mine(world, tensors), mesh, [Partial()])
    assert_same(partial.redistribute(mesh, [Shard(1)]).full_tensor(), reduced(tensors))
    assert_same(partial.redistribute(mesh, [Replicate()]).to_local(), reduced(tensors))


@on_both_devices(most=3)
def test_functional_collectives(world, transport):
    group, tensors = dist.group.WORLD, inputs(world, world.size, 3)
    tensor, ones = mine(world, tensors), [1] * world.size

    assert_same(functional.all_reduce(tensor, "sum", group), reduced(tensors))
    assert_same(functional.broadcast(tensor, 1, group), tensors[1])
    assert_same(functional.all_gather_tensor(tensor, 0, group), torch.cat(tensors))
    assert_same(functional.reduce_scatter_tensor(tensor, "sum", 0, group)[0], reduced(tensors)[world.rank])
    assert_same(functional.all_to_all_single(tensor, ones, ones, group), torch.stack(tensors)[:, world.rank])
    assert_same(functional.all_reduce_coalesced([tensor, tensor], "max", group)[1], reduced(tensors, "max"))

    # Its result is a wrapper with no memory of its own.
    pending = functional.all_reduce(tensor, "sum", group)
    dist.all_reduce(pending, dist.ReduceOp.MIN)
    assert_same(pending, reduced(tensors))


@on_our_ranks(most=2)
def test_torch_compile(world, transport):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        y = x * 2
        dist.all_reduce(y)
        return y + 1

    tensors = inputs(world, 5)
    assert_same(step(mine(world, tensors)), reduced(tensors) * 2 + 1)


@on_our_ranks()
def test_objects(world, transport):
    gathered = [None] * world.size
    dist.all_gather_object(gathered, {"rank": "x" * world.rank})
    assert gathered == [{"rank": "x" * rank} for rank in range(world.size)]
    assert dist.get_backend() == dist.group.WORLD.name() == "meshfuse"


@on_our_ranks(4, 4)
def test_each_axis_of_a_mesh_is_a_group_of_ours(world):
    mesh, tensors = world.mesh(2, 2), inputs(world, 6)
    for axis, team in enumerate([tensors[world.rank % 2 :: 2], tensors[world.rank // 2 * 2 :][:2]]):
        tensor = mine(world, tensors)
        dist.all_reduce(tensor, group=mesh.get_group(axis))
        assert_same(tensor, reduced(team))
        assert transport_for(mesh.get_group(axis), world.device).size == 2


@on_both_devices(most=3)
def test_a_group_splits_into_groups_of_ours(world):
    members, tensors = [world.size - 1, 0], inputs(world, 3)
    for _ in range(2):  # under the same name
        group = dist.group.WORLD.split_group(members, group_name="ends")
        assert (group is None) == (world.rank not in members)
        if group is not None:
            assert (group.group_name, group.rank()) == ("ends", members.index(world.rank))
            assert transport_for(group, world.device).size == 2
            tensor = mine(world, tensors)
            dist.all_reduce(tensor, group=group)
            assert_same(tensor, reduced([tensors[rank] for rank in members]))
            assert group.split_group([group.rank()]).size() == 1
            group.barrier().wait()
            group.shutdown()
    with pytest.raises(ValueError, match="distinct ranks from 0 to"):
        dist.group.WORLD.split_group([0, world.size])


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older versions split only a group that is bound to a GPU")
@on_our_ranks(3, 3)
def test_torchs_split_group(world):
    group, tensor = dist.split_group(split_ranks=[[0, 2], [1]]), torch.tensor([world.rank + 1])
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == (2 if world.rank == 1 else 4)
    assert transport_for(group, world.device) is not None
    dist.barrier()


@on_our_ranks(most=2)
def test_sparse_tensors_and_shorthands_go_to_gloo(world):
    sparse = torch.eye(2)[world.rank].to_sparse()
    dist.all_reduce(sparse)
    dense = torch.ones(2)
    dist.group.WORLD.allreduce(dense).wait()
    assert (sparse.to_dense().tolist(), dense.tolist()) == ([1.0, 1.0], [2.0, 2.0])

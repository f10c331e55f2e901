"""A store may outlive a group, as torchrun's does."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import on_both_devices, on_our_ranks
from collectives.launchers import LAUNCHERS, run_python

from meshfuse.collectives.direct import transport_for
from meshfuse.collectives.keys import Handshake
from meshfuse.collectives.presence import wait_for
from meshfuse.collectives.shm import memory


@on_both_devices(most=3)
def test_groups_follow_each_other_in_one_store(world):
    for turn in range(2 * world.size):
        dist.destroy_process_group()
        # Whoever is early finds only the keys of earlier groups.
        time.sleep(0.1 * (world.rank == turn % world.size))
        dist.init_process_group("meshfuse", store=world.store, rank=world.rank, world_size=world.size)
        assert transport_for(dist.group.WORLD, world.device) is not None

        for group in (dist.group.WORLD, dist.new_group()):
            ours, nets = (torch.full([2], turn, device=world.device) for _ in range(2))
            dist.all_reduce(ours, group=group)
            group.allreduce(nets).wait()
            assert ours.tolist() == nets.tolist() == [turn * world.size] * 2
        dist.barrier()


@pytest.mark.parametrize("survivors", [(), (0,), (1,), (0, 1), (1, 2), (0, 1, 2)])
def test_a_handshake_ignores_one_that_was_cut_short(survivors):
    store, ranks = dist.HashStore(), (0, 1, 2)
    old = [Handshake(store, ranks, rank) for rank in survivors]
    for handshake in old * 2:
        if handshake.is_complete():
            handshake.keys.set("stale", "")

    new = [Handshake(store, ranks, rank) for rank in ranks[:2]]
    assert [handshake.is_complete() for handshake in new * 2] == [False, True] * 2
    assert wait_for(new[0], seconds=0) == {2: ""}
    new.append(Handshake(store, ranks, 2))
    assert [handshake.is_complete() for handshake in new * 2][3:] == [True] * 3

    new[0].keys.set("fresh", "")
    assert all(each.keys.check(["fresh"]) and not each.keys.check(["stale"]) for each in new)


@pytest.mark.parametrize("impostor", ["data file", "pipe", "other segment"])
@on_our_ranks(most=2)
def test_nothing_but_the_groups_own_memory_is_opened(world, impostor, monkeypatch, tmp_path):
    data = tmp_path / "data"
    data.write_bytes(b"\7" * (16 << 20))
    os.mkfifo(tmp_path / "pipe")
    openers = {
        "data file": lambda: open(data, "rb"),  # noqa: SIM115
        "pipe": lambda: open(tmp_path / "pipe", "r+b", buffering=0),  # noqa: SIM115
        "other segment": lambda: memory._create(16 << 20),
    }
    offer = memory._offer
    with openers[impostor]() as file:
        monkeypatch.setattr(memory, "_offer", lambda real: offer(real)._replace(path=offer(file).path))
        group = dist.new_group()
    assert transport_for(group, world.device) is None

    tensor = torch.ones(2)
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [2, 2]
    assert data.read_bytes() == b"\7" * (16 << 20)
    dist.barrier()


TRAINING = """
import os, pathlib, signal
import torch, torch.distributed as dist, meshfuse
from torch.distributed.tensor import Shard, distribute_tensor

mesh = meshfuse.init()
folder = pathlib.Path(os.environ["JOB_FOLDER"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
state = torch.load(folder / "checkpoint")
weight = distribute_tensor(state["weight"], mesh, [Shard(0)]).requires_grad_()
loss_of = meshfuse.jit(lambda weight, batch: (weight @ batch).tanh().square().mean())

for step in range(len(state["losses"]), len(state["batches"])):
    if (attempt, step, dist.get_rank()) == (0, 3, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    loss = loss_of(weight, state["batches"][step].to(mesh.device_type))
    loss.backward()
    with torch.no_grad():
        weight -= weight.grad
    weight.grad = None
    state["losses"].append((attempt, loss.full_tensor().item()))
    state["weight"] = weight.detach().full_tensor()
    if dist.get_rank() == 0 and step % 2:
        torch.save(state, folder / "unfinished")
        (folder / "unfinished").replace(folder / "checkpoint")
"""


def test_a_killed_job_restarts_from_its_checkpoint(tmp_path, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    weight, batches = torch.randn(4, 3, generator=generator), torch.randn(6, 3, 5, generator=generator)
    torch.save({"weight": weight, "batches": batches, "losses": []}, tmp_path / "checkpoint")
    monkeypatch.setenv("JOB_FOLDER", str(tmp_path))

    run_python(TRAINING, [*LAUNCHERS["torchrun"][1], "--max-restarts=1"])

    expected = []
    for batch in batches:
        loss = (weight.requires_grad_() @ batch).tanh().square().mean()
        weight = (weight - torch.autograd.grad(loss, weight)[0]).detach()
        expected.append(loss.item())
    attempts, losses = zip(*torch.load(tmp_path / "checkpoint")["losses"])
    assert attempts == (0, 0, 1, 1, 1, 1)
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected))

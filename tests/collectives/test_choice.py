"""Which transport a group takes, and what it says about it."""

import socket

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks

from meshfuse.collectives import switches
from meshfuse.collectives.direct import transport_for
from meshfuse.support import log


@pytest.fixture
def log_file(world, monkeypatch, tmp_path):
    monkeypatch.setenv("MESHFUSE_DEBUG", "trace")
    monkeypatch.setenv("MESHFUSE_DEBUG_FILE", str(tmp_path / "log"))
    log.configure()
    return tmp_path / "log"


def assert_works_on_net(world, group):
    assert transport_for(group, world.device) is None
    tensors = inputs(world, world.size, 3, dtype=torch.int64)
    tensor, other = mine(world, tensors), mine(world, tensors)
    dist.all_to_all_single(other, tensor, group=group)
    assert_same(other, torch.stack(tensors)[:, world.rank])
    dist.all_reduce(tensor, group=group, async_op=True).wait()
    assert_same(tensor, sum(tensors))
    assert_same(functional.all_gather_tensor(tensor, 0, group), sum(tensors).repeat(world.size, 1))
    if world.device.type == "cpu" and world.rank < 2:
        (dist.recv if world.rank else dist.send)(other, 1 - world.rank, group)
        assert_same(other, torch.stack(tensors)[:, 0])
    dist.barrier(group)


@on_both_devices(most=2)
def test_local_ranks_share_memory_and_say_so(world, log_file):
    dist.all_reduce(torch.ones(3, device=world.device), group=dist.new_group())
    name = {"cpu": "SHM", "cuda": "P2P"}[world.device.type]
    assert f"[rank {world.rank}] meshfuse INFO group 1 of 2 ranks, on {world.device}: {name}" in log_file.read_text()
    assert f"TRACE group 1: all_reduce(sum, float32, 3 elements) on {name}" in log_file.read_text()


@on_both_devices(most=3)
def test_one_ranks_switch_moves_all_to_net(world, log_file, monkeypatch):
    switch = {"cpu": "NCCL_SHM_DISABLE", "cuda": "NCCL_P2P_DISABLE"}[world.device.type]
    monkeypatch.setenv(switch, "1" if world.rank == 1 else "0")
    assert_works_on_net(world, dist.new_group())
    assert f"because on rank 1, {switch} is set" in log_file.read_text()


@pytest.fixture
def nccl_file(monkeypatch, tmp_path):
    for variable in ("NCCL_SHM_DISABLE", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return tmp_path / "nccl.conf"


@pytest.mark.parametrize(
    ("variable", "is_off", "turning_off", "leaving_on"),
    [
        ("NCCL_SHM_DISABLE", switches.shm_is_off, ["1", " 1", "01", "0x1", "+1", "1x"], ["", "0", "00", "2", "false"]),
        ("NCCL_P2P_DISABLE", switches.p2p_is_off, ["1", "1 ", "0X01"], ["", "0 ", "-1", "10", "true"]),
        ("NCCL_P2P_LEVEL", switches.p2p_is_off, ["LOC", "0", "0x0"], ["", "NVL", "SYS", "loc", "1", " 0"]),
    ],
)
def test_switches_are_read_as_nccl_reads_them(variable, is_off, turning_off, leaving_on, monkeypatch, nccl_file):
    for value in turning_off + leaving_on:
        monkeypatch.setenv(variable, value)
        assert bool(is_off()) == (value in turning_off), repr(value)


def test_nccls_file_counts_where_the_environment_is_silent(monkeypatch, nccl_file):
    nccl_file.write_text("#NCCL_SHM_DISABLE=1\nNCCL_P2P_LEVEL=LOC\n")
    assert (switches.shm_is_off(), switches.p2p_is_off()) == (None, "NCCL_P2P_LEVEL is LOC")
    monkeypatch.setenv("NCCL_P2P_LEVEL", "NVL")
    assert switches.p2p_is_off() is None


@on_our_ranks(3, 3)
def test_only_groups_that_span_machines_use_net(world, log_file, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "far" if world.rank == 2 else "near")
    assert_works_on_net(world, dist.new_group())
    assert "NET (Gloo), because the ranks are on 2 machines" in log_file.read_text()

    neighbours = dist.new_group([0, 1])
    assert world.rank == 2 or transport_for(neighbours, world.device) is not None
    dist.barrier()

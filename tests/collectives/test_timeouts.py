"""Timeouts mean what they mean on Gloo."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import failure_of, hasty_group, on_both_devices, on_our_ranks
from torch.distributed.distributed_c10d import _set_pg_timeout

from meshfuse.errors import CollectiveError

HASTY = 0.1
PATIENT = timedelta(seconds=30)


def let_rank_1_be_late(world):
    time.sleep(4 * HASTY * world.rank)


def barrier(group, timeout):
    """`dist.barrier(timeout=)`, which torch 2.11 lacks."""
    options = dist.BarrierOptions()
    options.timeout = timeout
    group.barrier(opts=options).wait()


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
@on_both_devices(most=2)
def test_a_timeout_can_be_raised(world):
    for raise_timeout in (lambda group: group.set_timeout(PATIENT), lambda group: _set_pg_timeout(PATIENT, group)):
        group, tensor = hasty_group(world, HASTY), torch.ones(1, device=world.device)
        raise_timeout(group)
        let_rank_1_be_late(world)
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == 2


@on_our_ranks(most=2)
def test_a_barriers_own_timeout_counts_for_that_barrier_alone(world):
    group = hasty_group(world, HASTY)
    for patient_barrier in (lambda: barrier(group, PATIENT), lambda: group.barrier(timeout=PATIENT).wait()):
        let_rank_1_be_late(world)
        patient_barrier()
    if world.rank == 0:
        assert f"rank 1 did not arrive within {HASTY} s" in failure_of(lambda: dist.barrier(group), world, group)

    group = dist.new_group()
    if world.rank == 0:
        message = failure_of(lambda: barrier(group, timedelta(seconds=0.2)), world, group)
        assert "rank 1 did not arrive within 0.2 s" in message
    dist.barrier()


@on_our_ranks(most=2)
def test_a_waits_timeout_replaces_the_groups_for_a_recv(world):
    group, tensor = hasty_group(world, HASTY), torch.full([1], world.rank)
    let_rank_1_be_late(world)
    work = dist.isend(tensor, 0, group) if world.rank else dist.irecv(tensor, 1, group)
    work.wait(PATIENT)
    assert tensor.item() == 1


@on_our_ranks(most=2)
def test_a_recvs_clock_starts_at_its_wait(world):
    group, tensor = hasty_group(world, HASTY), torch.full([1], world.rank)
    work = None if world.rank else dist.irecv(tensor, 1, group)
    let_rank_1_be_late(world)
    if world.rank == 1:
        dist.send(tensor, 0, group)
    dist.barrier()
    if world.rank == 0:
        work.wait()
        assert tensor.item() == 1
        with pytest.raises(RuntimeError, match=f"did not answer tag 0 within {HASTY} s"):
            dist.irecv(tensor, 1, group).get_future().wait()
    dist.barrier()


@on_both_devices(most=2)
def test_a_wait_that_runs_out_may_be_repeated(world, transport):
    tensor = torch.ones(1, device=world.device)
    if world.rank == 1:
        world.store.wait(["ran out"])
    work = dist.all_reduce(tensor, async_op=True)
    if world.rank == 0:
        with pytest.raises(CollectiveError, match=f"did not finish within {HASTY} s"):
            work.wait(timedelta(seconds=HASTY))
        world.store.set("ran out", "")
    work.wait(PATIENT)
    assert tensor.item() == 2

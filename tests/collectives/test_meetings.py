"""The meeting that ranks hold after each trace. A test that waited for its deadline would fail first."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import failure_of, on_our_ranks
from ranks import on_ranks

from meshfuse.errors import CollectiveError, ShardingError
from meshfuse.frontend.mesh.agreement import Meeting

BACKENDS = ["gloo", "meshfuse"]


def meet(world, digest="same"):
    meeting = Meeting(range(world.size))
    meeting.agree_on(digest)
    return meeting


def stay_until_all_are_done(world, ranks):
    world.store.set(f"done {world.rank}", "")
    world.store.wait([f"done {rank}" for rank in ranks])


@pytest.mark.parametrize("earlier_meetings", [0, 1])
@on_ranks(3, 3, backends=BACKENDS, seconds=30, killed_rank=2)
def test_a_killed_rank_is_named(world, earlier_meetings):
    for _ in range(earlier_meetings):
        meet(world)
    stay_until_all_are_done(world, range(3))
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CollectiveError, match="rank 2 died"):
        meet(world)


@on_ranks(most=2, backends=BACKENDS, devices=["cpu", "cuda"], seconds=30)
def test_a_rank_that_traces_alone_hears_that_its_peer_has_gone_on(world):
    meeting, tensor = meet(world), torch.ones(1, device=world.device)
    meeting.count_call()
    dist.all_reduce(tensor)
    if world.rank == 0:
        with pytest.raises(
            CollectiveError, match=r"rank 0 compiled a program, but ranks \[1\] did not:\n.*has gone on"
        ):
            meet(world)
    elif world.backend == "meshfuse":
        meeting.count_call()
        assert "rank 0 gave up: rank 0 compiled a program" in failure_of(lambda: dist.all_reduce(tensor), world)
    if world.backend == "gloo":  # the rank may still fall into step
        meeting.count_call()
        dist.all_reduce(tensor)
        assert tensor.item() == 4
        meet(world, "next")
    stay_until_all_are_done(world, range(2))


@on_our_ranks(most=2)
def test_a_peer_in_any_collective_on_shm_has_gone_on(world):
    if world.rank == 0:
        with pytest.raises(CollectiveError, match="rank 1 has gone on to barrier"):
            meet(world)
    else:
        assert "rank 0 gave up: rank 0 compiled a program" in failure_of(dist.barrier, world)


@on_ranks(3, 3, backends=BACKENDS, seconds=30)
def test_a_rank_that_is_slow_to_compile_is_no_fault(world):
    other_group, tensors = dist.new_group(), torch.ones(2, 1)
    meet(world).count_call()
    works = [dist.all_reduce(tensors[0], async_op=True)]
    if world.rank == 1:  # ahead on another group, as a thread that saves checkpoints may be
        works.append(dist.all_reduce(tensors[1], group=other_group, async_op=True))
        time.sleep(1.7)
    meet(world)
    if world.rank != 1:
        dist.all_reduce(tensors[1], group=other_group)
    for work in works:
        work.wait()
    assert tensors.tolist() == [[3], [3]]
    dist.barrier()


@on_ranks(most=2, backends=BACKENDS, seconds=30)
def test_a_later_job_in_the_same_store_does_not_read_old_answers(world):
    meet(world)
    for job in range(2):
        # A job ends with rank 0 one meeting ahead. Gloo itself needs keys of its own to join again.
        if world.rank == 0:
            Meeting(range(2)).excuse(ShardingError("stale"))
        dist.barrier()
        store = dist.distributed_c10d._get_default_store()
        dist.destroy_process_group()
        own = dist.PrefixStore(f"job {job}", world.store)
        dist.init_process_group(world.backend, store=own, rank=world.rank, world_size=2)
        dist.distributed_c10d._world.pg_map[dist.group.WORLD] = world.backend, store
        for number in range(2):
            time.sleep(0.05 * (world.rank == number))
            meet(world, f"{job} {number}")
    dist.barrier()


@on_ranks(3, 3, seconds=30)
def test_a_rank_outside_the_meshes_waits_for_nobody(world):
    if world.rank < 2:
        world.store.wait(["done 2"])
    Meeting([0, 1]).agree_on("outside" if world.rank == 2 else "inside")
    stay_until_all_are_done(world, range(3))

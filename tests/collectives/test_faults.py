import contextlib
import itertools
import os
import re
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import failure_of, hasty_group, on_both_devices, on_our_ranks

from meshfuse.collectives.direct import transport_for
from meshfuse.collectives.reductions import FLOAT8S
from meshfuse.errors import CollectiveError

DISAGREEMENTS = {
    "count": (lambda x: dist.all_reduce(x[:5]), "all_reduce(sum, float32, 5 elements)"),
    "empty": (lambda x: dist.all_reduce(x[:0]), "all_reduce(sum, float32, 0 elements)"),
    "dtype": (lambda x: dist.all_reduce(x.int()), "all_reduce(sum, int32, 8 elements)"),
    "reduction": (lambda x: dist.all_reduce(x, dist.ReduceOp.MAX), "all_reduce(max, float32, 8 elements)"),
    "operation": (lambda x: dist.broadcast(x, 0), "broadcast(float32, 8 elements, root 0)"),
    "async": (lambda x: dist.reduce(x, 1, async_op=True).wait(), "reduce(sum, float32, 8 elements, root 1)"),
}


@pytest.mark.parametrize("difference", DISAGREEMENTS)
@on_both_devices()
def test_every_rank_hears_what_each_one_called(world, transport, difference):
    odd_call, description = DISAGREEMENTS[difference]
    call = odd_call if world.rank == 1 else dist.all_reduce
    tensor = torch.ones(8, device=world.device)

    message = failure_of(lambda: call(tensor), world)

    assert "rank 0 called all_reduce(sum, float32, 8 elements)" in message
    assert f"rank 1 called {description}" in message
    if world.device.type == "cpu":
        assert tensor.tolist() == [1.0] * 8
    elif world.rank == 0:
        assert tensor.isnan().all()
    assert "can no longer be used" in failure_of(lambda: dist.all_reduce(tensor), world)


def assert_dtypes_are_named(world, dtypes, collective):
    group = dist.new_group()
    tensor = torch.zeros(4, device=world.device).to(dtypes[world.rank])
    message = failure_of(lambda: collective(tensor, group), world, group)
    for rank, dtype in enumerate(dtypes):
        assert re.search(rf"rank {rank} called .*\b{str(dtype).removeprefix('torch.')}, ", message)
    world.store.set(f"{group.group_name}/{world.rank}", "")
    world.store.wait([f"{group.group_name}/{1 - world.rank}"])
    dist.destroy_process_group(group)


@on_both_devices(most=2)
def test_dtypes_that_travel_alike_are_told_apart(world):
    def all_reduce(tensor, group):  # torch.distributed would turn complex numbers into reals
        transport_for(group, world.device).all_reduce(tensor, tensor)

    lookalikes = [*sorted(FLOAT8S, key=str), torch.float32, torch.complex64, torch.float64, torch.uint8, torch.bool]
    for pair in itertools.pairwise(lookalikes):
        assert_dtypes_are_named(world, pair, all_reduce)


@on_both_devices(most=2)
def test_float8_is_not_mistaken_for_the_float32_that_it_travels_as(world):
    collectives = [
        lambda tensor, group: dist.all_reduce(tensor, group=group),
        lambda tensor, group: dist.reduce(tensor, 0, group=group),
        lambda tensor, group: transport_for(group, world.device).reduce_scatter(tensor[:2].clone(), tensor),
        lambda tensor, group: transport_for(group, world.device).show(tensor),
    ]
    for collective in collectives:
        assert_dtypes_are_named(world, (torch.float8_e4m3fn, torch.float32), collective)

    transport, tensor = transport_for(dist.group.WORLD, world.device), torch.ones(4, device=world.device)
    with pytest.raises(ValueError, match="float8_e5m2"):
        transport.all_reduce(tensor, tensor.to(torch.float8_e5m2))


@on_our_ranks(3)
def test_a_subgroup_speaks_of_global_ranks(world):
    group = dist.new_group([0, 2])
    if world.rank in (0, 2):
        message = failure_of(lambda: dist.all_reduce(torch.ones(1 + world.rank), group=group), world, group)
        assert "rank 2 called all_reduce(sum, float32, 3 elements)" in message
    dist.barrier()


@on_both_devices()
def test_split_sizes_that_do_not_fit_each_other(world, transport):
    expected = [2 if (world.rank, peer) == (0, 1) else 1 for peer in range(world.size)]
    output, input = torch.empty(sum(expected), device=world.device), torch.ones(world.size, device=world.device)
    message = failure_of(lambda: dist.all_to_all_single(output, input, expected, [1] * world.size), world)
    assert "rank 1 sends 1 elements to rank 0, which expects 2" in message


@on_our_ranks(most=2)
def test_a_recv_of_the_wrong_size(world):
    if world.rank == 0:
        dist.send(torch.ones(4), 1)
        message = failure_of(dist.barrier, world)
    else:
        message = failure_of(lambda: dist.recv(torch.empty(3), 0), world)
    assert "rank 0 called send(float32, 4 elements)" in message
    assert "rank 1 called recv(float32, 3 elements)" in message


@on_both_devices()
def test_the_deadline_names_who_is_missing(world):
    group = hasty_group(world, seconds=1)
    if world.rank != 1:
        message = failure_of(lambda: dist.broadcast(torch.ones(2, device=world.device), 0, group), world, group)
        assert "broadcast(float32, 2 elements, root 0) cannot finish" in message
        assert "rank 1 did not arrive within 1 s; it last called all_reduce(sum, float32, 1 elements)" in message
        assert message.count("rank") == 1
    dist.barrier()


@on_our_ranks(most=2)
def test_a_recv_has_a_deadline(world):
    group = hasty_group(world, seconds=1)
    if world.rank == 0:
        message = failure_of(lambda: dist.recv(torch.empty(2), 1, group, tag=9), world, group)
        assert "rank 1 did not answer tag 9 within 1 s" in message
    dist.barrier()


@on_our_ranks(most=2)
def test_making_a_group_has_a_deadline(world):
    if world.rank == 0:
        with pytest.raises(CollectiveError, match=r"rank 1 did not join group 1 within 0\.2 s"):
            dist.new_group(timeout=timedelta(seconds=0.2))
    dist.barrier()


@on_our_ranks(3, 3, killed_rank=2)
def test_making_a_group_does_not_wait_for_a_killed_rank(world):
    dist.barrier()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CollectiveError, match="rank 2 died"):
        dist.new_group()


@on_our_ranks(devices=["cuda"], killed_rank=0)
def test_a_kernel_does_not_wait_for_a_killed_peer(world, transport):
    dist.barrier()
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    assert "rank 0 died" in failure_of(lambda: dist.all_reduce(torch.ones(2, device=world.device)), world)


@on_our_ranks(killed_rank=0)
def test_a_killed_peer_is_named_within_two_seconds_and_leaves_no_file(world):
    # A rank that missed the death would report this group's deadline instead.
    groups = [hasty_group(world, seconds=2) for _ in range(3)]
    windows = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "meshfuse" in line and " rw-s " in line
    ]
    assert windows
    assert all(line.endswith("/memfd:meshfuse (deleted)") for line in windows)
    dist.barrier()
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)

    tensor = torch.ones(1 << 20)
    assert "rank 0 died" in failure_of(lambda: dist.all_reduce(tensor, group=groups[0]), world, groups[0])
    assert "rank 0 died" in failure_of(lambda: dist.recv(tensor, 0, groups[1]), world, groups[1])
    assert "rank 0 died" in failure_of(lambda: dist.send(tensor, 0, groups[2]), world, groups[2])


@on_both_devices()
def test_ctrl_c_stops_a_wait_and_tells_the_peers(world, transport):
    tensor = torch.ones(2, device=world.device)
    dist.all_reduce(tensor)
    dist.barrier()
    if world.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(tensor)
            dist.barrier()
        world.store.set("interrupted", "")
    else:
        world.store.wait(["interrupted"])
        # Rank 0 had already given its part of the first one.
        assert "rank 0 gave up" in failure_of(lambda: [dist.all_reduce(tensor) for _ in range(2)], world)
    world.store.set(f"done {world.rank}", "")
    world.store.wait([f"done {rank}" for rank in range(world.size)])


@on_both_devices()
def test_teardown_waits_for_nobody(world, transport):
    tensor = torch.ones(2, device=world.device)
    if world.rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        world.store.set("gone", "")
        with pytest.raises(CollectiveError, match="it was destroyed"):
            work.wait()
    else:
        world.store.wait(["gone"])
        message = failure_of(lambda: [dist.all_reduce(tensor) for _ in range(2)], world)
        assert ("rank 0 left the group" if world.device.type == "cpu" else "rank 0 gave up") in message


@on_our_ranks(most=2)
def test_only_the_owner_may_open_the_memory(world):
    modes = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            if "memfd:meshfuse" in os.readlink(link):
                modes.add(link.stat().st_mode & 0o777)
    assert modes == {0o600}


@on_our_ranks(most=2)
def test_a_slow_peer_is_no_fault(world):
    time.sleep(0.3 * world.rank)
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2

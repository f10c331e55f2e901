import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks, reduced

from meshfuse.errors import CollectiveError


@on_our_ranks()
def test_an_async_call_returns_at_once_and_finishes_by_itself(world, transport):
    tensors = inputs(world, transport.show_limit)
    tensor = mine(world, tensors)
    if world.rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with pytest.raises(CollectiveError, match=r"did not finish within 0\.01 s"):
            work.wait(timedelta(milliseconds=10))
        world.store.set("called", "")
        world.store.wait(["peer is done"])
        while not work.is_completed():
            time.sleep(0.001)
    else:
        world.store.wait(["called"])
        dist.all_reduce(tensor)
        world.store.set("peer is done", "")
    assert_same(tensor, reduced(tensors))


@on_both_devices()
def test_async_blocking_and_direct_calls_keep_their_order(world, transport):
    cases = [inputs(world, 1000 + seed, seed=seed) for seed in range(12)]
    tensors = [mine(world, case) for case in cases]
    works = []
    for number, tensor in enumerate(tensors):
        style = (number + world.rank) % 4
        if style == 0:
            dist.all_reduce(tensor)
        elif style == 1:
            transport.all_reduce(tensor, tensor)
        else:
            works.append(dist.all_reduce(tensor, async_op=True))
    for work in reversed(works):
        work.wait()
    for tensor, case in zip(tensors, cases):
        assert_same(tensor, reduced(case))


@on_both_devices(most=2)
def test_a_callback_may_run_a_collective_and_wait_for_it(world, transport):
    def again(future):
        (tensor,) = future.value()
        return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

    time.sleep(0.05 * world.rank)  # so that on rank 0 the callback runs in the background
    future = dist.all_reduce(torch.ones(2, device=world.device), async_op=True).get_future().then(again)
    dist.barrier()
    assert future.wait().tolist() == [4.0, 4.0]

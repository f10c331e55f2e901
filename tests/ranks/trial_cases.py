"""Tests that go wrong on purpose. `test_harness.py` runs them in a second pytest and reads its report."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from ranks import on_ranks


@on_ranks(3, 3)
def test_one_rank_fails(world):
    if world.rank == 1:
        print("last words of one rank")
        assert world.rank == 0
    time.sleep(600)


@on_ranks(2, 2)
def test_one_rank_crashes(world):
    if world.rank == 1:
        os._exit(7)
    dist.barrier()


@on_ranks(2, 2)
def test_one_rank_skips(world):
    if world.rank == 1:
        pytest.skip("not on this rank")
    dist.barrier()


@on_ranks(2, 2, least_machines=2)
def test_needs_two_machines():
    pytest.fail("ran on one machine")


@on_ranks(2, 2)
def test_changes_settings():
    os.environ["LEFT_BEHIND"] = "1"
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch._dynamo.config.suppress_errors = True
    assert torch.ones(1).dtype == torch.float64


@on_ranks(2, 2)
def test_sees_none_of_them(world):
    assert "LEFT_BEHIND" not in os.environ
    assert torch.is_grad_enabled()
    assert not torch._dynamo.config.suppress_errors
    total = torch.ones(1)
    dist.all_reduce(total)
    assert (total.item(), total.dtype) == (world.size, torch.float32)

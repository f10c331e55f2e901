"""What compiled programs use."""

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks, reduced

from meshfuse.collectives.direct import transport_for


@on_both_devices()
def test_explicit_outputs_leave_the_input_alone(world, transport):
    for count in [33, transport.show_limit // 4 + 1]:
        tensors = inputs(world, world.size, count)
        input = mine(world, tensors)
        whole, part = torch.empty_like(input), torch.empty_like(input[0])

        transport.all_reduce(whole, input, "max")
        assert_same(whole, reduced(tensors, "max"))
        transport.reduce_scatter(part, input)
        assert_same(part, reduced(tensors)[world.rank])
        transport.all_gather(whole, part)
        assert_same(whole, reduced(tensors))
        transport.all_to_all(whole, input)
        assert_same(whole, torch.stack(tensors)[:, world.rank])
        assert_same(input, tensors[world.rank])


@on_both_devices()
def test_every_rank_is_shown_its_peers_tensors(world, transport):
    shapes = [(3, 5), (3, 5), (3, 5), (5, 3), (), (0, 2), (transport.show_limit // 2,)]
    cases = [inputs(world, *shape, dtype=torch.bfloat16, seed=seed) for seed, shape in enumerate(shapes)]
    seen = []
    for tensors in cases:
        views = transport.show(mine(world, tensors))
        assert all(view.data_ptr() % 64 == 0 and view.device == world.device for view in views)
        seen.append(torch.stack(views))
    for copies, tensors in zip(seen, cases):
        assert_same(copies, torch.stack(tensors))


@on_our_ranks(most=2)
def test_shown_views_hold_still_while_a_peer_runs_ahead(world, transport):
    views = transport.show(torch.full([4], 10 + world.rank))
    if world.rank == 1:
        work = dist.all_reduce(torch.zeros(4), async_op=True)
        assert not work.is_completed()
        world.store.set("ahead", "")
        work.wait()
    else:
        world.store.wait(["ahead"])
        assert [view.tolist() for view in views] == [[10] * 4, [11] * 4]
        dist.all_reduce(torch.zeros(4))


@on_our_ranks(most=2)
def test_bad_tensors_are_refused(world, transport):
    with pytest.raises(ValueError, match=f"at most {transport.show_limit} bytes"):
        transport.show(torch.empty(transport.show_limit + 1, dtype=torch.uint8))
    with pytest.raises(ValueError, match="contiguous"):
        transport.all_reduce(torch.empty(2, 3), torch.empty(3, 2).t())
    with pytest.raises(ValueError, match="unknown reduction 'median'"):
        transport.all_reduce(torch.empty(2), torch.empty(2), "median")


@on_our_ranks(most=2)
def test_other_groups_and_devices_have_no_transport(world):
    assert transport_for(dist.new_group(backend="gloo"), world.device) is None
    assert transport_for(dist.group.WORLD, torch.device("meta")) is None
    dist.barrier()

"""`FullyShard`, and the buckets and the order of a training step's collectives."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from harness import report_and_result
from on_mesh import assert_holds, kinds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import meshfuse as mf
from meshfuse.sharding import schedule


def stack(world, layers, width):
    torch.manual_seed(0)
    parts = [part for _ in range(layers) for part in (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*parts).to(world.device)


def trained_once(model, reference, x, placed):
    """Compares the loss and the gradients, and returns the report."""
    report, loss = report_and_result(mf.jit(lambda x: model(x).square().mean()), placed)
    expected = reference(x).square().mean()
    loss.backward()
    expected.backward()
    assert_holds(loss, expected)
    for ours, eagers in zip(model.parameters(), reference.parameters()):
        assert ours.grad.placements == ours.placements
        assert_holds(ours.grad, eagers.grad)
    return report


def most_gathered_ahead(report):
    """The most gathers that start with no matmul between them."""
    events = re.findall(r"all_gather_\d+\.(?:start|run)|torch\.(?:add)?mm", report.host_program)
    return max(map(len, "".join("g" if "gather" in event else " " for event in events).split()))


@on_ranks(most=3, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_small_parameters_share_buckets_and_weights_are_gathered_just_ahead(world, monkeypatch):
    monkeypatch.setattr(schedule, "_SMALLEST_BUCKET", 0)
    mesh, reference = world.mesh(), stack(world, 10, 50)
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*": [mf.FullyShard()]})
    assert {parameter.placements for parameter in model.parameters()} == {(Shard(0),)}
    x = torch.randn(240, 50).to(world.device)
    report = trained_once(model, reference, x, place(x, mesh, [Shard(0)]))
    assert set(kinds(report)) == {"all_gather", "all_reduce"}
    assert set(kinds(report.backward)) == {"all_gather", "reduce_scatter"}
    assert 4 <= kinds(report).count("all_gather") <= 10  # for 40 parameters
    assert 4 <= kinds(report.backward).count("reduce_scatter") <= 10
    assert most_gathered_ahead(report) <= 4 and most_gathered_ahead(report.backward) <= 4
    assert len(re.findall(r"all_gather_\d+\.start", report.host_program)) >= 4  # and are waited for later


@pytest.mark.slow
@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_whole_step_gathers_again_for_its_backward(world, monkeypatch):
    monkeypatch.setattr(schedule, "_SMALLEST_BUCKET", 0)
    mesh, reference, x = world.mesh(), stack(world, 12, 32), torch.randn(240, 32).to(world.device)
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*": [mf.FullyShard()]})

    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    report, _ = report_and_result(mf.jit(stepper(model)), place(x, mesh, [Shard(0)]))
    stepper(reference)(x)
    for ours, eagers in zip(model.parameters(), reference.parameters()):
        assert_holds(ours.detach(), eagers.detach())
    gathered = sum(each.nbytes for each in report.collectives if each.kind == "all_gather")
    assert 1.5 < gathered / sum(parameter.nbytes for parameter in reference.parameters()) < 2.2
    assert most_gathered_ahead(report) <= 4 and kinds(report).count("reduce_scatter") <= 10


@on_ranks(most=2)
def test_a_weight_is_gathered_although_the_batch_is_smaller_or_replicated(world):
    mesh, reference = world.mesh(), stack(world, 1, 64)
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*": [mf.FullyShard()]})
    model = copy.deepcopy(model).to(torch.float64).to(torch.float32)  # which replaces every parameter
    x = torch.randn(2, 64)
    for batch in (x, place(x, mesh, [Shard(0)])):
        report = mf.explain(model, batch)
        assert sum(each.nbytes for each in report.collectives if each.kind == "all_gather") >= 64 * 64 * 4


@on_ranks(most=2)
def test_under_autocast_the_narrow_copy_travels_and_an_optimizer_sends_nothing(world):
    mesh = world.mesh()
    model = mf.distribute(nn.Linear(64, 64, bias=False), mesh, {"*": [mf.FullyShard()]})
    with torch.autocast("cpu", torch.bfloat16):
        (gather,) = mf.explain(model, place(torch.randn(4, 64), mesh, [Shard(0)])).collectives
    assert gather.nbytes == 64 * 64 * 2
    with torch.no_grad():
        assert not mf.explain(lambda step: model.weight.sub_(step * 0.1), model.weight.clone()).collectives


@on_ranks(most=2)
def test_data_parallel_gradients_share_a_bucket(world):
    mesh, reference = world.mesh(), stack(world, 3, 16)
    x = torch.randn(6, 16)
    report = trained_once(mf.distribute(copy.deepcopy(reference), mesh, {}), reference, x, place(x, mesh, [Shard(0)]))
    assert kinds(report.backward) == ["all_reduce"]


@on_ranks(least=4, most=4)
def test_with_tensor_parallelism_no_rank_gathers_a_whole_weight(world):
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    plan = {"0.*": [mf.FullyShard(), Shard(0)], "2.weight": [mf.FullyShard(), Shard(1)]}
    model, x = mf.distribute(copy.deepcopy(reference), mesh, plan), torch.randn(4, 64)
    report = trained_once(model, reference, x, place(x, mesh, [Shard(0), Replicate()]))
    on_groups = [x for x in report.collectives + report.backward.collectives if x.kind in ("all_gather", "all_reduce")]
    assert max(each.nbytes for each in on_groups) < 128 * 64 * 4


@on_ranks(most=2)
def test_weights_that_are_placed_by_hand_are_gathered_just_ahead_too(world):
    mesh = world.mesh()

    def function(x, weights):
        for weight in [mf.shard(weight, mesh, [Replicate()]) for weight in weights]:
            x = F.gelu(F.linear(x, weight))
        return x.sum()

    weights = [place(torch.randn(16, 16, requires_grad=True), mesh, [Shard(0)]) for _ in range(12)]
    report = mf.explain(function, place(torch.randn(80, 16), mesh, [Shard(0)]), weights)
    assert most_gathered_ahead(report) <= 4 and most_gathered_ahead(report.backward) <= 4


@on_ranks(most=2)
def test_it_is_no_placement_for_a_value(world):
    with pytest.raises(mf.ShardingError, match="only for the plan of `distribute`"):
        mf.shard(torch.ones(4), world.mesh(), [mf.FullyShard()])

"""Stages that are placed by their weights alone, and the microbatches that `stream` makes across them."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import compilations, report_and_result
from on_mesh import assert_holds, kinds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from transformers import LlamaConfig, LlamaForCausalLM

import meshfuse as mf
from meshfuse.runtime.workers import one_forward_one_backward


def llama_in_stages(world, is_tied=False):
    """One layer to a rank. It returns the model on one device too."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": world.size}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).to(world.device)
    model, stages = copy.deepcopy(reference), [DeviceMesh(world.device.type, [rank]) for rank in range(world.size)]
    body = model.model
    for part, stage in [(body.embed_tokens, stages[0]), *zip(body.layers, stages), (body.norm, stages[-1])]:
        mf.distribute(part, stage, {})
    mf.distribute(model.lm_head, stages[0 if is_tied else -1], {})
    return model, reference


def stepper(model, loss_of, chunks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(x):
        loss = loss_of(model, mf.stream(x, 0, chunks))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def language_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def check_steps(model, reference, loss_of, x, chunks, placed=None):
    ours, eagers = mf.jit(stepper(model, loss_of, chunks)), stepper(reference, loss_of, chunks)
    report, loss = report_and_result(ours, x if placed is None else placed)
    assert_holds(loss, eagers(x))
    assert_holds(ours(x if placed is None else placed), eagers(x))
    for parameter, expected in zip(model.parameters(), reference.parameters()):
        assert_holds(parameter.detach(), expected.detach(), atol=1e-5, rtol=1e-4)
    return report


@pytest.mark.slow
@on_ranks(most=2)
def test_one_activation_goes_forward_and_one_gradient_back(world):
    model, _ = llama_in_stages(world)
    report = mf.explain(language_loss, model, torch.randint(50, (4, 8)))
    assert [each.nbytes for each in report.collectives + report.backward.collectives] == [4 * 8 * 32 * 4] * 2


@on_ranks(most=3, devices=["cpu", "cuda"])
def test_a_whole_step_runs_one_forward_one_backward(world):
    model, reference = llama_in_stages(world)
    report = check_steps(model, reference, language_loss, torch.randint(50, (10, 8)).to(world.device), chunks=5)
    lag = world.size - 1 - world.rank
    loop = f"one_forward_one_backward(chunk, 10, 5, {lag})" if lag else "for_chunks(chunk, 10, 5)"
    assert loop in report.host_program and report.host_program.count("def chunk") == 1
    assert kinds(report) == ["send_recv"] * (4 if 0 < world.rank < world.size - 1 else 2)


@pytest.mark.slow
@on_ranks(most=2)
def test_chunks_that_return_to_a_stage_go_one_at_a_time(world):
    model, reference = llama_in_stages(world, is_tied=True)
    report = check_steps(model, reference, language_loss, torch.randint(50, (5, 8)), chunks=3)
    assert "for_chunks(chunk, 5, 3)" in report.host_program and kinds(report) == ["send_recv"] * 4


def mlp_in_stages(meshes, plans, middle):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 32), middle(), nn.Linear(32, 16)) for _ in meshes]
    model = copy.deepcopy(nn.Sequential(*blocks))
    for block, mesh in zip(model, meshes):
        mf.distribute(block, mesh, plans)
    return model, nn.Sequential(*blocks)


def squared_error(model, x):
    return F.mse_loss(model(x), torch.ones_like(x))


@on_ranks(least=4, most=4)
@pytest.mark.parametrize("within", ["tensor", "data"])
def test_each_stage_is_parallel_within(world, within):
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])]
    plan = {"0.*": [Shard(0)], "2.weight": [Shard(1)]} if within == "tensor" else {}
    model, reference = mlp_in_stages(meshes, plan, nn.GELU)
    x = torch.randn(16, 16)
    report = check_steps(model, reference, squared_error, x, 4, place(x, meshes[0], [Shard(0)]) if not plan else None)
    assert ("one_forward_one_backward" in report.host_program) == (world.rank < 2)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@on_ranks(most=2)
def test_a_stage_that_needs_the_whole_batch_gets_it_whole(world):
    model, reference = mlp_in_stages([DeviceMesh("cpu", [rank]) for rank in range(2)], {}, Centred)
    report = check_steps(model, reference, squared_error, torch.randn(8, 16), chunks=4)
    assert [each.nbytes for each in report.collectives] == [8 * 16 * 4] * 2


@pytest.mark.parametrize("lag, chunks", list(itertools.product([1, 3], [2, 7])))
def test_a_stage_holds_one_chunk_for_each_stage_from_it_on(lag, chunks):
    held, most, finished = set(), [], []

    def chunk(number, start, length):
        held.add(number)
        most.append(len(held))
        yield from range(3)
        held.remove(number)
        finished.append(number)

    one_forward_one_backward(chunk, 14, chunks, lag)
    assert finished == list(range(chunks)) and max(most) == min(lag + 1, chunks)


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_stage_has_one_device_on_every_rank(world):
    layer = mf.distribute(nn.Linear(4, 4), DeviceMesh(world.device.type, [0]), {})
    assert layer.weight.device == world.device and isinstance(layer.weight, nn.Parameter)
    doubled, x = layer.weight.detach() * 2, torch.ones(4, device=world.device)  # torch puts rank 1's on the CPU
    scaled = mf.jit(lambda weight: weight * x)
    with compilations() as made:
        results = [scaled(doubled), scaled(doubled)]
    assert len(made) == 1
    for result in results:
        assert result.device == world.device and (world.rank or torch.equal(result.to_local(), doubled.to_local()))


@on_ranks(most=2)
def test_a_call_that_cannot_be_traced_names_the_cause(world):
    layer = mf.distribute(nn.Linear(4, 4), world.mesh(), {})
    with pytest.raises(mf.ShardingError, match=r"(?s)cannot trace this call.*same reduction dim"):
        mf.jit(lambda x: x @ layer.weight)(torch.ones(2, 5))

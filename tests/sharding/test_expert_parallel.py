"""Experts that are sharded: tokens travel to them by all-to-all, and the weights stay put."""

import copy

import pytest
import torch
from harness import report_and_result
from on_mesh import assert_holds, check, kinds, place, whole
from ranks import on_ranks
from torch.distributed.tensor import Shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import meshfuse as mf

EXPERTS, WIDTH = 6, 16


def small(world, *shape):
    return torch.randint(-1, 2, shape).to(world.device, torch.bfloat16).requires_grad_()


def mixture(put_back):
    def function(x, choices, gates, up, down):
        order = choices.flatten().argsort(stable=True)
        ends = (choices.flatten()[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(x[order // 2], up.mT, offs=ends).clamp(-1, 1)
        rows = torch._grouped_mm(hidden, down.mT, offs=ends) * gates.flatten()[order, None]
        return put_back(x, rows, order)

    return function


WAYS_BACK = {
    "gather": lambda x, rows, order: rows[order.argsort()].view(len(x), 2, -1).sum(1),
    "index_add": lambda x, rows, order: x.index_add(0, order // 2, rows),
    "scatter": lambda x, rows, order: torch.zeros_like(rows).index_put((order,), rows).view(len(x), 2, -1).sum(1),
}


def arguments(world, choices):
    mesh, tokens = world.mesh(), len(choices)
    tensors = small(world, tokens, WIDTH), choices.to(world.device), small(world, tokens, 2)
    weights = small(world, EXPERTS, 32, WIDTH), small(world, EXPERTS, WIDTH, 32)
    return [(tensor, mesh, [Shard(0)]) for tensor in (*tensors, *weights)]


@on_ranks(most=3, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
@pytest.mark.parametrize("way_back", WAYS_BACK)
def test_tokens_go_to_their_experts_and_come_back(world, way_back):
    torch.manual_seed(0)
    report, y = check(
        mixture(WAYS_BACK[way_back]), *arguments(world, torch.randint(EXPERTS, (24, 2))), atol=0.5, rtol=0.03
    )
    assert y.placements == (Shard(0),)
    for each in (report, report.backward):
        assert kinds(each).count("all_to_all") == 2
        assert all(other.nbytes <= 24 * 2 * 8 for other in each.collectives if other.kind != "all_to_all")


@on_ranks(most=2, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_one_trace_serves_any_routing_even_if_a_rank_gets_no_tokens(world):
    torch.manual_seed(0)
    function = mixture(WAYS_BACK["gather"])
    jitted = mf.jit(function)
    for low, high in [(0, EXPERTS), (0, 2), (5, 6)]:
        given = arguments(world, torch.randint(low, high, (24, 2)))
        plain, placed = [tensor for tensor, _, _ in given], [place(*each) for each in given]
        ours, eagers = whole(jitted(*placed)), function(*plain)
        torch.autograd.backward([ours.sum(), eagers.sum()])
        assert_holds(ours, eagers)
        assert_holds(placed[3].grad, plain[3].grad)


@pytest.mark.slow
@on_ranks(most=2)
def test_a_hugging_face_mixture_trains_with_its_experts_sharded(world):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=50, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes)
    reference, mesh, tokens = Qwen3MoeForCausalLM(config), world.mesh(), torch.randint(50, (2, 16))
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*.experts.*": [Shard(0)]})
    step = mf.jit(lambda ids: model(ids, labels=ids, use_cache=False).loss)
    report, loss = report_and_result(step, place(tokens, mesh, [Shard(0)]))
    expected = reference(tokens, labels=tokens, use_cache=False).loss
    torch.autograd.backward([loss, expected])
    assert_holds(loss, expected)
    for ours, eagers in zip(model.parameters(), reference.parameters()):
        assert_holds(ours.grad, eagers.grad, atol=1e-6, rtol=1e-3)
    for each in (report, report.backward):
        assert kinds(each).count("all_to_all") == 2
        assert all(other.nbytes < 32 * 32 * 4 for other in each.collectives if other.kind == "all_gather")

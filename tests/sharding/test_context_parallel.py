"""Attention over a sharded sequence: queries stay where they are, and causal work is balanced."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import compilations
from on_mesh import assert_holds, check, kinds, place
from ranks import on_ranks
from torch.distributed.tensor import Replicate, Shard
from transformers import LlamaConfig, LlamaForCausalLM

import meshfuse as mf
from meshfuse.graph.factors import operations
from meshfuse.graph.ops.attention import Attention


def sharded(world, tokens, dtype=torch.float32, grad=True):
    torch.manual_seed(0)
    tensors = (torch.randn(2, 2, tokens, 16).to(world.device, dtype).requires_grad_(grad) for _ in range(3))
    mesh = world.mesh()
    return [(tensor, mesh, [Shard(2)]) for tensor in tensors]


def attention_work(compilation):
    graphs = compilation.graphs.forward, compilation.graphs.backward
    return [
        sum(each.op.cost(each).multiplications for each in operations(graph) if isinstance(each.op, Attention))
        for graph in graphs
    ]


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@on_ranks(most=3, devices=["cpu", "cuda"])
@pytest.mark.parametrize("tokens", [32 * 9, 32], ids=["in stripes", "in one run"])
def test_causal(world, tokens):
    report, y = check(causal, *sharded(world, tokens), atol=2e-5, rtol=1e-4)
    assert y.placements == (Shard(2),)
    assert kinds(report).count("all_gather") == 2
    assert kinds(report.backward).count("reduce_scatter") >= 1


@on_ranks(most=2, devices=["cpu", "cuda"])
@pytest.mark.parametrize("grad", [False, True])
def test_causal_in_bfloat16(world, grad):
    report, _ = check(causal, *sharded(world, 256, torch.bfloat16, grad), atol=0.04, rtol=0.02)
    assert kinds(report).count("all_gather") == 2


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_mask_is_cut_with_the_queries(world):
    mask = torch.randn(64, 64, generator=torch.Generator().manual_seed(1)).to(world.device)
    report, y = check(F.scaled_dot_product_attention, *sharded(world, 64), mask, atol=2e-5, rtol=1e-4)
    assert y.placements == (Shard(2),) and kinds(report) == ["all_gather"] * 2


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_llama_moves_only_its_keys_and_values_and_balances_the_work(world):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)).to(world.device)
    mesh, tokens = world.mesh(), torch.randint(50, (2, 128)).to(world.device)
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*": [Replicate()]})
    with compilations() as made:
        loss = mf.jit(lambda ids: model(ids, labels=ids, use_cache=False).loss)(place(tokens, mesh, [Shard(1)]))
    expected = reference(tokens, labels=tokens, use_cache=False).loss
    torch.autograd.backward([loss, expected])
    assert_holds(loss, expected)
    for ours, eagers in zip(model.parameters(), reference.parameters()):
        assert_holds(ours.grad, eagers.grad, atol=1e-6, rtol=1e-3)

    (compilation,) = made
    scores = 2 * 4 * 128 * 128 // 2
    forward, backward = attention_work(compilation)
    assert forward <= 0.6 * scores * 2 * 16 and backward <= 0.6 * scores * 5 * 16
    large = [
        (each.kind, each.nbytes) for each in compilation.forward.report().collectives if each.nbytes > tokens.nbytes
    ]
    assert large == [("all_gather", 2 * 2 * 128 * 16 * 4)] * 2

"""The attention kernels of GPUs can be traced without one, which shows how they would be partitioned."""

import pytest
import torch
from sharded_programs import global_graphs

import meshfuse
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.collective import Team, collective_of
from meshfuse.pipeline import compile_graph
from meshfuse.sharding.joint import Constraints, join
from meshfuse.sharding.partition import partition
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.sharding.propagate import propagate
from meshfuse.targets import installed_target

aten = torch.ops.aten
KERNELS = {
    "flash": lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, is_causal=True),
    "efficient": lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, is_causal=True),
    "cudnn": lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, is_causal=True),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("rank", "heads"), [(1, 2), (2, 0)])
def test_sharded_heads_need_no_collective(kernel, rank, heads):
    qkv = [torch.randn(2, 4, 32, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    forward, backward, convention = global_graphs(lambda *qkv: KERNELS[kernel](*qkv)[:1], qkv)
    joint = join(forward, backward, convention.results, convention.saved_sizes, convention.differentiable)
    mesh = Mesh((3,), (0, 1, 2), (Team((0, 1, 2), rank, "a group", (0, 1, 2)),))
    constraints = Constraints(mesh, mesh, dict.fromkeys(range(3), Sharding.of(mesh, [1], (2, 4, 32, 16))), {})
    local = partition(joint, propagate(joint, constraints), constraints, rank)

    for graph in (local.forward, local.backward):
        assert not any(map(collective_of, graph.nodes))
        calls = [node for node in graph.nodes if isinstance(node.op, Attention)]
        assert [call.inputs[0].shape for call in calls] == ([(2, heads, 32, 16)] if heads else [])
        assert len(compile_graph(graph, installed_target, build=False).report().library_calls) == len(calls)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sharded_sequence_takes_two_calls_for_each_stripe(kernel):
    qkv = [torch.randn(2, 4, 128, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    forward, backward, convention = global_graphs(lambda *qkv: KERNELS[kernel](*qkv)[:1], qkv)
    joint = join(forward, backward, convention.results, convention.saved_sizes, convention.differentiable)
    mesh = Mesh((2,), (0, 1), (Team((0, 1), 1, "a group", (0, 1)),))
    constraints = Constraints(mesh, mesh, dict.fromkeys(range(3), Sharding.of(mesh, [2], (2, 4, 128, 16))), {})
    local = partition(joint, propagate(joint, constraints), constraints, rank=1)

    for graph in (local.forward, local.backward):
        calls = [node for node in graph.nodes if isinstance(node.op, Attention)]
        keys = [call.op.operand(call.inputs, "key").shape[2] for call in calls]
        assert keys == [16, 16, 16, 48, 16, 80, 16, 112]
        assert [call.op.is_causal for call in calls] == [True, False] * 4
        assert len(compile_graph(graph, installed_target, build=False).report().library_calls) == len(calls)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_whole_step_may_stream_beside_attention(kernel):
    def step(x, weight):
        heads = (meshfuse.stream(x, 1, 2) @ weight).view(2, 32, 4, 16).transpose(1, 2)
        KERNELS[kernel](heads, heads, heads)[0].sum().backward()

    x, weight = torch.randn(2, 32, 8, dtype=torch.bfloat16), torch.randn(8, 64, dtype=torch.bfloat16)
    report = meshfuse.explain(step, x, weight.requires_grad_())
    assert sum("attention" in name for name in report.library_calls) == 2

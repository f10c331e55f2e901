"""Tensor, sequence, data and pipeline parallelism, from annotations alone."""

import torch
import torch.nn.functional as F
from on_mesh import check, kinds
from ranks import on_ranks
from torch.distributed.tensor import Replicate, Shard


def randn(world, *shape, grad=True):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(world.device).requires_grad_(grad)


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


@on_ranks(backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_column_then_row_parallel_is_one_all_reduce_each_way(world):
    mesh = world.mesh()
    x, up, down = randn(world, 2, 5, 8), randn(world, 22, 8), randn(world, 8, 22)
    report, y = check(mlp, x, (up, mesh, [Shard(0)]), (down, mesh, [Shard(1)]))
    assert y.placements == (Replicate(),)
    assert kinds(report) == kinds(report.backward) == ["all_reduce"]
    assert report.kernels and not report.fallbacks

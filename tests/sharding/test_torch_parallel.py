"""jit around, or inside, PyTorch's own ways to parallelise a module."""

import copy

import pytest
import torch
from harness import compilations
from on_mesh import whole
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import meshfuse as mf


class Mlp(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


def shard_fully(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "DistributedDataParallel": lambda model, mesh: DistributedDataParallel(model),
    "fully_shard": shard_fully,
    "parallelize_module": lambda model, mesh: parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


@pytest.mark.parametrize("is_jit_outside", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
@on_ranks(most=2)
def test_gradients_are_eagers_in_every_step(world, name, is_jit_outside):
    mesh, wrap = world.mesh(), WRAPPERS[name]
    torch.manual_seed(0)
    model = Mlp(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    eager = wrap(copy.deepcopy(model), mesh)
    compiled = mf.jit(wrap(model, mesh)) if is_jit_outside else wrap(mf.jit(model), mesh)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (eager, compiled)]
    torch.manual_seed(0 if name == "parallelize_module" else world.rank)
    with compilations() as made:
        for x in torch.randn(3, 2, 4):
            for each, optimizer in zip((eager, compiled), optimizers):
                optimizer.zero_grad()
                each(x).square().sum().backward()
                optimizer.step()
            gradients = ([whole(parameter.grad) for parameter in each.parameters()] for each in (compiled, eager))
            torch.testing.assert_close(*gradients)
    assert any(compilation.forward.report().kernels for compilation in made)

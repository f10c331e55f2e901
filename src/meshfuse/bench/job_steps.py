"""The whole training steps of `bench parallel`, each beside PyTorch's own way of running it."""

import copy
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import meshfuse
from meshfuse.bench.networks import Config, Llama, next_token_loss
from meshfuse.bench.parallel_steps import Meshes, Step, Workload

_LLAMA = Config(layers=4, width=512, vocabulary=8192, batch=8, length=64)
_MICROBATCHES = 4


def _tokens() -> Tensor:
    return torch.randint(_LLAMA.vocabulary, (_LLAMA.batch, _LLAMA.length))


def _training(parameters: Iterable[nn.Parameter], backward: Callable[[], Tensor]) -> Step:
    """The rate is 0, so every step has the same loss."""
    optimizer = torch.optim.AdamW(parameters, lr=0.0)

    def step() -> Tensor:
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _backward_of(loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def backward() -> Tensor:
        result = loss()
        result.backward()
        return result

    return backward


def _summed(value: Tensor) -> Tensor:
    dist.all_reduce(value)
    return value


def fully_sharded_train(meshes: Meshes) -> Workload:
    """A Llama whose weights and batch are both sharded."""
    llama, tokens, gloo = Llama(_LLAMA), _tokens(), meshes["Gloo"]
    theirs, own_tokens = copy.deepcopy(llama), tokens.chunk(gloo.size())[gloo.get_local_rank()]
    for layer in theirs.layers:
        layer.compile()
        fully_shard(layer, mesh=gloo)
    fully_shard(theirs, mesh=gloo)
    compiled = torch.compile(theirs)
    their_step = _training(theirs.parameters(), _backward_of(lambda: compiled(own_tokens)))
    steps = {"FSDP2 + Inductor, Gloo": lambda: _summed(their_step()) / gloo.size()}

    def ours(mesh: DeviceMesh) -> Step:
        model = meshfuse.distribute(copy.deepcopy(llama), mesh, {"*": [meshfuse.FullyShard()]})
        batch = distribute_tensor(tokens, mesh, [Shard(0)])
        return meshfuse.jit(_training(model.parameters(), _backward_of(lambda: model(batch))))

    steps |= {f"jit, {transport}": ours(mesh) for transport, mesh in meshes.items()}
    return Workload(lambda: llama(tokens), steps)


class _Stage(nn.Module):
    """One rank's share of a Llama's layers."""

    def __init__(self, llama: Llama, rank: int, ranks: int) -> None:
        super().__init__()
        count = len(llama.layers) // ranks
        self.first = llama.embedding if rank == 0 else nn.Identity()
        self.layers = llama.layers[rank * count : (rank + 1) * count]
        self.last = nn.Sequential(llama.norm, llama.head) if rank == ranks - 1 else nn.Identity()
        self.cos, self.sin = llama.cos, llama.sin

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.last(x)


def pipeline_train(meshes: Meshes) -> Workload:
    """The same Llama with some layers on each rank. All ranks learn the loss."""
    llama, tokens, rank, ranks = Llama(_LLAMA), _tokens(), dist.get_rank(), dist.get_world_size()

    def theirs(compile: Callable[[nn.Module], object]) -> Step:
        stage = _Stage(copy.deepcopy(llama), rank, ranks)
        compile(stage)
        placed = PipelineStage(stage, rank, ranks, torch.device("cpu"))
        schedule = Schedule1F1B(placed, _MICROBATCHES, next_token_loss)

        def backward() -> Tensor:
            losses: list[Tensor] = []
            schedule.step(*[tokens] * (rank == 0), target=tokens, losses=losses, return_outputs=False)
            return _summed(sum(losses, torch.zeros(())).detach()) / _MICROBATCHES

        return _training(stage.parameters(), backward)

    model = copy.deepcopy(llama)
    for each in range(ranks):
        meshfuse.distribute(_Stage(model, each, ranks), DeviceMesh("cpu", [each]), {})
    our_step = meshfuse.jit(
        _training(model.parameters(), _backward_of(lambda: model(meshfuse.stream(tokens, 0, _MICROBATCHES))))
    )

    def ours() -> Tensor:
        loss = our_step()
        assert isinstance(loss, DTensor)
        return _summed(loss.to_local().sum())

    steps = {"1F1B, Gloo": theirs(lambda stage: None), "1F1B + Inductor, Gloo": theirs(nn.Module.compile)}
    return Workload(lambda: llama(tokens), steps | {"jit, Gloo": ours})


WORKLOADS = {workload.__name__: workload for workload in (fully_sharded_train, pipeline_train)}

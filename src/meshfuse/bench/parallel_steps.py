"""What `bench parallel` runs. Each workload gives one step in several ways, of which the first is the peer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshfuse
from meshfuse.bench.backends import compile_with
from meshfuse.bench.networks import Config, Llama
from meshfuse.bench.workloads import rope
from meshfuse.frontend.mesh import runner
from meshfuse.frontend.mesh.equality import EqualityCheck

Step = Callable[[], Tensor]
Meshes = Mapping[str, DeviceMesh]  # by transport: "Gloo" and "SHM"

_LLAMA = Config(layers=4, width=256, vocabulary=4096, batch=1, length=128)
_COLUMN_PARALLEL = ("query", "key", "value", "gate", "up")
_ROW_PARALLEL = ("out", "down")
_CHUNKS = 4


@dataclass(frozen=True)
class Workload:
    reference: Step  # on one device, in eager
    steps: dict[str, Step]


def _with_dtensor(module: nn.Module, mesh: DeviceMesh, layers: str, backend: str) -> Callable[..., Tensor]:
    """torch's own tensor parallelism, in which the code between two linear layers sees local tensors."""
    plan: dict[str, Any] = {layers + name: ColwiseParallel() for name in _COLUMN_PARALLEL}
    plan |= {layers + name: RowwiseParallel() for name in _ROW_PARALLEL}
    return compile_with(backend, parallelize_module(module, mesh, plan))


def _with_jit(module: nn.Module, mesh: DeviceMesh) -> Callable[..., Tensor]:
    plan = {f"*{name}.weight": [Shard(0)] for name in _COLUMN_PARALLEL}
    plan |= {f"*{name}.weight": [Shard(1)] for name in _ROW_PARALLEL}
    return meshfuse.jit(meshfuse.distribute(module, mesh, plan))


def block_train(meshes: Meshes) -> Workload:
    """The forward and backward pass of one tensor-parallel Llama block. The result is its input's gradient."""
    llama = Llama(_LLAMA)
    x, seed = torch.randn(2, _LLAMA.batch, _LLAMA.length, _LLAMA.width).unbind()
    x = x.clone().requires_grad_()

    def training(prepare: Callable[[nn.Module], Callable[..., Tensor]], gradient: Tensor = seed) -> Step:
        block = copy.deepcopy(llama.layers[0])
        forward = prepare(block)
        leaves = [x, *block.parameters()]
        return lambda: torch.autograd.grad(forward(x, llama.cos, llama.sin), leaves, gradient)[0]

    def under_jit(mesh: DeviceMesh) -> Step:
        return training(lambda block: _with_jit(block, mesh), distribute_tensor(seed, mesh, [Replicate()]))

    gloo = meshes["Gloo"]
    steps = {
        "DTensor + Inductor, Gloo": training(lambda block: _with_dtensor(block, gloo, "", "inductor")),
        "DTensor + meshfuse, Gloo": training(lambda block: _with_dtensor(block, gloo, "", "meshfuse")),
    }
    steps |= {f"jit, {transport}": under_jit(mesh) for transport, mesh in meshes.items()}
    return Workload(training(lambda block: block), steps)


class _Decoder(nn.Module):
    """From one token to the next one's logits. `caches` hold each layer's keys and then its values."""

    def __init__(self, llama: Llama) -> None:
        super().__init__()
        self.llama: Any = copy.deepcopy(llama)

    def forward(self, token: Tensor, place: Tensor, caches: Sequence[Tensor]) -> Tensor:
        llama = self.llama
        cos, sin = llama.cos[place], llama.sin[place]
        is_visible = torch.arange(len(llama.cos)) <= place[:, None]
        x = llama.embedding(token)
        for layer, keys, values in zip(llama.layers, caches[::2], caches[1::2]):
            normed = layer.attention_norm(x)
            query, key, value = (
                projection(normed).unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2)
                for projection in (layer.query, layer.key, layer.value)
            )
            keys[:, :, place], values[:, :, place] = rope(key, cos, sin), value
            attended = F.scaled_dot_product_attention(rope(query, cos, sin), keys, values, is_visible)
            x = x + layer.out(attended.transpose(1, 2).flatten(2))
            normed = layer.mlp_norm(x)
            x = x + layer.down(F.silu(layer.gate(normed)) * layer.up(normed))
        return llama.head(llama.norm(x))


class _NoEqualityCheck(EqualityCheck):
    """Shows what the check costs."""

    def check(self, args: Sequence[Any]) -> None:
        pass


def decode(meshes: Meshes) -> Workload:
    """One token of a tensor-parallel Llama, whose cache is sharded by heads."""
    llama = Llama(_LLAMA)
    token, place = torch.randint(_LLAMA.vocabulary, (_LLAMA.batch, 1)), torch.tensor([_LLAMA.length // 2])
    head_width = 2 * llama.cos.shape[-1]
    shape = (_LLAMA.batch, _LLAMA.width // head_width, _LLAMA.length, head_width)
    caches = [torch.randn(shape) for _ in range(2 * _LLAMA.layers)]

    def decoding(decoder: Callable[..., Tensor], caches: Sequence[Tensor]) -> Step:
        return torch.no_grad()(lambda: decoder(token.clone(), place.clone(), caches))  # new in each step

    def sharded_caches(mesh: DeviceMesh) -> list[Any]:
        return [distribute_tensor(cache, mesh, [Shard(1)]) for cache in caches]

    def under_dtensor(backend: str) -> Step:
        decoder = _with_dtensor(_Decoder(llama), meshes["Gloo"], "llama.layers.*.", backend)
        return decoding(decoder, [cache.to_local() for cache in sharded_caches(meshes["Gloo"])])

    steps = {
        "DTensor + Inductor, Gloo": under_dtensor("inductor"),
        "DTensor + meshfuse, Gloo": under_dtensor("meshfuse"),
    }
    for transport, mesh in meshes.items():
        steps[f"jit, {transport}"] = decoding(_with_jit(_Decoder(llama), mesh), sharded_caches(mesh))
    unchecked = decoding(_with_jit(_Decoder(llama), meshes["SHM"]), sharded_caches(meshes["SHM"]))
    with mock.patch.object(runner, "EqualityCheck", _NoEqualityCheck):
        unchecked()  # which compiles it
    steps["jit, SHM, ranks unchecked"] = unchecked
    return Workload(decoding(_Decoder(llama), caches), steps)


def _whole_and_streamed(
    function: Callable[..., Tensor], *arguments: Tensor, chunks: int, label: str
) -> dict[str, Step]:
    compiled = meshfuse.jit(function)
    return {
        f"chunks=1{label}": lambda: compiled(*arguments, 1),
        f"chunks={chunks}{label}": lambda: compiled(*arguments, chunks),
    }


def streamed_mlp(meshes: Meshes) -> Workload:
    """A tensor-parallel MLP, whose chunks' all-reduces overlap its matmuls."""

    def mlp(x: Tensor, up: Tensor, down: Tensor, chunks: int) -> Tensor:
        return F.linear(F.gelu(F.linear(meshfuse.stream(x, 0, chunks), up)), down)

    x, up, down = torch.randn(8192, 256), torch.randn(1024, 256), torch.randn(256, 1024)
    steps: dict[str, Step] = {}
    for transport, mesh in meshes.items():
        weights = distribute_tensor(up, mesh, [Shard(0)]), distribute_tensor(down, mesh, [Shard(1)])
        steps |= _whole_and_streamed(mlp, x, *weights, chunks=_CHUNKS, label=f", {transport}")
    return Workload(lambda: mlp(x, up, down, 1), steps)


def streamed_loss(meshes: Meshes) -> Workload:
    """Linear and cross-entropy on each rank alone. In chunks, the logits stay small enough for the cache."""

    def loss(x: Tensor, head: Tensor, labels: Tensor, chunks: int) -> Tensor:
        return F.cross_entropy(F.linear(meshfuse.stream(x, 0, chunks), head), labels)

    arguments = torch.randn(2048, 64), torch.randn(8192, 64), torch.randint(8192, (2048,))
    return Workload(lambda: loss(*arguments, 1), _whole_and_streamed(loss, *arguments, chunks=4 * _CHUNKS, label=""))


WORKLOADS = {workload.__name__: workload for workload in (block_train, decode, streamed_mlp, streamed_loss)}

"""`meshfuse demo`: a Llama-style transformer block, compiled, checked against eager, and timed."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import meshfuse
from meshfuse.report.text import overview

_HEAD_WIDTH = 64
_TIMED_CALLS = 15


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.query_norm = nn.RMSNorm(_HEAD_WIDTH)
        self.key_norm = nn.RMSNorm(_HEAD_WIDTH)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.gate_and_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        query = rotate(self.query_norm(query), cos, sin)
        key = rotate(self.key_norm(key), cos, sin)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def example() -> tuple[Block, list[Tensor]]:
    """A block and its arguments, on the GPU if there is one."""
    if torch.cuda.is_available():
        device, dtype, shape = torch.device("cuda"), torch.bfloat16, (16, 1024, 1024)
    else:
        device, dtype, shape = torch.device("cpu"), torch.float32, (16, 256, 128)
    torch.manual_seed(0)
    block = Block(width=shape[-1]).to(device, dtype)
    frequencies = 10_000 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2)
    angles = torch.outer(torch.arange(shape[1]), frequencies).repeat(1, 2)
    return block, [tensor.to(device, dtype) for tensor in (torch.randn(shape), angles.cos(), angles.sin())]


@torch.no_grad()
def run(_options: argparse.Namespace) -> int:
    block, args = example()
    print(f"A transformer block on {args[0].device}, with a {args[0].dtype} input of {list(args[0].shape)}\n")

    print(overview(meshfuse.explain(block, *args)), end="\n\n")
    compiled = meshfuse.jit(block)

    exact = copy.deepcopy(block).double()(*[tensor.double() for tensor in args])
    eager_error, our_error = (float((module(*args) - exact).norm() / exact.norm()) for module in (block, compiled))
    is_accurate = our_error <= 2 * eager_error
    verdict = "ok" if is_accurate else "WRONG"
    print(f"error against float64: eager {eager_error:.1e}, meshfuse {our_error:.1e}: {verdict}")

    samples = [[_seconds(module, args) for module in (block, compiled)] for _ in range(_TIMED_CALLS)]
    eager, ours = map(statistics.median, zip(*samples))
    print(f"median time: eager {eager * 1e3:.2f} ms, meshfuse {ours * 1e3:.2f} ms: speed-up {eager / ours:.2f}x")
    return 0 if is_accurate else 1


def _seconds(module: Callable[..., Tensor], args: list[Tensor]) -> float:
    start = time.perf_counter()
    result = module(*args)
    torch.get_device_module(result.device).synchronize()
    return time.perf_counter() - start

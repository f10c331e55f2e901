"""A Llama that decodes one token at a time from a static cache, with plain or quantised weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse.bench.workloads import rms_norm, rope

_HEAD_WIDTH = 64
_HEADS_PER_KEY = 4
_INT4_GROUP = 128  # weights that share a scale


class Plain(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class Int8(nn.Module):
    """With one scale for each output."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((weight / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


class Int4(nn.Module):
    """Two weights to a byte, with one scale for each group."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, _INT4_GROUP))
        self.scale = nn.Buffer(groups.abs().amax(-1, keepdim=True) / 7)
        codes = ((groups / self.scale).round() + 8).to(torch.uint8)
        self.packed = nn.Buffer(codes[..., 0::2] | codes[..., 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(-2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1))


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    width: int
    vocabulary: int
    batch: int
    context: int  # tokens in the cache, which has room for twice as many
    linear: Callable[[Tensor], nn.Module] = Plain

    def projection(self, before: int, after: int) -> nn.Module:
        return self.linear(torch.randn(after, before) * before**-0.5)


class _Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, narrow = config.width, config.width // _HEADS_PER_KEY
        self.attention_gain, self.mlp_gain = (nn.Buffer(torch.ones(width)) for _ in range(2))
        self.query, self.key, self.value, self.out = (
            config.projection(width, n) for n in (width, narrow, narrow, width)
        )
        self.gate, self.up = (config.projection(width, 4 * width) for _ in range(2))
        self.down = config.projection(4 * width, width)
        cache = config.batch, narrow // _HEAD_WIDTH, 2 * config.context, _HEAD_WIDTH
        self.keys, self.values = (nn.Buffer(torch.randn(cache)) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        normed = rms_norm(x, self.attention_gain)
        query, key, value = (
            projection(normed).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        self.keys.index_copy_(2, position, rope(key, cos, sin))
        self.values.index_copy_(2, position, value)
        keys, values = (cache.repeat_interleave(_HEADS_PER_KEY, 1) for cache in (self.keys, self.values))
        attended = F.scaled_dot_product_attention(rope(query, cos, sin), keys, values, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = rms_norm(x, self.mlp_gain)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """From one token of each sequence to the logits of the next."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embedding = nn.Buffer(torch.randn(config.vocabulary, config.width))
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self.gain, self.head = nn.Buffer(torch.ones(config.width)), config.projection(config.width, config.vocabulary)
        angles = torch.outer(torch.arange(2 * config.context), 10_000 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        x, cos, sin = F.embedding(tokens, self.embedding), self.cos[position], self.sin[position]
        mask = torch.arange(len(self.cos), device=position.device) <= position[:, None]
        for layer in self.layers:
            x = layer(x, cos, sin, position, mask)
        return self.head(rms_norm(x, self.gain))

    @property
    def needed_bytes(self) -> int:
        """What a step must read: the weights, and the filled half of the cache."""
        halves = sum(buffer.nbytes // 2 for name, buffer in self.named_buffers() if name.endswith(("keys", "values")))
        return sum(buffer.nbytes for part in (self.layers, self.head) for buffer in part.buffers()) - halves

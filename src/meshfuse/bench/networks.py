"""Small definitions of well-known architectures, so that the benchmarks need no model library and no download."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshfuse.bench.workloads import rms_norm, rope, widened

_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    vocabulary: int  # or the number of classes
    batch: int
    length: int  # or the side of an image


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal).transpose(1, 2).flatten(2)


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(widened(logits).flatten(0, 1), tokens.roll(-1, dims=1).flatten())


class _RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class _LlamaLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = _RMSNorm(width), _RMSNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query = rope(_split_heads(self.query(normed)), cos, sin)
        key = rope(_split_heads(self.key(normed)), cos, sin)
        x = x + self.out(_attend(query, key, _split_heads(self.value(normed)), is_causal=True))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """From tokens to the loss."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(_LlamaLayer(config.width) for _ in range(config.layers))
        self.norm = _RMSNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        angles = torch.outer(torch.arange(config.length), 10_000 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return next_token_loss(self.head(self.norm(x)), tokens)


class _ClassicLayer(nn.Module):
    """The parts that GPT-2 and BERT have in common. They differ in where the norms go."""

    def __init__(self, width: int, gelu: str) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(gelu), nn.Linear(4 * width, width))

    def attention(self, x: Tensor, is_causal: bool) -> Tensor:
        query, key, value = map(_split_heads, self.qkv(x).chunk(3, dim=-1))
        return self.out(_attend(query, key, value, is_causal))


class _GPT2Layer(_ClassicLayer):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), is_causal=True)
        return x + self.mlp(self.mlp_norm(x))


class _BertLayer(_ClassicLayer):
    def forward(self, x: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attention(x, is_causal=False))
        return self.mlp_norm(x + self.mlp(x))


class GPT2(nn.Module):
    """From tokens to the loss."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(config.length, config.width))
        self.layers = nn.Sequential(*(_GPT2Layer(config.width, gelu="tanh") for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.layers(self.embedding(tokens) + self.positions))
        return next_token_loss(F.linear(x, self.embedding.weight), tokens)


class Bert(nn.Module):
    """From tokens to their last hidden states."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Parameter(torch.randn(config.length, config.width))
        self.norm = nn.LayerNorm(config.width)
        self.layers = nn.Sequential(*(_BertLayer(config.width, gelu="none") for _ in range(config.layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.norm(self.embedding(tokens) + self.positions))


def _normed_convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


class _ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first, self.second = _normed_convolution(before, after, 3, stride), _normed_convolution(after, after, 3)
        self.shortcut = nn.Identity() if stride == 1 else _normed_convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """From images and labels to the loss. A layer is a residual block, and 8 of them make ResNet-18."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = [config.width << (4 * block // config.layers) for block in range(config.layers)]
        self.stem = nn.Sequential(_normed_convolution(3, config.width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(_ResidualBlock, [config.width, *widths], widths))
        self.head = nn.Linear(widths[-1], config.vocabulary)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.blocks(self.stem(images)).mean((2, 3))
        return F.cross_entropy(widened(self.head(features)), labels)

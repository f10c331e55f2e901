"""The memory-bound parts of real models, written as their authors write them, at the sizes that they train at."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """Makes a workload's arguments."""

    device: torch.device
    dtype: torch.dtype
    shrink: int  # every batch is this many times smaller than its full size

    def batch(self, size: int) -> int:
        return max(size // self.shrink, 2)

    def fixed(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def batched(self, batch: int, *rest: int) -> Tensor:
        return self.fixed(self.batch(batch), *rest)

    def channels_last(self, batch: int, *rest: int) -> Tensor:
        return self.batched(batch, *rest).contiguous(memory_format=torch.channels_last)

    def labels(self, batch: int, classes: int) -> Tensor:
        return torch.randint(classes, (self.batch(batch),), device=self.device)

    def scale_and_shift(self, width: int) -> tuple[Tensor, Tensor]:
        return self.fixed(width), self.fixed(width)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    arguments: Callable[[Inputs], tuple[Tensor, ...]]
    is_training: bool = False  # the backward pass is timed too


def widened(x: Tensor) -> Tensor:
    """`x.float()`, except that it leaves the float64 reference as it is."""
    return x if x.dtype == torch.float64 else x.float()


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return up * F.silu(gate)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = widened(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * weight


def residual_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return rms_norm(residual, weight), residual


def residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + residual, x.shape[-1:], weight, bias)


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def causal_softmax(scores: Tensor) -> Tensor:
    position = torch.arange(scores.shape[-1], device=scores.device)
    return (scores / 8).masked_fill(position > position[:, None], -torch.inf).softmax(-1)


def biased_softmax(scores: Tensor, position_bias: Tensor) -> Tensor:
    return (scores + position_bias).softmax(-1)


def capped_log_softmax(logits: Tensor) -> Tensor:
    return ((logits / 30).tanh() * 30).log_softmax(-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(widened(logits), labels)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def qk_norm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(rms_norm(x, weight), cos, sin)


def patches_to_tokens(patches: Tensor, positions: Tensor) -> Tensor:
    return (patches.flatten(2).transpose(1, 2) + positions).contiguous()


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def batch_norm_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, None, None, weight, bias, training=True))


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = widened(x)
    step = wide.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (wide / step).round().to(torch.int8), step


def adamw(weight: Tensor, gradient: Tensor, mean: Tensor, mean_square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = 0.9 * mean + 0.1 * gradient
    mean_square = 0.95 * mean_square + 0.05 * gradient.square()
    return weight - 3e-4 * (mean / (mean_square.sqrt() + 1e-8) + 0.1 * weight), mean, mean_square


def gradient_norm(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(widened(gradient))


def _rotations(make: Inputs, tokens: int) -> tuple[Tensor, Tensor]:
    angles = make.batched(tokens, 1, 64)
    return angles.cos(), angles.sin()


def _optimizer_state(make: Inputs) -> tuple[Tensor, ...]:
    weight, gradient, mean, root = (make.batched(4096, 7168).float() for _ in range(4))
    return weight, gradient, mean, root.square()


_FORWARD = {
    "bias_gelu": Workload(bias_gelu, lambda make: (make.batched(32768, 3072), make.fixed(3072))),  # BERT
    "geglu": Workload(geglu, lambda make: (make.batched(8192, 9216), make.batched(8192, 9216))),  # Gemma
    "swiglu": Workload(swiglu, lambda make: (make.batched(6144, 2 * 14336),)),  # Llama
    "residual_rms_norm": Workload(  # Llama
        residual_rms_norm, lambda make: (make.batched(12288, 5120), make.batched(12288, 5120), make.fixed(5120))
    ),
    "residual_layer_norm": Workload(  # BERT
        residual_layer_norm,
        lambda make: (make.batched(65536, 1024), make.batched(65536, 1024), *make.scale_and_shift(1024)),
    ),
    "adaptive_layer_norm": Workload(  # DiT
        adaptive_layer_norm,
        lambda make: (make.batched(256, 256, 1152), make.batched(256, 1152), make.batched(256, 1152)),
    ),
    "causal_softmax": Workload(causal_softmax, lambda make: (make.batched(384, 512, 512),)),  # GPT-2
    "biased_softmax_197": Workload(  # BEiT
        biased_softmax, lambda make: (make.batched(192, 12, 197, 197), make.fixed(12, 197, 197))
    ),
    "capped_log_softmax_256k": Workload(capped_log_softmax, lambda make: (make.batched(512, 256000),)),  # Gemma
    "cross_entropy_50257": Workload(  # GPT-2
        cross_entropy, lambda make: (make.batched(3072, 50257), make.labels(3072, 50257))
    ),
    "rope": Workload(rope, lambda make: (make.batched(24576, 32, 128), *_rotations(make, 24576))),  # Llama
    "qk_norm_rope": Workload(  # Qwen
        qk_norm_rope, lambda make: (make.batched(16384, 40, 128), make.fixed(128), *_rotations(make, 16384))
    ),
    "patches_to_tokens": Workload(  # ViT
        patches_to_tokens, lambda make: (make.batched(128, 1024, 24, 24), make.fixed(576, 1024))
    ),
    "group_norm_silu": Workload(  # Stable Diffusion
        group_norm_silu, lambda make: (make.batched(128, 640, 32, 32), *make.scale_and_shift(640))
    ),
    "batch_norm_relu_nhwc": Workload(  # ResNet
        batch_norm_relu, lambda make: (make.channels_last(128, 256, 56, 56), *make.scale_and_shift(256))
    ),
    "quantize_rows": Workload(quantize_rows, lambda make: (make.batched(32768, 4096),)),
    "adamw": Workload(adamw, _optimizer_state),
    "gradient_norm": Workload(gradient_norm, lambda make: (make.batched(49152, 4096),)),
}
_TRAINED = ("bias_gelu", "swiglu", "residual_rms_norm", "residual_layer_norm", "cross_entropy_50257", "group_norm_silu")

WORKLOADS = _FORWARD | {f"{name}_train": replace(_FORWARD[name], is_training=True) for name in _TRAINED}

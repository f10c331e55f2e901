"""The pieces that `bench fresh` makes programs of: norms, gates, losses, statistics and layouts from real models.

Each is a few lines that turn `h` into the next `h`. Any other capitalised word is a new argument of the program, and
the family's `arguments` give its shape. The letters of a shape stand for the sizes that the program draws.
"""

from dataclasses import dataclass

Blocks = dict[str, str]


@dataclass(frozen=True)
class Family:
    """Programs on one kind of tensor. They have one or more `middles`, and then perhaps an end."""

    shape: str
    sizes: dict[str, tuple[int, ...]]  # all but the batch, which makes the tensor large
    arguments: dict[str, str]
    middles: Blocks
    ends: Blocks
    needs_an_end: bool = False


_RMS = "w = widened(h)\nh = (w * (w.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).type_as(h) * Gain"

TOKENS = Family(
    shape="b t d",
    sizes={"t": (77, 197, 257, 577, 1000, 1500, 2048, 4097), "d": (384, 768, 1152, 1600, 2304, 2880, 3584, 5120, 7168)},
    arguments={"Other": "b t d", "Gain": "d", "Bias": "d", "Sample": "b 1 d", "Token": "b t 1", "Table": "t d"},
    middles={
        "rms": _RMS,
        "gemma": "w = widened(h)\nw = w * (w.pow(2).mean(-1, True) + 1e-6).rsqrt()\nh = (w * (1 + Gain)).type_as(h)",
        "layernorm": "h = F.layer_norm(h, h.shape[-1:], Gain, Bias)",
        "handnorm": "m = h.mean(-1, True)\nh = Gain * (h - m) / ((h - m).pow(2).mean(-1, True) + 1e-5).sqrt() + Bias",
        "adaln": "h = F.layer_norm(h, h.shape[-1:]) * (1 + Sample) + Sample",
        "unit": "h = F.normalize(h, dim=-1) * h.shape[-1] ** 0.5",
        "groups": "g = h.unflatten(-1, (-1, 64))\nh = F.layer_norm(g, (64,)).flatten(-2) * Gain",
        "dyt": "h = torch.tanh(0.5 * h) * Gain + Bias",
        "residual": "h = h + Other",
        "layerscale": "h = Other + Gain * h",
        "gated": "h = Other + torch.sigmoid(Sample) * h",
        "silu": "h = h * F.silu(Other)",
        "gelu": "h = F.gelu(h + Bias)",
        "relu2": "h = F.relu(h).square()",
        "highway": "s = torch.sigmoid(Other + Bias)\nh = s * h + (1 - s) * h.tanh()",
        "positions": "h = h + Table",
        "weighted": "h = h * Token.sigmoid()",
        "shifted": "h = torch.lerp(h, F.pad(h, (0, 0, 1, -1)), Gain.sigmoid())",
        "snake": "h = h + torch.sin(Gain * h).square()",
    },
    ends={
        "pooled": "k = Token.sigmoid()\nh = (h * k).sum(1) / k.sum(1)",
        "heads": "h = h.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous()",
        "glu": "a, c = h.chunk(2, -1)\nh = F.gelu(a, approximate='tanh') * c",
        "mse": "h = (widened(h) - Other).square().mean()",
        "cosine": "h = 1 - F.cosine_similarity(widened(h), widened(Other), dim=-1)",
        "moments": "h = h, widened(h).mean((0, 1)), widened(h).square().mean(-1)",
        "peaks": "h = h, h.detach().abs().amax(-1), h.detach().abs().amax((0, 1))",
        "scaled": "g = h.unflatten(-1, (-1, 32))\nh = (g / g.detach().abs().amax(-1, True).clamp(min=0.1)).flatten(-2)",
    },
)

LOGITS = Family(
    shape="b v",
    sizes={"v": (1000, 8191, 21843, 30522, 32000, 50257, 65536, 100352, 151936, 262144)},
    arguments={"Other": "b v", "Bias": "v", "Row": "b", "Labels": "b"},
    middles={
        "wide": "h = widened(h)",
        "warm": "h = widened(h) / 1.3",
        "capped": "h = 15 * torch.tanh(widened(h) / 15)",
        "biased": "h = widened(h + Bias)",
    },
    ends={
        "smoothed": "h = F.cross_entropy(h, Labels, label_smoothing=0.1)",
        "zloss": "h = F.cross_entropy(h, Labels) + 1e-3 * h.logsumexp(-1).square().mean()",
        "policy": "h = (h.log_softmax(-1).gather(-1, Labels[:, None])[:, 0] * Row.exp()).sum()",
        "entropy": "h = -(h.softmax(-1) * h.log_softmax(-1)).sum(-1)",
        "distil": "h = F.kl_div(h.log_softmax(-1), widened(Other).softmax(-1), reduction='batchmean')",
        "soft": "h = -(widened(Other).softmax(-1) * h.log_softmax(-1)).sum(-1).mean()",
        "jensen": "p, q = h.softmax(-1), widened(Other).softmax(-1)\nm = ((p + q) / 2).log()\n"
        "h = (p * (p.log() - m) + q * (q.log() - m)).sum(-1)",
        "focal": "c = F.cross_entropy(h, Labels, reduction='none')\nh = ((1 - (-c).exp()) ** 2 * c).mean()",
        "binary": "h = F.binary_cross_entropy_with_logits(h, widened(Other).sigmoid())",
    },
    needs_an_end=True,
)

SCORES = Family(
    shape="b n t t",
    sizes={"n": (6, 12, 20), "t": (49, 144, 197, 300, 577, 1024)},
    arguments={"Bias": "n t t", "Key": "b 1 1 t", "Head": "n 1 1"},
    middles={
        "scaled": "h = h * 0.125",
        "capped": "h = 50 * torch.tanh(h / 50)",
        "biased": "h = h + Bias",
        "learned": "h = h * Head.sigmoid()",
        "padded": "h = h + (Key.detach() > 1) * -30",
    },
    ends={
        "softmax": "h = h.softmax(-1)",
        "upcast": "h = widened(h).softmax(-1).type_as(x)",
        "sink": "s = Head.expand(*h.shape[:-1], 1)\nh = torch.cat([h, s], -1).softmax(-1)[..., :-1].contiguous()",
        "plusone": "e = (h - h.detach().amax(-1, True)).exp()\nh = e / (1 + e.sum(-1, True))",
    },
    needs_an_end=True,
)

HEADS = Family(
    shape="b t n e",
    sizes={"t": (333, 1024, 1500), "n": (12, 28, 40), "e": (64, 80, 96, 128, 256)},
    arguments={"Other": "b t n e", "Gain": "e", "Angle": "t 1 e", "Head": "b t n 1"},
    middles={
        "rms": _RMS,
        "unit": "h = h / (h.norm(dim=-1, keepdim=True) + 1e-6)",
        "rope": "a, c = h.chunk(2, -1)\nh = h * Angle.detach() + torch.cat([-c, a], -1) * Angle.detach()",
        "gate": "h = h * Head.sigmoid()",
        "silu": "h = h * F.silu(Other)",
        "features": "h = F.elu(h) + 1",
    },
    ends={"first": "h = h.transpose(1, 2).contiguous()"},
)

IMAGES = Family(
    shape="b c s s",
    sizes={"c": (64, 96, 160, 320, 512), "s": (14, 28, 35, 56, 75, 128)},
    arguments={"Other": "b c s s", "Gain": "c", "Bias": "c", "Channel": "c 1 1", "Sample": "b c 1 1"},
    middles={
        "batchnorm": "h = F.batch_norm(h, None, None, Gain, Bias, training=True)",
        "groupnorm": "h = F.group_norm(h, 32, Gain, Bias)",
        "instancenorm": "h = F.instance_norm(h, weight=Gain, bias=Bias)",
        "pixelnorm": "h = h * (h.square().mean(1, True) + 1e-4).rsqrt() * Channel",
        "response": "r = h.norm(dim=(2, 3), keepdim=True)\nh = Channel * (h * (r / r.mean(1, True))) + Channel + h",
        "excite": "h = h * torch.sigmoid(h.mean((2, 3), True) + Sample)",
        "film": "h = h * (1 + Sample) + Sample",
        "silu": "h = F.silu(h)",
        "hardswish": "h = F.hardswish(h + Channel)",
        "residual": "h = F.leaky_relu(h + Other, 0.2)",
    },
    ends={
        "pooled": "h = h.mean((2, 3))",
        "tokens": "h = h.flatten(2).transpose(1, 2).contiguous()",
        "dice": "p, q = widened(h).sigmoid(), widened(Other).sigmoid()\n"
        "h = 1 - 2 * (p * q).sum((2, 3)) / (p.sum((2, 3)) + q.sum((2, 3)))",
        "style": "h = torch.cat([widened(h).mean((2, 3)), widened(h).std((2, 3))], 1)",
    },
)

#: As often as each should be drawn.
FAMILIES = [*[TOKENS] * 8, *[LOGITS] * 4, *[IMAGES] * 4, *[SCORES] * 2, *[HEADS] * 2]

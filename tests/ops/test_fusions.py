"""The patterns of a transformer that must each be one kernel."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_devices
from ops.tables import sample

X, ROW, ANGLES = (2, 4, 10, 32), (32,), (10, 32)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def residual_rms_norm(x, residual, weight):
    total = x + residual
    return total, F.rms_norm(total, ROW, weight, 1e-6)


def adamw(parameter, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.abs_().mul_(0.999).addcmul_(grad, grad, value=0.001)
    parameter.mul_(0.99).addcdiv_(mean, square.sqrt() + 1e-8, value=-0.001)


PATTERNS = {
    "bias_gelu": (lambda x, bias: F.gelu(x + bias), X, ROW),
    "swiglu": (swiglu, X),
    "residual_rms_norm": (residual_rms_norm, X, X, ROW),
    "layer_norm": (lambda x, weight, bias: F.layer_norm(x, ROW, weight, bias), X, ROW, ROW),
    "masked_softmax": (lambda x, mask: (x * 0.125).masked_fill(mask > 1, -torch.inf).softmax(-1), X, ANGLES),
    "rope": (rope, X, ANGLES, ANGLES),
    "qk_norm_rope": (lambda x, weight, cos, sin: rope(F.rms_norm(x, ROW, weight), cos, sin), X, ROW, ANGLES, ANGLES),
    "adamw": (adamw, X, X, X, X),
}


@on_devices
@pytest.mark.parametrize("pattern", PATTERNS)
def test_is_one_kernel(target, pattern):
    function, *shapes = PATTERNS[pattern]
    report = check(target, function, *(sample(*shape, seed=seed) / 3 for seed, shape in enumerate(shapes)))
    assert len(report.kernels) == 1

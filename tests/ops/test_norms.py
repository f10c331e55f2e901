import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_devices, on_targets
from ops.tables import as_accurate, check_gradients, check_table, over_dtypes, sample

import meshfuse

CLASSES = 24
LAYERS = {
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "softmax_down_columns": lambda x, w, b: (x * w + b).softmax(0),
    "log_softmax": lambda x, w, b: (x * w + b).log_softmax(-1),
    "layer_norm": lambda x, w, b: F.layer_norm(x, (CLASSES,), w, b),
    "rms_norm": lambda x, w, b: F.rms_norm(x, (CLASSES,), w, 1e-6) + b,
    "group_norm": lambda x, w, b: F.group_norm(x.view(-1, CLASSES, 5), 4, w, b),
    "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "cross_entropy": lambda x, w, b: F.cross_entropy(x * w + b, _labels(x)),
    "weighted_cross_entropy": lambda x, w, b: F.cross_entropy(
        x * w + b, _labels(x), w.detach().abs(), label_smoothing=0.1, reduction="none"
    ),
}


def _labels(x):
    labels = torch.arange(len(x), device=x.device) * 7 % CLASSES
    return labels.masked_fill(labels == 7, -100)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *(("cpu", dtype) for dtype in (torch.float32, torch.bfloat16)),
        ("shim", torch.float32),
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16, torch.half)),
    ],
    ids=str,
)
def test_forward_and_backward_are_as_accurate_as_eager(target, dtype, layer):
    shapes = (35, CLASSES), (CLASSES,), (CLASSES,)
    args = [sample(*shape, dtype=dtype, seed=seed) / 3 for seed, shape in enumerate(shapes)]
    check_gradients(target, LAYERS[layer], *args)


@on_targets
@over_dtypes(torch.float32, torch.float16)
def test_softmax_of_extreme_rows(target, dtype):
    x = sample(6, 50, dtype=dtype)
    x[0], x[1, :49], x[2, 3], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, x[4] * 1000
    check_table(target, ("x.softmax(1)", "x.logsumexp(1)", "torch._safe_softmax(x, 1)"), as_accurate, x=x)


@on_devices
def test_batch_norm_updates_its_statistics(target):
    def normalise(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    x = sample(4, 6, 5, 5).contiguous(memory_format=torch.channels_last)
    check(target, normalise, x, torch.zeros(6), torch.ones(6))


def test_a_label_out_of_range_raises():
    with pytest.raises(IndexError):
        meshfuse.jit(F.cross_entropy)(sample(3, 5), torch.tensor([0, 5, 1]))


@over_dtypes(torch.float32, torch.bfloat16)
def test_the_gradient_of_cross_entropy_reduces_nothing(dtype):
    logits = sample(35, CLASSES, dtype=dtype).requires_grad_()
    kernels = meshfuse.explain(F.cross_entropy, logits, _labels(logits)).backward.kernels
    assert kernels and all("a map" in kernel.schedule for kernel in kernels)

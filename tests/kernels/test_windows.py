"""Pooling, interpolation, pads and depthwise convolutions, forward and backward, in both layouts."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_every_processor, on_targets

import meshfuse


def image(*shape, channels_last=False, dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[x.dim()] if channels_last else torch.contiguous_format
    return x.contiguous(memory_format=layout).requires_grad_()


def padded_average(x, *args, **options):
    """Eager's channels-last gradient on CUDA overlooks the padding, so there it pools a contiguous copy."""
    if torch.compiler.is_compiling() or not x.is_cuda or x.is_contiguous():
        return F.avg_pool2d(x, *args, **options)
    return F.avg_pool2d(x.contiguous(), *args, **options).contiguous(memory_format=torch.channels_last)


PLANES = {
    "max": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "max with indices": lambda x: F.max_pool2d(x, (2, 3), 1, 1, dilation=(1, 2), ceil_mode=True, return_indices=True),
    "max with gaps": lambda x: F.max_pool2d(x, 2, 3),
    "large max": lambda x: F.max_pool2d(x, 7, 1, 3),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (5, 20), return_indices=True),
    "average": lambda x: F.avg_pool2d(F.silu(x), 2),
    "average of the inside": lambda x: padded_average(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "average with padding": lambda x: padded_average(x, (4, 3), (3, 2), 1, ceil_mode=True),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (5, 4)),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest to a size": lambda x: F.interpolate(x, (7, 37), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear by three": lambda x: F.interpolate(x, scale_factor=(3, 0.6), mode="bilinear"),
    "bilinear at the corners": lambda x: F.interpolate(x, (23, 50), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=(2, 1.3), mode="bicubic"),
    "reflected": lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect"),
    "replicated": lambda x: F.pad(x, (1, 4, 2, 0), mode="replicate"),
}


def check_generated(target, function, *arguments, **options):
    report = check(target, function, *arguments, **{"rtol": 1e-4, "atol": 2e-5, **options})
    assert report.library_calls == [] and (not report.backward or report.backward.library_calls == [])
    assert "accumulation" not in str(report)
    return report


@on_targets
@pytest.mark.parametrize("name", PLANES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_two_dims(target, name, channels_last):
    check_generated(target, PLANES[name], image(2, 4, 12, 16, channels_last=channels_last))


OTHERS = {
    "max of one dim": (lambda x: F.max_pool1d(x, 3, 2, 1), (2, 3, 33)),
    "average of one dim": (lambda x: F.adaptive_avg_pool1d(x, 7), (3, 20)),
    "linear": (lambda x: F.interpolate(x, 70, mode="linear"), (2, 3, 9)),
    "max of three": (lambda x: F.max_pool3d(x, 3, 2, 1), (1, 2, 5, 6, 8)),
    "average of three": (lambda x: F.avg_pool3d(x, 2, 1, divisor_override=3), (2, 5, 6, 8)),
    "adaptive of three": (lambda x: F.adaptive_avg_pool3d(x, 3) + F.adaptive_max_pool3d(x, 3), (1, 2, 5, 6, 8)),
    "trilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), (1, 2, 3, 4, 8)),
    "from one element": (lambda x: F.interpolate(x, (4, 1), mode="bicubic", align_corners=True), (1, 2, 1, 5)),
}


@on_targets
@pytest.mark.parametrize("name", OTHERS)
def test_other_ranks(target, name):
    check_generated(target, OTHERS[name][0], image(*OTHERS[name][1]))


@on_every_processor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pooling_finds_eagers_element_among_ties_and_nans(target, dtype):
    x = torch.randint(2, (2, 2, 8, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, 0], x[0, 1, 2:4, 3:6], x[1, 0, 5, 5] = -math.inf, math.nan, math.inf
    check(target, lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x, exact=True)


@pytest.mark.parametrize("width, dtype", [(112, torch.uint8), (128, torch.int16)])
def test_max_pooling_saves_only_narrow_indices(width, dtype):
    saved = []
    x = image(1, 2, 6, width)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = meshfuse.jit(F.max_pool2d)(x, 3, 2, 1)
    assert [(tensor.dtype, tensor.shape) for tensor in saved] == [(dtype, y.shape)]
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, F.max_pool2d(x, 3, 2, 1))))


@on_targets
def test_a_causal_convolution_is_one_kernel(target):
    def causal(x, weight, bias):
        return F.silu(F.conv1d(x, weight, bias, padding=3, groups=6)[..., :64])

    assert len(check_generated(target, causal, image(2, 6, 64), image(6, 1, 4), image(6)).kernels) == 1


@on_targets
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_depthwise_convolution_of_two_dims(target, channels_last):
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=(1, 2), dilation=(1, 2), groups=8)

    report = check(target, convolve, image(2, 8, 9, 16, channels_last=channels_last), image(8, 1, 3, 3))
    assert bool(report.library_calls) == (channels_last and target == "cuda")


@on_targets
@pytest.mark.parametrize(
    "pool, shape", [(F.adaptive_avg_pool2d, (2, 5, 3, 8)), (F.adaptive_avg_pool3d, (2, 5, 3, 4, 8))]
)
def test_a_global_average_of_channels_last(target, pool, shape):
    x = torch.randn(shape).movedim(-1, 1).requires_grad_()
    check_generated(target, lambda x: pool(x.relu(), 1).flatten(1) * 2, x)
    assert meshfuse.jit(pool)(x, 1).stride() == pool(x, 1).stride()


def test_neighbouring_taps_are_read_as_vectors():
    with generating_for("shim"):
        (kernel,) = meshfuse.explain(F.avg_pool1d, torch.ones(64, 512, dtype=torch.bfloat16), 3, 1, 1).kernels
    assert kernel.text.count("in0[") == 2 and kernel.text.count("(in0 + ") == 1


def test_a_pooled_input_is_written_as_vectors():
    with generating_for("shim"):
        report = meshfuse.explain(lambda x: (y := x.sin(), F.avg_pool2d(y, 2)), torch.ones(4, 8, 16, 32))
    assert re.findall(r"out\d+\[", report.kernels[0].text) == [] and len(report.kernels) == 1


@on_targets
@pytest.mark.parametrize("name", ["max", "adaptive average", "bilinear", "bilinear at the corners", "reflected"])
def test_any_size(target, name):
    torch.compiler.reset()  # or the code of another target would be used again
    with generating_for(target):
        compiled = torch.compile(PLANES[name], backend=meshfuse.backend, dynamic=True, fullgraph=True)
        for shape in ((2, 3, 9, 14), (3, 2, 16, 11)):
            x = image(*shape).to(device_of(target))
            results = [function(x) for function in (compiled, PLANES[name])]
            torch.testing.assert_close(
                *((y, *torch.autograd.grad(y.sin().sum(), x)) for y in results), rtol=1e-4, atol=1e-4
            )

"""Results that PyTorch's tracing lays out or samples otherwise than eager does."""

import pytest
import torch
import torch.nn.functional as F
from harness import on_devices
from through_dynamo import check_calls

OPS = {
    "index": lambda x, at: x[at],
    "index inside": lambda x, at: x[:, :, at],
    "index apart": lambda x, at: x[:, at, :, at],
    "roll": lambda x, at: x.roll(1, 0),
    "div": lambda x, at: x.div(3, rounding_mode="floor"),
    "copysign": lambda x, at: x.copysign(x[0]),
    "logical_and": lambda x, at: x[:, :1].logical_and(x[0]),
    "logsigmoid": lambda x, at: F.logsigmoid(x),
    "channel_shuffle": lambda x, at: x if x.is_cuda else F.channel_shuffle(x, 2),  # CUDA refuses some layouts
    "batch_norm": lambda x, at: F.batch_norm(x, None, None, training=True),
    "pad": lambda x, at: F.pad(x, (1, 2, 1, 0), "replicate"),
}


@on_devices
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
def test_results_have_eagers_strides(target, order):
    x = torch.empty_permuted((3, 4, 2, 5), order).normal_()
    check_calls(target, lambda x, at: {name: op(x, at) for name, op in OPS.items()}, (x, torch.tensor([1, 0])))


@pytest.mark.parametrize("dynamic", [False, True])
def test_reshape_copies_where_eager_does(dynamic):
    def function(x, at):
        taken = x.permute(2, 1, 0)[at]
        taken.reshape(-1).add_(1)
        return taken, taken.as_strided((7,), (2,)) + 1

    assert set(check_calls("cpu", function, (torch.randn(3, 4, 5), torch.tensor([1, 0])), dynamic=dynamic)) <= {
        "aten.as_strided.default"
    }


def test_gradients_pass_through_a_result_that_was_laid_out_again():
    x = torch.randn(3, 2, 5, 4).permute(0, 3, 1, 2).requires_grad_()
    assert check_calls("cpu", lambda x: x.roll(1, 0).mul_(2).sin(), (x,)) == []


@on_devices
@pytest.mark.parametrize(
    ("mode", "scales"),
    [
        *(("nearest", scales) for scales in [(1.2,), (1.2, 1.5), (2.2, 1.1), (1.5, 1.2, 2.1)]),
        *((mode, (1.2, 1.5)) for mode in ["nearest-exact", "bilinear", "bicubic"]),
    ],
)
def test_interpolate_ignores_a_scale_where_eager_does(target, mode, scales):
    x = torch.randn(1, 2, *(4, 6, 3)[: len(scales)], requires_grad=True)
    check_calls(target, lambda x: F.interpolate(x, scale_factor=scales, mode=mode), (x,))


def test_other_fractional_scales_are_generated():
    assert check_calls("cpu", lambda x: F.interpolate(x, scale_factor=(1.5, 0.7)), (torch.randn(1, 2, 4, 6),)) == []

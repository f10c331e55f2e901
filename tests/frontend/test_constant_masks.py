"""A mask that no argument changes is dropped if it is causal or hides nothing, and kept otherwise."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, on_devices
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshfuse

TOKENS = 32


def lower(x):
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).tril()


def by_positions(x):
    positions = torch.arange(TOKENS, device=x.device)
    sequences = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
    return ((positions[:, None] >= positions) & (sequences[:, None] == sequences)).expand(2, 1, -1, -1)


DROPPED = {
    "tril": lower,
    "positions": by_positions,
    "least number": lambda x: x.new_zeros(TOKENS, TOKENS).masked_fill_(~lower(x), torch.finfo(x.dtype).min),
    "zeros": lambda x: x.new_zeros(1, 1, TOKENS, TOKENS),
}
KEPT = {
    "window": lambda x: lower(x).triu(-8),
    "upper": lambda x: lower(x).T.contiguous(),
    "biased": lambda x: torch.arange(TOKENS, device=x.device).to(x.dtype).div(8).where(lower(x), -math.inf),
    "one sequence differs": lambda x: torch.stack([lower(x), lower(x).triu(-1)])[:, None],
    "from an argument": lambda x: lower(x) | (x[0, 0, 0, 0] > 100),
}


@on_devices
@pytest.mark.parametrize("name, is_trained", [(name, True) for name in DROPPED | KEPT] + [("tril", False)])
def test_masks(target, name, is_trained):
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, (DROPPED | KEPT)[name](query.detach()))

    torch.manual_seed(0)
    report = check(target, function, *(torch.randn(2, 2, TOKENS, 16, requires_grad=is_trained) for _ in range(3)))
    kernels = report.kernels + (report.backward.kernels if is_trained else [])
    assert bool(kernels) == (name in KEPT)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_each_kernel_spells_a_boolean_mask_its_own_way(backend):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, by_positions(x))

    with sdpa_kernel(backend):
        report = check("cuda", function, torch.randn(2, 2, TOKENS, 64).bfloat16(), atol=0.02, rtol=0.02)
    assert report.kernels == []


@on_devices
def test_with_dropout_the_future_stays_hidden(target):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, lower(x), dropout_p=0.3)

    x = torch.randn(2, 2, TOKENS, 16, device=device_of(target), requires_grad=True)
    result = meshfuse.jit(function)(x)
    first_rows = result[:, :, 0] / x[:, :, 0]  # the first token sees only itself, which is dropped or scaled
    assert (first_rows.isclose(torch.tensor(1 / 0.7), rtol=1e-3) | (first_rows == 0)).all()

"""Attention for few queries: that it is one generated kernel, its numbers, and what it does not read."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from harness import check, compilations, device_of, generating_for, on_every_processor, on_targets
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshfuse

BRAIN = torch.bfloat16
# Of a result whose weights are rounded to the dtype, against float64.
TOLERANCES = {BRAIN: 2**-7, torch.float16: 2**-10, torch.float32: 4e-6}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed)).to(dtype)


def operands(batch=2, heads=4, groups=2, queries=1, tokens=70, size=64, dtype=BRAIN):
    keys, values = (randn(batch, groups, tokens, size, dtype=dtype, seed=seed) for seed in (1, 2))
    return randn(batch, heads, queries, size, dtype=dtype), keys, values


def repeated(x, heads):
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def sdpa(query, keys, values, mask=None, **options):
    keys, values = (repeated(x, query.shape[1]) for x in (keys, values))
    return F.scaled_dot_product_attention(query, keys, values, mask, **options)


def check_attention(target, function, *arguments, launches=1, slack=1):
    """Against the same function in float64."""
    device, dtype = device_of(target), arguments[0].dtype
    arguments = [x.to(device) for x in arguments]
    with generating_for(target), compilations() as made:
        actual = meshfuse.jit(function)(*arguments)
        report = made[0].forward.report()
    expected = function(*(x.double() if x.is_floating_point() else x for x in arguments))
    tolerance = TOLERANCES[dtype] * slack
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert actual.dtype == dtype and report.library_calls == report.fallbacks == []
    assert len(report.kernels) == launches, [kernel.name for kernel in report.kernels]
    assert "attention for" in report.kernels[-1].schedule
    return report


@on_every_processor
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"heads": 3, "groups": 3, "tokens": 5, "size": 80},
        {"heads": 12, "groups": 1, "tokens": 200, "size": 128, "batch": 1},
        {"queries": 3, "heads": 14, "tokens": 33, "size": 24},
        {"size": 256, "tokens": 48, "batch": 1},
    ],
    ids=str,
)
def test_any_heads_and_sizes(target, sizes):
    check_attention(target, sdpa, *operands(**sizes))


@on_targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_dtype(target, dtype):
    check_attention(target, sdpa, *operands(dtype=dtype, queries=2, tokens=40, size=32))


@on_targets
def test_grouped_keys_need_no_expanding(target):
    function = functools.partial(F.scaled_dot_product_attention, enable_gqa=True, scale=0.3)
    query, keys, values = operands()
    report = check_attention(target, function, query, keys, values)
    assert report.kernels[0].nbytes == 2 * query.nbytes + keys.nbytes + values.nbytes


@on_targets
def test_causal(target):
    check_attention(target, functools.partial(sdpa, is_causal=True), *operands(queries=4))


@on_targets
def test_a_row_that_a_mask_of_bools_hides_gives_zeros(target):
    mask = randn(2, 1, 2, 70) > 0.5
    mask[1, 0, 0] = False
    # For cuDNN, which takes only 16 bits, PyTorch makes the mask finite.
    check_attention(target, sdpa, *operands(queries=2, dtype=torch.float32), mask)


@on_targets
def test_a_bias_for_each_head(target):
    check_attention(target, sdpa, *operands(), randn(1, 4, 1, 70, dtype=BRAIN), launches=2)


def by_hand(query, keys, values, mask=None, cap=None):
    scores = query @ repeated(keys, query.shape[1]).mT * query.shape[-1] ** -0.5
    scores = scores if cap is None else torch.tanh(scores / cap) * cap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = F.softmax(scores, -1, dtype=torch.promote_types(query.dtype, torch.float32)).to(query.dtype)
    return (weights @ repeated(values, query.shape[1])).transpose(1, 2).contiguous()


@on_targets
@pytest.mark.parametrize("dtype", [BRAIN, torch.float32])
def test_by_hand_with_a_soft_cap(target, dtype):
    # Its scores are rounded to the dtype after each op, as eager's are and the reference's are not.
    check_attention(target, functools.partial(by_hand, cap=2.0), *operands(dtype=dtype, queries=2), slack=2)


@on_targets
def test_by_hand_a_hidden_row_is_nan(target):
    mask = randn(2, 1, 1, 70) > 0
    mask[0] = False
    check_attention(target, by_hand, *operands(dtype=torch.float32), mask)


@on_targets
def test_a_row_that_a_finite_mask_covers_still_sees_its_scores(target):
    query, keys, values = operands(dtype=torch.float32, tokens=100)
    mask = torch.zeros(2, 1, 1, 100)
    mask[0], mask[1, ..., 40:] = -65536, -1e9
    # Scores on a grid lose nothing to that sum.
    check_attention(target, by_hand, query.sign(), keys.sign(), values, mask, launches=2)


def test_weights_that_are_also_returned_are_not_fused_away():
    def function(query, keys, values):
        weights = (query @ keys.mT).softmax(-1)
        return weights @ values, weights

    report = check("cpu", function, *operands(groups=4, dtype=torch.float32, size=16))
    assert not any("attention for" in kernel.schedule for kernel in report.kernels)


@on_targets
@pytest.mark.parametrize("tokens", [40, 1])
def test_a_cache_and_a_new_token_are_read_in_place(target, tokens):
    def function(query, keys, values, key, value):
        return sdpa(query, torch.cat((keys, key), 2), torch.cat((values, value), 2))

    check_attention(target, function, *operands(tokens=40), *operands(tokens=tokens)[1:])


@on_targets
def test_a_paged_cache_of_int8(target):
    def function(query, keys, values, scale, table, lengths):
        keys, values = ((x.to(scale.dtype) * scale)[table].flatten(1, 2).transpose(1, 2) for x in (keys, values))
        mask = torch.arange(keys.shape[2], device=table.device) < lengths[:, None, None, None]
        return sdpa(query, keys, values, mask)

    keys, values = ((randn(9, 16, 2, 64, seed=seed) * 30).to(torch.int8) for seed in (1, 2))
    table, lengths = torch.tensor([[7, 2, 0, 3], [1, 8, 5, 4]]), torch.tensor([50, 17])
    scale = torch.full((9, 1, 2, 1), 1 / 32, dtype=BRAIN)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        # Not cuDNN, whose mask takes a launch more.
        check_attention(target, function, operands()[0], keys, values, scale, table, lengths)


MASKS = {
    "bools": lambda visible, dtype: visible,
    "the least number": lambda visible, dtype: torch.where(visible, 0, torch.finfo(dtype).min).to(dtype),
}


@on_targets
@pytest.mark.parametrize("attend", [sdpa, by_hand])
@pytest.mark.parametrize("mask", MASKS)
def test_hidden_blocks_are_not_read(target, attend, mask):
    def function(query, keys, values, length):
        visible = torch.arange(keys.shape[2], device=length.device) < length
        return attend(query, keys, values, MASKS[mask](visible, query.dtype).view(1, 1, 1, -1))

    query, keys, values = (x.to(device_of(target)) for x in operands(tokens=512, batch=1, dtype=torch.float16))
    compiled = meshfuse.jit(function)
    for length in (300, 64, 1):
        expected = attend(*(x.double() for x in (query, keys[:, :, :length], values[:, :, :length])))
        unread = -(-length // 32) * 32
        keys[:, :, unread:] = values[:, :, unread:] = torch.nan
        with generating_for(target):
            actual = compiled(query, keys, values, torch.tensor(length, device=query.device))
        torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=2**-8)


@on_targets
def test_a_long_cache_is_cut(target, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    report = check_attention(target, sdpa, *operands(batch=1, groups=1, tokens=4500, size=16))
    assert re.search("pieces|cluster", report.kernels[0].schedule)


@on_targets
def test_a_cache_that_grows_is_traced_twice(target):
    compiled, device = meshfuse.jit(sdpa), device_of(target)
    with generating_for(target), compilations() as made:
        for tokens in (30, 31, 32, 150):
            arguments = [x.to(device) for x in operands(tokens=tokens, dtype=torch.float32, size=16)]
            torch.testing.assert_close(compiled(*arguments), sdpa(*arguments))
        assert [each.forward.report().library_calls for each in made] == [[], []]


def test_many_queries_and_gradients_go_to_the_library():
    assert check("cpu", sdpa, *operands(queries=40, dtype=torch.float32)).library_calls
    assert check("cpu", sdpa, *(x.requires_grad_() for x in operands(dtype=torch.float32))).library_calls

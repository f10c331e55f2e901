"""Sorting and selecting: stable, with eager's NaNs, and fused with what comes before and after."""

import math

import pytest
import torch
from harness import check, device_of, generating_for, on_every_processor, on_targets

import meshfuse


def tied(*shape, dtype=torch.float32, kinds=9):
    return (torch.randint(kinds, shape, generator=torch.Generator().manual_seed(sum(shape))) - kinds // 2).to(dtype)


def stable_topk(x, k, dim=-1, largest=True):
    """Eager's own leaves ties open."""
    if torch.compiler.is_compiling():
        return tuple(x.topk(k, dim, largest))
    return tuple(part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest, stable=True))


@on_every_processor
@pytest.mark.parametrize("shape, dim", [((9, 3), 1), ((5, 100), 1), ((2, 1500), 1), ((20, 6), 0), ((3, 1, 2), 1)])
def test_a_sort_is_stable(target, shape, dim):
    report = check(target, lambda x: x.abs().sort(dim=dim, descending=True, stable=True), tied(*shape), exact=True)
    assert report.library_calls == [] and len(report.kernels) == 1


@on_targets
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float16, torch.float64]
)
@pytest.mark.parametrize("descending", [False, True])
def test_the_extremes_of_each_dtype(target, dtype, descending):
    x = tied(3, 40, dtype=dtype)
    if dtype.is_floating_point:
        other_nan = math.nan if target == "cuda" else -math.nan  # eager's CUDA kernel goes by a NaN's sign
        x[:, 3:30:4] = torch.tensor([math.nan, -0.0, math.inf, -math.inf, other_nan, 0.0, -0.0])
    elif dtype != torch.bool:
        x[:, 5], x[:, 11] = torch.iinfo(dtype).max, torch.iinfo(dtype).min

    def with_signs(x):
        values, indices = x.sort(stable=True, descending=descending)
        return values, indices, 1 / values

    check(target, with_signs, x, exact=True)


@on_targets
@pytest.mark.parametrize(
    "length, k", [(128, 8), (60, 1), (700, 50), (1000, 1000), (5000, 3), (20_001, 40), (9000, 600)]
)
def test_top_k_prefers_the_lower_index(target, length, k):
    assert (
        check(target, lambda x: stable_topk(x, k), tied(2, length, kinds=length // 3), exact=True).library_calls == []
    )


@on_targets
def test_a_long_row_of_equal_or_ordered_elements(target):
    x = torch.stack((torch.full((9001,), math.nan), torch.arange(9001.0), -torch.arange(9001.0)), 1)
    check(target, lambda x: stable_topk(x, 20, 0, largest=False), x, exact=True)


@on_targets
def test_a_router_is_one_kernel(target):
    def route(logits):
        weights, experts = logits.softmax(-1).topk(4)
        return weights / weights.sum(-1, keepdim=True), experts

    (kernel,) = check(target, route, torch.randn(33, 64)).kernels
    assert "keeps" in kernel.schedule
    check(target, route, torch.randn(33, 64, requires_grad=True))


@on_targets
def test_a_scan_follows_in_the_same_kernel(target):
    assert len(check(target, lambda x: x.sort(descending=True).values.softmax(-1).cumsum(-1), tied(4, 90)).kernels) == 1


@on_targets
@pytest.mark.parametrize("length", [1, 8, 77])
def test_one_rank(target, length):
    x = torch.randn(6, length, generator=torch.Generator().manual_seed(0))
    x[1, length // 2] = math.nan
    check(target, lambda x: (x.median(1), x.kthvalue(length // 3 + 1, keepdim=True), x[2:].median()), x, exact=True)


@on_targets
def test_the_longest_row_that_is_generated(target):
    assert (
        check(target, lambda x: x.argsort(stable=True), tied(8192, dtype=torch.int64), exact=True).library_calls == []
    )


def test_a_longer_row_goes_to_the_library_whole():
    assert meshfuse.explain(torch.sort, torch.ones(8193)).library_calls == ["aten.sort.default"]


@on_targets
def test_any_length(target):
    torch.compiler.reset()  # or the code of another target would be used again
    with generating_for(target):
        least = torch.compile(
            lambda x: x.sort().values[:, :2] + x.topk(2).values, backend=meshfuse.backend, dynamic=True
        )
        for length in (5, 40, 300, 8200):
            x = tied(3, length, kinds=1000).to(device_of(target))
            assert torch.equal(least(x), x.sort().values[:, :2] + x.topk(2).values)


@pytest.mark.parametrize("length, count", [(3, 3), (15, 4), (40, 3)])
def test_a_few_of_the_best_doubles_are_summed(length, count):
    check("cpu", lambda x: x.topk(count).values.sum(-1), torch.randn(8, length, dtype=torch.float64))

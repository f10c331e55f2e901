"""Scans: their numbers, what fuses with them, and each of their schedules."""

import math

import pytest
import torch
from harness import check, generating_for, on_every_processor, on_targets

import meshfuse


def whole(*shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def schedules(report):
    return " and ".join(kernel.schedule for kernel in report.kernels)


@on_every_processor
@pytest.mark.parametrize("shape, dim", [((5, 3), 1), ((37, 100), 1), ((3, 2052), -1), ((9, 7, 20), 1), ((70, 6), 0)])
def test_a_sum_along_any_axis(target, shape, dim):
    assert len(check(target, lambda x: (x * 2).cumsum(dim) + x, whole(*shape), exact=True).kernels) == 1


@on_targets
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64])
def test_each_dtype(target, dtype):
    check(target, lambda x: (x.cumsum(1), x.cummax(0), x.cummin(1)), whole(6, 40, dtype=dtype), exact=True)


@on_targets
@pytest.mark.parametrize("dim", [0, 1])
def test_nans_infinities_and_ties(target, dim):
    x = whole(6, 70)
    x[0, :3], x[1, 5], x[1, 40], x[2, 9], x[3] = -math.inf, math.nan, math.nan, math.inf, -math.inf
    check(target, lambda x: (x.cummax(dim), x.cummin(dim), x.cumsum(dim)), x, exact=True)
    check(target, lambda x: x.logcumsumexp(dim), x)


@on_targets
@pytest.mark.parametrize("name", ["cumsum", "logcumsumexp", "cummax"])
def test_gradients(target, name):
    x = torch.randn(5, 50, dtype=torch.float64, requires_grad=True)
    check(target, lambda x: getattr(torch, name)(x, 1), x)


@on_targets
def test_a_product_with_zeros(target):
    check(target, lambda x: x.cumprod(1), whole(4, 12).requires_grad_())


@on_targets
@pytest.mark.parametrize("dim", [0, 1])
def test_a_scan_from_the_end_is_one_kernel(target, dim):
    report = check(target, lambda x: (x * 3).flip(dim).cumsum(dim).flip(dim) - x, whole(24, 40), exact=True)
    assert len(report.kernels) == 1


@on_targets
@pytest.mark.parametrize("length", [48, 1001, 9000])
def test_reductions_before_and_after_share_the_kernel(target, length):
    def spread(x):
        total = x.softmax(-1).cumsum(-1)
        return total / total.sum(-1, keepdim=True)

    assert len(check(target, spread, torch.randn(6, length)).kernels) == 1


@on_targets
def test_an_index_and_a_scan_may_wait_for_a_scan(target):
    check(target, lambda x, table: table[(x > 0).cumsum(1)].cumsum(1), whole(3, 64), whole(65), exact=True)


@on_targets
def test_scans_along_two_axes_are_two_kernels(target):
    assert len(check(target, lambda x: x.cumsum(0).cumsum(1), whole(32, 32), exact=True).kernels) == 2


@on_every_processor
@pytest.mark.parametrize("width", [3, 19])
@pytest.mark.parametrize("scan", [torch.cumsum, torch.cummax])
def test_a_row_that_lies_in_several_runs(target, scan, width):
    def function(x):
        return scan((x[:, :, :width] - 9).flatten(1), 1), scan(x[:, 0].repeat_interleave(width, 1), 1)

    check(target, function, whole(4, 5, 24), exact=True)


@on_targets
def test_in_place(target):
    check(target, lambda x: x.cumsum_(1) + 1, whole(4, 300), exact=True)


@on_targets
@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: x.cumsum(0), (70_001,)),
        (lambda x: x.cummax(0), (70_000,)),
        (lambda x: x.cumsum(0), (66_000, 2)),
        (lambda x: (x - x.amax()).cumsum(0).amin(), (70_000,)),
    ],
    ids=["sum", "maximum", "columns", "between reductions"],
)
def test_a_long_row_is_cut(target, function, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert schedules(check(target, function, whole(*shape), exact=True)).count("then") >= 2


@on_targets
@pytest.mark.parametrize("shape, dim", [((70_000,), 0), ((2, 70_000), 1), ((70_000, 4), 0)])
def test_a_long_scan_beside_a_result_for_each_row(target, shape, dim):
    check(target, lambda x: (x.sum(dim) * 2, x.cumsum(dim), x.cumsum(dim).amax(dim)), whole(*shape), exact=True)


@pytest.mark.parametrize("target", ["cpu", "shim"])
def test_any_length_compiles_once(target):
    torch.compiler.reset()  # or the code of another target would be used again
    with generating_for(target):
        scan = torch.compile(lambda x: x.cumsum(1) / x.sum(1, keepdim=True), backend=meshfuse.backend, dynamic=True)
        for length in (7, 64, 333, 5000):
            x = whole(3, length).abs() + 1
            assert torch.equal(scan(x), x.cumsum(1) / x.sum(1, keepdim=True))


def test_float32_on_the_cpu_does_not_drift():
    x = torch.full((1 << 20,), 0.1)
    torch.testing.assert_close(meshfuse.jit(torch.cumsum)(x, 0), x.cumsum(0), rtol=2e-7, atol=0)

"""Equal elements have a variance of exactly 0, as in eager, whichever schedule finds their mean."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_targets

import meshfuse
from meshfuse.loops.row_passes import merge_passes


def constant_rows(length, dtype):
    """A sum of each of these rounds, or overflows."""
    info = torch.finfo(dtype)
    values = torch.tensor([1000.1, -0.1, info.min, 3 * info.tiny], dtype=torch.float64)
    return values.to(dtype)[:, None].repeat(1, length)


def assert_zeros(target, function, x):
    with generating_for(target):
        for result in meshfuse.jit(function)(x.to(device_of(target))):
            assert torch.equal(result, torch.zeros_like(result))


def statistics_of_rows(x):
    variance, mean = torch.var_mean(x, -1)
    return variance, mean - x[:, 0], F.layer_norm(x, x.shape[-1:], eps=1e-12)


@on_targets
@pytest.mark.parametrize(
    "length, dtype",
    [
        *((length, torch.float32) for length in (7, 197, 768, 300_001)),
        (768, torch.bfloat16),
        (70_001, torch.bfloat16),
        (9001, torch.float16),
        (100, torch.float64),
    ],
)
def test_constant_rows(target, length, dtype):
    assert_zeros(target, statistics_of_rows, constant_rows(length, dtype))


@on_targets
@pytest.mark.parametrize("shape", [(37, 64), (5001, 12)])
def test_constant_columns(target, shape):
    def function(x):
        return x.std(0), F.batch_norm(x, None, None, training=True)

    assert_zeros(target, function, (torch.arange(shape[1]) + 1000.1).repeat(shape[0], 1))


@on_targets
def test_constant_images(target):
    assert_zeros(target, lambda x: (F.group_norm(x, 2), F.instance_norm(x)), torch.full((2, 6, 7, 9), 1000.1))


def test_a_standard_deviation_may_be_in_range_where_the_variance_is_not():
    check("cpu", lambda x: (x.std(), x.var()), torch.tensor([1e19, -1e19] * 50))
    check("cpu", torch.std, torch.tensor([1e30, -1e30] * 50))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_that_is_read_again_has_no_reduction_but_its_moments(dynamic, monkeypatch):
    merged = []

    def keeping(kernel):
        merged.append(merge_passes(kernel))
        return merged[-1]

    monkeypatch.setattr("meshfuse.targets.cpu.planning.rows.merge_passes", keeping)
    x = torch.randn(1, 3_000_001, generator=torch.Generator().manual_seed(0))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: F.group_norm(x[None], 1), backend=meshfuse.backend, dynamic=dynamic)
    torch.testing.assert_close(compiled(x), F.group_norm(x[None].double(), 1).float())
    assert {reduction.combiner.name for kernel in merged for reduction in kernel.reductions} == {"moments_of_values"}

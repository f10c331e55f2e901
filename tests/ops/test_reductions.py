import math

import pytest
import torch
from harness import check, device_of, generating_for, on_devices, on_targets
from ops.tables import FLOATS, ORDINARY, as_accurate, check_table, over_dtypes, same_values, sample

import meshfuse

EXACT = ("x.amax({0})", "x.amin({0})", "x.argmax({0})", "x.argmin({0})", "x.any({0})", "x.all({0})")
ROUNDED = ("x.sum({0})", "x.mean({0})", "x.var({0})", "x.std({0}, correction=0)", "x.norm(dim={0})", "x.logsumexp({0})")


def _along(forms, *dims):
    return [form.format(dim) for form in forms for dim in dims]


@on_devices
@over_dtypes(*ORDINARY)
def test_extremes_and_truth(target, dtype):
    table = [*_along(EXACT, 0, 1), "x.max()", "x.argmin()", "x.max(1).indices", "x.min(0, True).values"]
    check_table(target, table, same_values, x=sample(19, 70, dtype=dtype))


@on_targets
@pytest.mark.parametrize("dim", [0, 1])
def test_the_first_nan_wins_and_then_the_first_of_equals(target, dim):
    x = sample(37, 300).round().clamp(-2, 2)
    x[3, 250] = x[3, 17] = x[30, 17] = math.nan
    x[5], x[:, 9] = -math.inf, math.inf
    check_table(target, _along(EXACT[:4], dim), same_values, x=x)


@on_targets
@over_dtypes(torch.int64, torch.int8, torch.bool)
def test_integer_sums_and_products_wrap(target, dtype):
    table = ("x.sum(1)", "x.sum(1, dtype=x.dtype)", "(x | True).prod(1)", "x.count_nonzero(1)", "x.sum()")
    check_table(target, table, x=sample(19, 70, dtype=dtype))


@on_devices
@over_dtypes(*FLOATS)
def test_float_reductions_are_as_accurate_as_eager(target, dtype):
    table = [*_along(ROUNDED, 0, 2, (0, 2)), "(x / 64 + 1).prod(2)", "x.norm(1)", "x.norm(inf)", "x.nansum(1)"]
    check_table(target, table, as_accurate, x=sample(9, 5, 67, dtype=dtype))


@on_targets
def test_sixteen_bit_sums_accumulate_in_float32(target):
    check_table(target, ("x.sum(1)", "x.mean(1)"), x=torch.ones(3, 8192, dtype=torch.bfloat16))


@on_targets
def test_variance_does_not_cancel(target):
    check_table(target, ("x.var(0)", "x.var(1)"), _within_a_thousandth, x=sample(200, 300) + 1e4)


def _within_a_thousandth(ours, eagers, precise):
    return (ours / precise() - 1).abs() < 1e-3


@on_devices
def test_reductions_of_nothing_and_of_one(target):
    table = ("none.sum(1)", "none.prod(1)", "none.mean(1)", "none.any(1)", "none.all(1)", "none.sum(0)", "none.var(1)")
    check_table(target, (*table, "one.var(1)", "one.argmax(1)", "one[0, 0].sum()"), none=sample(3, 0), one=sample(3, 1))


@on_devices
def test_gradients(target):
    def reductions(x):
        return x.sum(0), x.mean(1), x.amax(1), x.min(0).values, x.var(1), x.norm(dim=0), x.logsumexp(1)

    check(target, reductions, sample(13, 40).requires_grad_())


@on_targets
def test_sums_repeat_bit_for_bit(target):
    x = sample(300, 1001).to(device_of(target))
    with generating_for(target):
        sums = meshfuse.jit(lambda x: torch.cat([x.sum(0), x.sum()[None]]))
        first = sums(x)
        assert all(torch.equal(sums(x), first) for _ in range(5))

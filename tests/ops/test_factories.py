import math

import pytest
import torch
import torch.nn.functional as F
from harness import device_of, generating_for, on_devices, on_targets
from ops.tables import FLOAT8, FLOATS, as_accurate, check_table, over_dtypes, sample

import meshfuse
from meshfuse.graph.primitives import philox

CONSTANTS = ("torch.zeros_like(x)", "x.new_ones(3, 5)", "torch.full_like(x, 1.5)", "x.new_full((), 1)")
RANGES = ("torch.arange(70, {0})", "torch.arange(90, 3, -4, {0})", "torch.eye(5, 7, {0})")
LIKE_X = "dtype=x.dtype, device=x.device"


@on_devices
@over_dtypes(*FLOATS, torch.int64, torch.uint8, torch.bool, FLOAT8[0])
def test_constants_and_ranges(target, dtype):
    ranges = [form.format(LIKE_X) for form in RANGES if dtype not in FLOAT8]
    check_table(target, [*CONSTANTS, *ranges], x=sample(5, 9, dtype=dtype).T)


@on_targets
@over_dtypes(torch.float32, torch.bfloat16)
def test_fractional_ranges(target, dtype):
    table = (f"torch.arange(0.1, 9, 0.37, {LIKE_X})", f"torch.linspace(-2, 5, 50, {LIKE_X})")
    check_table(target, table, as_accurate, x=sample(1, dtype=dtype))


def _drawn(target, function, x, seed=0):
    x = x.to(device_of(target))
    with generating_for(target):
        assert meshfuse.explain(function, x).fallbacks == []
        torch.manual_seed(seed)
        return meshfuse.jit(function)(x)


def test_the_reference_gives_the_published_answer():
    """Random123's known answer for Philox4x32-10, with a key and a counter of zero."""
    zeros = torch.zeros(4, dtype=torch.int64)
    words = philox.reference(zeros, zeros, torch.arange(4))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@on_targets
def test_uniform_numbers_are_philox_of_the_seed_and_the_position(target):
    drawn = _drawn(target, torch.rand_like, torch.empty(37, 27).T)
    torch.manual_seed(0)
    seed, place = torch.randint(-(2**63), 2**63 - 1, (1,), device=drawn.device).cpu(), torch.arange(drawn.numel())
    words = philox.reference(seed.expand_as(place), place // 4, place % 4)
    assert torch.equal(drawn.cpu().flatten(), (words >> 8) / 2**24)


@on_devices
def test_draws_follow_the_seed_and_differ_from_each_other(target):
    draw = meshfuse.jit(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x), F.dropout(x), F.dropout(x)]))
    x = torch.ones(100, device=device_of(target))
    runs = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        runs.append(torch.cat([draw(x), draw(x)]))
    assert torch.equal(runs[0], runs[2])
    assert len(torch.cat(runs[:2]).unique(dim=0)) == 16


@on_devices
@over_dtypes(*FLOATS)
def test_distributions(target, dtype):
    def draw(x):
        return torch.rand_like(x), x.clone().uniform_(-2, 6), torch.randn_like(x), x.clone().normal_(1, 3)

    count = 100_000
    unit, uniform, standard, normal = (x.double().cpu() for x in _drawn(target, draw, torch.zeros(count, dtype=dtype)))
    assert unit.min() >= 0 and unit.max() < 1 and uniform.min() >= -2 and uniform.max() < 6
    cumulative = [unit, (uniform + 2) / 8, torch.special.ndtr(standard), torch.special.ndtr((normal - 1) / 3)]
    # Kolmogorov and Smirnov's bound, which chance exceeds once in 10**7 times, plus the dtype's rounding.
    bound = 3 / math.sqrt(count) + torch.finfo(dtype).eps
    assert all((x.sort().values - torch.linspace(0, 1, count)).abs().max() < bound for x in cumulative)
    assert (torch.stack(cumulative).corrcoef() - torch.eye(4)).abs().max() < 0.02


@on_targets
@pytest.mark.parametrize("p", [0.25, 1.0])
def test_the_gradient_of_dropout_has_the_same_mask(target, p):
    x = torch.ones(40_000, device=device_of(target), requires_grad=True)
    with generating_for(target):
        dropped = _drawn(target, lambda x: F.dropout(x, p), x)
        (gradient,) = torch.autograd.grad(dropped.sum(), x)
    assert torch.equal(gradient, dropped)
    assert dropped.count_nonzero().item() / len(x) == pytest.approx(1 - p, abs=0.012)
    assert dropped.max().item() == pytest.approx(1 / (1 - p) if p < 1 else 0)


@on_targets
@pytest.mark.parametrize("low, high", [(0, 7), (-3, 2), (2**40, 2**40 + 3)])
def test_randint_draws_each_value_about_equally_often(target, low, high):
    drawn = _drawn(target, lambda x: torch.randint(low, high, x.shape, device=x.device), torch.empty(21_000))
    counts = (drawn.cpu() - low).bincount()
    assert len(counts) == high - low
    assert (counts - 21_000 / len(counts)).abs().max() < 5 * math.sqrt(21_000 / len(counts))


@on_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_multinomial_follows_the_weights_and_never_draws_a_zero(target, dtype):
    weights = torch.tensor([4, 0, 1, 3, 0], dtype=dtype)
    drawn = _drawn(target, lambda p: torch.multinomial(p, 1), weights.repeat(8000, 1))
    counts, expected = drawn.cpu().flatten().bincount(minlength=5), weights.double() * 1000
    assert ((counts - expected).abs() <= 5 * expected.sqrt()).all()


@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]])
def test_multinomial_refuses_what_is_no_distribution(weights):
    with pytest.raises(RuntimeError, match="probabilit"):
        meshfuse.jit(lambda p: torch.multinomial(p, 1))(torch.tensor(weights, dtype=torch.float32))

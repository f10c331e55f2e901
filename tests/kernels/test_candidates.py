"""Every plan that a target lists for a kernel is legal, and not only its best guess."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compilations, device_of, generating_for, on_targets
from traces import trace_of

from meshfuse.targets import planning

BRAIN = torch.bfloat16


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def centred(x):
    return x - x.amax(-1, keepdim=True)


def centred_and_summed(x):
    y = centred(x)
    return y, y.sum(0)


def linear(x, weight):
    """Eager on a GPU may add up the pieces of a 16-bit product in 16 bits, so its side computes in float32."""
    return F.linear(x, weight) if torch.compiler.is_compiling() else F.linear(x.float(), weight.float()).to(x.dtype)


def attend(query, keys, values):
    return F.scaled_dot_product_attention(query, keys, values)


# Each with its arguments' shapes, and the fewest plans that every target must list for it.
PROGRAMS = {
    "transposing map": (lambda x, y: x + y.T, [(70, 90), (90, 70)], 2),
    "short rows": (centred, [(9, 197)], 1),
    "few long rows": (centred, [(1, 140_000)], 2),
    "columns": (lambda x: x - x.amax(0), [(600, 40)], 2),
    "scattered rows": (lambda x: x.sum((0, 2)), [(40, 6, 12)], 2),
    "rows and columns": (centred_and_summed, [(50, 96)], 2),
    "against the grain": (lambda x, y: (x * y.T).sum(-1), [(512, 512), (512, 512)], 2),
    "one hot": (lambda x: F.relu(x).argmax(-1), [(5, 3000)], 1),
    "map": (lambda x, y: x * y, [(9, 1030), (1030,)], 1),
    "rows of a cluster": (centred, [(3, 9001)], 1),
    "scan": (lambda x: x.cumsum(-1), [(7, 520)], 1),
}


def each_candidate(target, monkeypatch, fewest):
    """Makes one candidate after another the choice. The shim builds slowly, so it takes a few from all over a list."""
    counts, number = [], 0

    def numbered(candidates):
        plans = list(planning.distinct(candidates))
        if target == "shim":
            plans = plans[:2] + plans[3 :: max(len(plans) // 2, 1)]
        counts.append(len(plans))
        return plans[min(number, len(plans) - 1)]

    monkeypatch.setattr(planning, "choose", numbered)
    while number < max(counts, default=1):
        yield
        number += 1
    assert max(counts) >= fewest


@on_targets
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_candidate_gives_eagers_result(target, name, monkeypatch):
    function, shapes, fewest = PROGRAMS[name]
    for _ in each_candidate(target, monkeypatch, fewest):
        check(target, function, *(whole_numbers(*shape) for shape in shapes), exact=True)


@on_targets
def test_every_candidate_for_a_skinny_product(target, monkeypatch):
    x, weight = whole_numbers(3, 1000, dtype=BRAIN), whole_numbers(130, 1000, dtype=BRAIN)
    for _ in each_candidate(target, monkeypatch, fewest=4):
        check(target, linear, x, weight, exact=True)


@on_targets
def test_every_candidate_for_attention(target, monkeypatch):
    """Equal scores make the result a mean, which is exact."""
    values = whole_numbers(1, 2, 1024, 32, dtype=torch.float16).to(device_of(target))
    query, keys = torch.zeros_like(values[:, :, :2]), values.flip(2)
    for _ in each_candidate(target, monkeypatch, fewest=3):
        with generating_for(target), compilations(), trace_of(attend, (query,), device_of(target)) as trace:
            assert torch.equal(trace.jitted(query, keys, values), values.mean(2, keepdim=True).expand_as(query))

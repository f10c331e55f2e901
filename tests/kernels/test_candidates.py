"""Every plan that a target lists for a kernel is legal, and not only its best guess."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_targets

from meshfuse.targets import planning


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def centred_and_summed(x):
    y = x - x.amax(-1, keepdim=True)
    return y, y.sum(0)


# Each with its arguments' shapes, and the fewest plans that every target must list for it.
PROGRAMS = {
    "transposing map": (lambda x, y: x + y.T, [(70, 90), (90, 70)], 2),
    "short rows": (lambda x: x - x.amax(-1, keepdim=True), [(9, 197)], 2),
    "few long rows": (lambda x: x - x.amax(-1, keepdim=True), [(1, 140_000)], 2),
    "columns": (lambda x: x - x.amax(0), [(600, 40)], 2),
    "scattered rows": (lambda x: x.sum((0, 2)), [(40, 6, 12)], 2),
    "rows and columns": (centred_and_summed, [(50, 96)], 2),
    "against the grain": (lambda x, y: (x * y.T).sum(-1), [(512, 512), (512, 512)], 2),
    "one hot": (lambda x: F.relu(x).argmax(-1), [(5, 3000)], 2),
}


@on_targets
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_candidate_gives_eagers_result(target, name, monkeypatch):
    function, shapes, fewest = PROGRAMS[name]
    counts = []
    for number in itertools.count():

        def numbered(candidates, number=number):
            plans = list(candidates)
            counts.append(len(plans))
            return plans[min(number, len(plans) - 1)]

        monkeypatch.setattr(planning, "choose", numbered)
        check(target, function, *(whole_numbers(*shape) for shape in shapes), exact=True)
        if number + 1 >= max(counts):
            break
    assert max(counts) >= fewest

"""Sizes, numbers and control flow that depend on data."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import on_devices
from through_dynamo import check_calls
from torch._higher_order_ops import associative_scan, scan, while_loop


def _experts(x):
    chosen, mixed = x.argmax(1), torch.zeros_like(x)
    for expert in range(2):
        (rows,) = torch.where(chosen == expert)
        mixed.index_add_(0, rows, x[rows].sin() * (expert + 1))
    return mixed


def _split(x):
    count = (x[:, 0] > 0).sum()
    return [piece.cos() for piece in x.split(torch.stack([count, len(x) - count]).tolist())]


def _positives(x):
    return (x > 0).sum().item()


PROGRAMS = {
    "divide by a count": lambda x: x.relu().sum() / _positives(x),
    "scale by a float and a bool": lambda x: x * math.sqrt(x.abs().max().item()) + (x.sum() > 0).item(),
    "return numbers": lambda x: (x.max().item(), _positives(x) + 1, x.sin()),
    "slice by a count": lambda x: x.sin().sum() + x[:, : _positives(x[0])].cos().sum(1),
    "range of a count": lambda x: torch.arange(_positives(x), device=x.device) * x.sum(),
    "the same mask twice": lambda x: (x[x > 0] * 2, x[x > 0].sum()),
    "an empty mask": lambda x: x[x > 100].sin().sum(),
    "the size of a selection": lambda x: x.masked_select(x > 0).square().sum() / x.masked_select(x < 0).numel(),
    "a loss of some rows": lambda x: F.cross_entropy(x[rows := x[:, 0] > 0], x.argmin(1)[rows]),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, 0).tanh(),
    "experts": _experts,
    "split": _split,
}


def _recurrence(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def _saves_its_carry(carry, row):
    carry = carry * row
    return carry, carry.sin()


def _scan_with_a_weight(x):
    weight = x[:5] / 2
    return scan(lambda carry, row: ((carry @ weight.T + row).tanh(), carry.softmax(0)), x[0] * 2, x)


CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x * 2,)) * 3,
    "while_loop": lambda x: while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * 2), (torch.tensor(0), x))[1],
    "scan": lambda x: scan(lambda carry, row: ((carry * 0.9 + row).tanh(), carry * row + 1), torch.zeros_like(x[0]), x),
    "scan that saves its carry": lambda x: scan(_saves_its_carry, x[0] * 2, x),
    "scan with a weight": _scan_with_a_weight,
    "associative_scan": lambda x: associative_scan(_recurrence, (x, x.sin()), 0, combine_mode="generic")[1],
}


@on_devices
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", [*PROGRAMS, *CONTROL_FLOW])
def test_it_gives_eagers_results_whatever_the_data(target, name, requires_grad):
    x = torch.randn(6, 5)
    check_calls(target, (PROGRAMS | CONTROL_FLOW)[name], *[(y.requires_grad_(requires_grad),) for y in (x, -x)])

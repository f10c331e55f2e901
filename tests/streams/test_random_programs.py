"""Random programs with annotations in random places give what they give without them."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import meshfuse
from meshfuse import stream

SIDE = 6
PROGRAMS = int(os.environ.get("MESHFUSE_STREAM_PROGRAMS", 10))

# Each maps two square matrices to a third, so that any can follow any other.
STEPS = [
    lambda a, b: a @ b / SIDE,
    lambda a, b: torch.addmm(b[0], a, b.T) / SIDE,
    lambda a, b: (a.reshape(2, 3, SIDE) @ b.reshape(2, SIDE, 3)).reshape(3, SIDE).repeat(2, 1) / SIDE,
    lambda a, b: a + b.T,
    lambda a, b: (a * b).tanh(),
    lambda a, b: a.softmax(-1) + b.softmax(0),
    lambda a, b: F.layer_norm(a, (SIDE,), b[0], b[1]),
    lambda a, b: a - b.mean(0),
    lambda a, b: a * b.mean(),
    lambda a, b: a.reshape(3, 2, SIDE).transpose(0, 1).reshape(SIDE, SIDE),
    lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b: a.flip(0).tril(),
    lambda a, b: a.gather(1, (torch.arange(SIDE * SIDE) ** 2 % SIDE).view(SIDE, SIDE)),
    lambda a, b: a.slice_scatter(b[:, :2], 1, 3, 5),
]


def random_program(rng):
    plan = []
    for count in range(2, 2 + rng.randint(3, 7)):
        annotation = (rng.randrange(2), rng.choice([2, 2, 4, 7])) if count == 2 or rng.random() < 0.3 else None
        plan.append((rng.choice(STEPS), rng.randrange(count - 2, count), rng.randrange(count), annotation))
    also_returned = rng.randrange(2, 2 + len(plan))

    def program(*values):
        values = list(values)
        for step, first, second, annotation in plan:
            a = stream(values[first], *annotation) if annotation else values[first]
            values.append(step(a, values[second]))
        return values[-1] + values[-2], values[also_returned] * 2

    return program


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_annotations_change_no_result(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, SIDE, SIDE, generator=generator, dtype=torch.float64)
    program, inputs = random_program(rng), (x.requires_grad_(seed % 2 == 0), y.T)
    compiled = meshfuse.jit(program)
    actual, expected = compiled(*inputs), program(*inputs)
    torch.testing.assert_close(actual, expected)
    if expected[0].requires_grad:
        torch.testing.assert_close(
            *(torch.autograd.grad(results[0], x, y, allow_unused=True) for results in (actual, expected))
        )

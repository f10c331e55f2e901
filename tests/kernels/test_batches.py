"""Many small tensors in one launch."""

import pytest
import torch
from harness import check, on_targets

SHAPES = [(7,), (64,), (33, 5), (2, 3, 4), (5000,), (129, 130)]


def tensors(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-4, 5, shape, generator=generator).float() for shape in shapes]


@on_targets
@pytest.mark.parametrize("shapes", [SHAPES, [(length,) for length in range(2, 200)]], ids=["few", "more than fit"])
def test_updates_of_any_length_share_a_launch(target, shapes):
    def step(weights, gradients, momenta):
        torch._foreach_mul_(momenta, 0.5)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_sub_(weights, momenta)

    (kernel,) = check(target, step, *(tensors(shapes, seed) for seed in range(3)), exact=True).kernels
    assert f"for {len(shapes)} tensors at once" in kernel.schedule


@on_targets
def test_clipping_waits_for_every_norm(target):
    def clip(gradients):
        total = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
        torch._foreach_mul_(gradients, 1 / total)

    assert len(check(target, clip, tensors([*SHAPES, (300_000,), (300_001,)]), exact=True).kernels) == 3


@on_targets
def test_a_misaligned_member_is_still_right(target):
    members = [tensor.flatten()[number:] for number, tensor in enumerate(tensors(SHAPES))]
    check(target, lambda xs: [x.mul_(3) + 1 for x in xs], members, exact=True)


@on_targets
def test_launches_that_depend_on_each_other_keep_their_order(target):
    def function(xs):
        for _ in range(3):
            xs = [x.add_(x.flip(0)) for x in xs]
        return [x - x.sum() for x in xs]

    check(target, function, tensors([(length,) for length in (5, 9, 40, 41)]), exact=True)

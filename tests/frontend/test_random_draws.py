"""A backward sees the random numbers that its forward drew."""

import pytest
import torch
import torch.nn.functional as F
from harness import on_devices
from through_dynamo import compiled, reports
from torch.utils.checkpoint import checkpoint

# Each is linear in x, so at x = 1 the result equals the gradient.
GENERATED = {
    "drop path": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.5),
    "dropout": lambda x: F.dropout(F.dropout(x, 0.5), 0.5),
    "rand": lambda x: x * torch.rand(x.shape, device=x.device),
    "randn_like": lambda x: x * torch.randn_like(x),
    "uniform_ and normal_": lambda x: x * (torch.empty_like(x).uniform_(1, 2) + torch.empty_like(x).normal_()),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
}
CALLED = {
    "randint": lambda x: x * torch.randint(9, x.shape, device=x.device),
    "exponential_": lambda x: x * torch.empty_like(x).exponential_(),
    "attention": lambda x: F.scaled_dot_product_attention(*[torch.eye(64).to(x)[None]] * 2, x[None], dropout_p=0.5)[0],
}


def _run(block, device, **options):
    """Returns a result, the gradient of its sum, and the elements of what was saved."""
    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False), **options)
    x, saved = torch.ones(64, 64, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = function(x)
    assert y.std() > 0 and not torch.equal(y, function(x))
    return y, torch.autograd.grad(y.sum(), x)[0], sum(t.numel() for t in saved if t.data_ptr() != x.data_ptr())


@on_devices
@pytest.mark.parametrize("name", GENERATED)
def test_a_checkpoint_saves_only_seeds(target, name):
    with reports() as found:
        y, gradient, saved = _run(GENERATED[name], target)
    assert torch.equal(y, gradient)
    assert saved <= 2
    assert [report.fallbacks for report in found] == [[], []]


def test_with_symbolic_sizes():
    y, gradient, saved = _run(GENERATED["drop path"], "cpu", dynamic=True)
    assert torch.equal(y, gradient) and saved == 1


@on_devices
@pytest.mark.parametrize("name", CALLED)
def test_a_draw_by_pytorch_is_saved(target, name):
    y, gradient, _ = _run(CALLED[name], target)
    torch.testing.assert_close(y.sum(0), gradient.sum(0))


def test_a_product_is_not_repeated_for_the_shape_of_a_mask():
    weight = torch.randn(64, 64)
    with reports() as found:
        _run(lambda x: F.dropout(x @ weight, 0.5), "cpu")
    assert [len(report.library_calls) for report in found] == [1, 1]


@pytest.mark.parametrize(
    "draw", [torch.randn_like, lambda x: x.clone().uniform_(), lambda x: torch.randint_like(x, 1000)]
)
def test_two_draws_with_the_same_arguments_differ(draw):
    x = torch.ones(64, requires_grad=True)
    assert compiled(lambda x: x * (draw(x) - draw(x)))(x).std() > 0

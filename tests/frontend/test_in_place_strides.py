"""A tensor keeps its strides through an in-place op, even one whose functional form returns a contiguous tensor."""

import pytest
import torch
from torch.testing import assert_close

UPDATES = {
    "addmm_": lambda x, y, at: x.addmm_(y, y[:4]),
    "copysign_": lambda x, y, at: x.copysign_(y - 1),
    "cumsum_": lambda x, y, at: x.cumsum_(0),
    "div_": lambda x, y, at: x.div_(y, rounding_mode="floor"),
    "index_add_": lambda x, y, at: x.index_add_(0, at, y[:2]),
    "index_copy_": lambda x, y, at: x.index_copy_(0, at, y[:2]),
    "index_fill_": lambda x, y, at: x.index_fill_(0, at, 3),
    "masked_fill_": lambda x, y, at: x.masked_fill_(y > 1, 3),
    "masked_scatter_": lambda x, y, at: x.masked_scatter_(y > 1, y),
    "scatter_": lambda x, y, at: x.scatter_(0, at[:, None], y),
    "scatter_add_": lambda x, y, at: x.scatter_add_(0, at[:, None], y),
    "tril_": lambda x, y, at: x.tril_(),
}


def _operands():
    return torch.linspace(0.5, 1.5, 24).view(6, 4), torch.tensor([4, 1])


@pytest.mark.parametrize("update", UPDATES)
def test_a_transposed_view_is_updated(compiler, update):
    def step(flat, y, at):
        x = flat.view(4, 6).T
        UPDATES[update](x, y, at)
        return x + 1

    ours, eagers = torch.arange(24.0), torch.arange(24.0)
    assert_close(compiler(step)(ours, *_operands()), step(eagers, *_operands()), check_stride=True)
    assert_close(ours, eagers)


@pytest.mark.parametrize("update", ["cumsum_", "index_copy_", "masked_fill_"])
def test_gradients_pass_through_the_update(compiler, update):
    def loss(flat, y, at):
        x = (flat * 2).view(4, 6).T
        UPDATES[update](x, y, at)
        return (x * y).square().sum()

    flat, (y, at) = torch.randn(24, requires_grad=True), _operands()
    leaves = flat, y.requires_grad_()
    assert_close(*(torch.autograd.grad(run(flat, y, at), leaves) for run in (compiler(loss), loss)))


def test_a_result_that_does_not_fit_the_target_is_still_refused(compiler):
    with pytest.raises(RuntimeError, match="broadcast"):
        compiler(lambda x: x.T[:1].masked_fill_(x.T > 0, 1))(torch.ones(4, 6))

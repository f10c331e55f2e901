"""`x[i]` for a 0-dim tensor i, which is a view in eager and a lookup under `jit`."""

import contextlib

import pytest
import torch
from harness import check
from torch.testing import assert_close

from meshfuse import explain, jit


def test_a_computed_index_stays_in_the_graph():
    def pick(x, scores):
        x[scores.argmin()] = 0
        return x[:, scores.argmax()] * 2

    check("cpu", pick, torch.randn(3, 3), torch.randn(3), exact=True)


def test_the_index_is_read_at_each_call(programs):
    def pick(x, i, rows):
        return x[i], x[1:, None, i], x[..., i, 1], x[rows, i, i]

    compiled, x, rows = jit(pick), torch.randn(3, 4, 5), torch.tensor([2, 0])
    for i in map(torch.tensor, (2, -1)):
        assert_close(compiled(x, i, rows), pick(x, i, rows))
    assert len(programs) == 1


def write_to_the_slice(x, i):
    return x[i].mul_(2) + 1


def write_to_a_view_of_a_slice_of_a_slice(x, i):
    x[:, i][i][1:].zero_()
    return x.sum()


def write_to_the_source(x, i):
    row = x[i][1]
    x += 1
    return row


def write_through_another_slice(x, i):
    row, column = x[i], x[:, i]
    torch.nn.functional.relu(column, inplace=True)
    return row * 2


def add_and_store(x, i):
    x[i] += x[0]
    return x * 2


def change_the_index(x, i):
    row = x[i]
    i -= 1
    row.neg_()
    return x[i] + row


def write_to_copies_of_a_slice(x, i):
    return x[:, i].contiguous().neg_() + x[0].expand(3, 4, 5)[:, i].contiguous().neg_()


WRITERS = [
    write_to_the_slice,
    write_to_a_view_of_a_slice_of_a_slice,
    write_to_the_source,
    write_through_another_slice,
    add_and_store,
    change_the_index,
    write_to_copies_of_a_slice,
]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("function", WRITERS)
def test_the_slice_acts_as_a_view(function, mode):
    with mode():
        x, compiled = torch.randn(3, 4, 5), jit(function)
        for position in (2, -1):
            ours, eagers = ((x.clone(), torch.tensor(position)) for _ in range(2))
            assert_close((compiled(*ours), ours), (function(*eagers), eagers))


@pytest.mark.parametrize("function", [each for each in WRITERS if each is not change_the_index])
def test_gradients_follow_the_writes(function):
    def loss(x, i):
        x = x.clone()
        return function(x, i).square().sum() + x.square().sum()

    x, i = torch.randn(3, 4, 5, requires_grad=True), torch.tensor(1)
    assert_close(*(torch.autograd.grad(run(x, i), x) for run in (jit(loss), loss)))


def test_a_store_at_a_position_moves_only_its_slice():
    def store(cache, position, key):
        cache[:, position] = key * 2

    cache, key = torch.zeros(4, 1000, 8), torch.ones(4, 8)
    jit(store)(cache, torch.tensor(7), key)
    assert cache.sum() == cache[:, 7].sum() == 2 * key.numel()
    (kernel,) = explain(store, cache, torch.tensor(7), key).kernels
    assert kernel.nbytes < 3 * key.nbytes

"""A custom op that writes to its arguments gets the tensors themselves."""

import pytest
import torch
from harness import on_devices
from through_dynamo import check_calls, compiled

addresses = []


@torch.library.custom_op("meshfuse_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    addresses.append(total.untyped_storage().data_ptr())
    total.mul_(2).add_(x)


@torch.library.custom_op("meshfuse_tests::fill", mutates_args=("keys", "values", "unused"))
def fill(x: torch.Tensor, keys: torch.Tensor, values: list[torch.Tensor], unused: torch.Tensor | None) -> torch.Tensor:
    addresses.extend(cache.untyped_storage().data_ptr() for cache in (keys, *values))
    for cache in (keys, *values):
        cache[0] += x
    return x * 2


fill.register_fake(lambda x, *_: torch.empty_like(x))

IN_PLACE = {
    "whole": lambda k, v, x: accumulate(k, x),
    "slice": lambda k, v, x: accumulate(k[1:3], x),
    "column": lambda k, v, x: accumulate(k[:, 2], x[0]),
    "transposed": lambda k, v, x: accumulate(k.T, x[:4]),
    "twice": lambda k, v, x: (accumulate(k, x), accumulate(k[1], x)),
    "from itself": lambda k, v, x: accumulate(k[0], k[1]),
    "read before and after": lambda k, v, x: (k.sum(), accumulate(k, x), k.sum()),
    "written before": lambda k, v, x: (k.mul_(3).sum(), accumulate(k, x)),
    "a row written before": lambda k, v, x: (k[1].copy_(x).sum(), accumulate(k, x)),
    "written after": lambda k, v, x: (accumulate(k, x), k.copy_(k.flip(0)).sum()),
    "several": lambda k, v, x: fill(x, k, [v], None) + k + v,
    "several views of one": lambda k, v, x: fill(x, k[1:], [k[2:], v[::2]], None),
    "a view is returned": lambda k, v, x: (accumulate(k, x), k[1]),
}


def _arguments(device="cpu"):
    return torch.randn(6, 5, device=device)[1:5], torch.randn(4, 5, device=device), torch.randn(5, device=device)


@on_devices
@pytest.mark.parametrize("name", IN_PLACE)
def test_it_gets_the_arguments_themselves(target, name):
    assert all(op.startswith("meshfuse_tests.") for op in check_calls(target, IN_PLACE[name], _arguments()))
    arguments = _arguments(target)
    addresses.clear()
    compiled(IN_PLACE[name])(*arguments)
    assert addresses and set(addresses) <= {argument.untyped_storage().data_ptr() for argument in arguments}


def _old_value_is_read_later(k, v, x):
    old = k * 3
    accumulate(k, x)
    return old + k


def _copies(k, v, x):
    first, second = k.clone(), k.clone()
    accumulate(first, x)
    accumulate(second, first)
    k.add_(1)
    return first, second


def _equal_temporaries(k, v, x):
    first, second = torch.zeros_like(k), torch.zeros_like(k)
    accumulate(first, x)
    return fill(x, second, [torch.zeros_like(k)], None), first, second


def _product(k, v, x):
    product = k @ v.T
    kept = product + 1
    accumulate(product, x[:4])
    other = v @ k.T
    accumulate(other, x[:4])
    return kept * product, other


def _snapshot(k, v, x):
    accumulate(k, x)
    snapshot = k.clone()
    v.copy_(k)
    accumulate(k, x)
    return snapshot


@on_devices
@pytest.mark.parametrize("function", [_old_value_is_read_later, _copies, _equal_temporaries, _product, _snapshot])
def test_nothing_still_to_be_read_is_overwritten(target, function):
    check_calls(target, function, _arguments())


def test_views_of_arguments_whose_sizes_and_offsets_change():
    calls = [(torch.randn(rows + 3, 5)[start : start + rows], torch.randn(5)) for rows, start in [(4, 1), (7, 3)]]
    check_calls("cpu", lambda k, x: (accumulate(k[2:], x), accumulate(k[:, 1], x[0])), *calls, dynamic=True)


def test_what_it_wrote_is_saved_for_backward():
    def function(k, v, x):
        accumulate(k, v)
        y = (x * k).sin()
        return y * k.exp()

    check_calls("cpu", function, (*_arguments()[:2], torch.randn(5, requires_grad=True)))

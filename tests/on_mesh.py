"""Runs a function on a mesh, and compares it with the same function on one device."""

import torch
from harness import report_and_result
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._pytree import tree_leaves

import meshfuse as mf


def place(tensor, mesh, placements):
    """A DTensor that stands for `tensor`, which every rank has."""
    placed = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return placed.requires_grad_(tensor.requires_grad)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def kinds(report):
    return [collective.kind for collective in report.collectives]


def assert_holds(actual, expected, **tolerances):
    """On a rank outside its mesh, a DTensor holds nothing."""
    if isinstance(actual, DTensor) and actual.device_mesh.get_coordinate() is None:
        assert actual.to_local().numel() == 0
        assert actual.shape == expected.shape
    else:
        torch.testing.assert_close(whole(actual), expected, equal_nan=True, **tolerances)


def check(function, *arguments, **tolerances):
    """Each argument is a tensor, or (tensor, mesh, placements). Returns the report and the results."""
    plain = [each[0] if isinstance(each, tuple) else each for each in arguments]
    placed = [place(*each) if isinstance(each, tuple) else _copy(each) for each in arguments]
    plain = [_copy(each) for each in plain]
    (report, actual), expected = report_and_result(mf.jit(function), *placed), function(*plain)
    for ours, eagers in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert isinstance(ours, DTensor)
        assert_holds(ours, eagers, **tolerances)
    for ours, eagers in zip(placed, plain):
        assert_holds(ours, eagers, **tolerances)

    roots = [(ours, eagers) for ours, eagers in zip(tree_leaves(actual), tree_leaves(expected)) if eagers.requires_grad]
    if roots:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(eagers.shape, generator=generator).to(eagers) for _, eagers in roots]
        torch.autograd.backward([eagers for _, eagers in roots], seeds)
        torch.autograd.backward([ours for ours, _ in roots], [_like(ours, s) for (ours, _), s in zip(roots, seeds)])
        for ours, eagers in zip(placed, plain):
            if eagers.grad is not None:
                assert_holds(ours.grad, eagers.grad, **tolerances)
                _assert_placed_alike(ours.grad, ours)
    return report, actual


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _without_partials(placements):
    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)


def _like(result, seed):
    return place(seed, result.device_mesh, _without_partials(result.placements))


def _assert_placed_alike(gradient, argument):
    assert isinstance(gradient, DTensor) == isinstance(argument, DTensor)
    if isinstance(argument, DTensor):
        assert gradient.device_mesh == argument.device_mesh
        assert gradient.placements == _without_partials(argument.placements)

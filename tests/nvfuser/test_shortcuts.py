"""A repeated `execute` skips `jit`, and any call that differs does not."""

from unittest import mock

import pytest
import torch
from harness import on_devices

import meshfuse
from meshfuse.nvfuser.runner import Runner


@pytest.fixture
def through_jit():
    with mock.patch.object(Runner, "_run_by_jit", autospec=True, side_effect=Runner._run_by_jit) as method:
        yield method


@on_devices
def test_a_repeated_call_reads_its_own_inputs(define, through_jit, target):
    def inputs():
        return [torch.randn(9, 4, device=target)[3:], torch.randn(6, 4, device=target, requires_grad=True)]

    fd = define(lambda ops, rate, x, y: [ops.sub(y, ops.mul(x, rate)), ops.permute(x, [1, 0])], 0.0, *inputs())
    for rate in (0.5, 2.0, -1.0):
        x, y = inputs()
        difference, turned = fd.execute([rate, x, y])
        assert torch.equal(difference, y - x * rate) and not difference.requires_grad
        assert torch.equal(turned, x.T) and turned.data_ptr() == x.data_ptr()
    assert through_jit.call_count == 1


@on_devices
def test_a_call_that_differs_is_not_served_by_an_earlier_program(define, through_jit, target):
    x, y = (torch.randn(4, 4, device=target) for _ in range(2))
    fd = define(lambda ops, x, y: ops.sub(x, y), x, y)
    for pair in [(x, x), (x, y), (x, y.T), (x, torch._neg_view(y))]:
        assert torch.equal(fd.execute(pair)[0], pair[0] - pair[1])
    with meshfuse.disabled():
        fd.execute([x, y])
    with pytest.raises(RuntimeError, match="dtype float, but got a tensor of dtype double"):
        fd.execute([x, y.double()])
    assert through_jit.call_count == 6

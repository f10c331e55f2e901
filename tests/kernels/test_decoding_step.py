"""A whole step of decoding: few launches, on the oldest GPU too."""

from unittest import mock

import pytest
import torch
from harness import compilations, generating_for

import meshfuse
from meshfuse import targets
from meshfuse.bench.decoder import Decoder, DecoderConfig, Int4
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.nvrtc import compile_cubin
from meshfuse.targets.cuda.target import CudaTarget

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def decoder_and_inputs(**options):
    torch.manual_seed(0)
    config = DecoderConfig(layers=1, width=256, vocabulary=96, batch=1, context=600, **options)
    return Decoder(config).to(torch.bfloat16), (torch.tensor([[5]]), torch.tensor([config.context]))


def test_a_step_runs_on_an_a100():
    decoder, inputs = decoder_and_inputs(linear=Int4)
    with generating_for("shim-sm80"), compilations() as made:
        logits = meshfuse.jit(decoder)(*inputs)
        report = made[0].forward.report()
    assert not report.library_calls and not any("cluster" in kernel.schedule for kernel in report.kernels)
    torch.testing.assert_close(logits, decoder(*inputs), rtol=0.03, atol=0.03)


def test_a_step_compiles_for_an_a100():
    decoder, inputs = decoder_and_inputs(linear=Int4)
    with mock.patch.object(targets, "target_for", lambda device: CudaTarget(Gpu(80, 108))):
        report = meshfuse.explain(decoder, *inputs)
    assert sum("skinny" in kernel.schedule for kernel in report.kernels) == 5
    for kernel in report.kernels:
        assert compile_cubin(kernel.source, 80).startswith(b"\x7fELF")


def test_the_counters_of_all_layers_advance_in_one_launch():
    def step(x, weights, counters):
        for weight, counter in zip(weights, counters):
            x = x @ weight + counter
            counter.add_(1)
        return x

    counters = [torch.zeros(()) for _ in range(4)]
    report = meshfuse.explain(step, torch.ones(1, 64), [torch.ones(64, 64) for _ in counters], counters)
    assert len(report.kernels) == len(counters) + 1

"""`meshfuse bench overhead`: the host's time for one call on tensors too small to matter."""

import argparse
import functools
import time

import torch
from torch import Tensor, nn

from meshfuse.bench import backends
from meshfuse.bench.measure import Call, empty_caches, median_seconds
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Results

_COLUMNS = (Column("seconds", "us", lambda seconds: f"{seconds * 1e6:.1f}"),)
_CALLS_IN_A_SAMPLE = 100  # few enough that a GPU's queue of launches never fills
_MODULES = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, ["eager", "inductor", "meshfuse", "jit"])
    parser.add_argument("--samples", type=positive_integer, default=50, help="runs of 100 calls to time (default: 50)")


def _add_relu(x: Tensor, y: Tensor) -> Tensor:
    return (x + y).relu()


class _Scale(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones_like(x), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def _inference(backend: str, x: Tensor) -> Call:
    return functools.partial(backends.compile_with(backend, _add_relu), x, x.clone())


def _training(backend: str, x: Tensor) -> Call:
    function, y, gradient = backends.compile_with(backend, _add_relu), x.clone().requires_grad_(), x.clone()
    return lambda: torch.autograd.grad(function(x, y), y, gradient)


def _modules(backend: str, x: Tensor) -> Call:
    """One small kernel, so the time goes into checking that the modules have not changed."""
    return functools.partial(backends.compile_with(backend, nn.Sequential(*(_Scale(x) for _ in range(_MODULES)))), x)


_WORKLOADS = {"two_ops": _inference, "two_ops_train": _training, "modules": _modules}


def _host_seconds(call: Call, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS_IN_A_SAMPLE):
        call()
    return (time.perf_counter() - start) / _CALLS_IN_A_SAMPLE


def run(options: argparse.Namespace) -> int:
    names = chosen_names(options, _WORKLOADS)
    with empty_caches():
        device = chosen_device(options)
        results = Results("overhead", device, options.backends, options.json)
        results.print_heading(_COLUMNS)
        x = torch.randn(8, 32, device=device)
        for name in names:
            torch.compiler.reset()
            calls = {}
            for backend in options.backends:
                with results.surviving_failure(name, backend):
                    call = _WORKLOADS[name](backend, x)
                    call()
                    calls[backend] = call
            times = median_seconds(calls, _host_seconds, device, options.samples)
            results.add(name, {backend: {"seconds": seconds} for backend, seconds in times.items()})
    return results.finish()

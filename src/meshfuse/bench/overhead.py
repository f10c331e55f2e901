"""`meshfuse bench overhead`: the host's time for one call of two ops on tensors too small to matter."""

import argparse
import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from meshfuse.bench import backends
from meshfuse.bench.measure import Call, empty_caches, median_seconds
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Results

_COLUMNS = (Column("seconds", "us", lambda seconds: f"{seconds * 1e6:.1f}"),)
_CALLS_IN_A_SAMPLE = 100  # few enough that a GPU's queue of launches never fills


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, ["eager", "inductor", "meshfuse", "jit"])
    parser.add_argument("--samples", type=positive_integer, default=50, help="of 100 calls each (default: 50)")


def _add_relu(x: Tensor, y: Tensor) -> Tensor:
    return (x + y).relu()


def _inference(function: Callable[..., Tensor], x: Tensor) -> Call:
    return functools.partial(function, x, x.clone())


def _training(function: Callable[..., Tensor], x: Tensor) -> Call:
    y, gradient = x.clone().requires_grad_(), x.clone()
    return lambda: torch.autograd.grad(function(x, y), y, gradient)


_WORKLOADS = {"two_ops": _inference, "two_ops_train": _training}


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
                    call = _WORKLOADS[name](backends.compile_with(backend, _add_relu), x)
                    call()
                    calls[backend] = call
            times = median_seconds(calls, _host_seconds, device, options.samples)
            results.add(name, {backend: {"seconds": seconds} for backend, seconds in times.items()})
    return results.finish()

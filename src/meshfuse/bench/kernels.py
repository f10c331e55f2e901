"""`meshfuse bench kernels`: how close each backend's kernels come to the speed of a copy.

The floor is the time to read every input and write every output once, at the bandwidth of a large copy, and is never
less than the time of the smallest copy. A backward pass reads the inputs and the outputs' gradients, and writes the
inputs' gradients. The error is the distance from eager on float64 inputs, over the norm of that result. The first call
is timed with every disk cache empty, after the compiler itself has been loaded.
"""

import argparse
import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.bench import backends
from meshfuse.bench.floor import Floor
from meshfuse.bench.measure import Call, device_seconds, empty_caches, median_seconds, relative_error
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Results, Row
from meshfuse.bench.workloads import WORKLOADS, Inputs, Workload
from meshfuse.support import cache

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_COLUMNS = (
    Column("seconds", "us", lambda seconds: f"{seconds * 1e6:.{int(seconds < 1e-4)}f}"),
    Column("share_of_floor", "floor", "{:.0%}".format),
    Column("error", "error", "{:.0e}".format),
    Column("first_call_seconds", "first s", "{:.2f}".format),
)
_SAMPLES = 7
_LOWEST_LISTED = 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def add_arguments(parser: argparse.ArgumentParser, peers: Sequence[str] = ("eager", "inductor")) -> None:
    add_common_arguments(parser, [*peers, "meshfuse"])
    parser.add_argument("--list", action="store_true", help="print the names of the workloads, and run nothing")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument(
        "--shrink", type=positive_integer, metavar="N", help="divide every batch by N (default: 1 on a GPU, else 16)"
    )
    parser.add_argument(
        "--page-faults",
        action="store_true",
        help="on a CPU, let malloc return freed memory to the system as it usually does, and so time page faults too",
    )


class Trial:
    """A workload with its inputs."""

    def __init__(self, workload: Workload, make: Inputs) -> None:
        torch.manual_seed(0)
        self.function, self.arguments = workload.function, workload.arguments(make)
        outputs = _as_list(workload.function(*self.arguments))
        self.traffic = _bytes_in([*self.arguments, *outputs])
        self.output_gradients: list[Tensor] = []
        if workload.is_training:
            self.output_gradients = [torch.randn_like(output) for output in outputs]
            trained = [argument.requires_grad_() for argument in self.arguments if argument.is_floating_point()]
            self.traffic += _bytes_in([*self.arguments, *self.output_gradients, *trained])

    def reference(self) -> list[Tensor]:
        wide_arguments, wide_gradients = map(_in_float64, self.arguments), map(_in_float64, self.output_gradients)
        return _step(self.function, list(wide_arguments), list(wide_gradients))

    def step(self, function: Callable[..., Any]) -> list[Tensor]:
        return _step(function, self.arguments, self.output_gradients)


def _step(function: Callable[..., Any], arguments: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    outputs = _as_list(function(*arguments))
    if not gradients:
        return outputs
    trained = [argument for argument in arguments if argument.requires_grad]
    roots, seeds = zip(*((output, seed) for output, seed in zip(outputs, gradients) if output.requires_grad))
    return [
        *outputs,
        *(each for each in torch.autograd.grad(roots, trained, seeds, allow_unused=True) if each is not None),
    ]


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _bytes_in(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _keep_freed_memory() -> None:
    """Otherwise every large result is new pages, and faulting them in takes longer than any backend's kernel."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _measure(name: str, workload: Workload, make: Inputs, floor: Floor, results: Results) -> Row:
    torch.compiler.reset()
    trial = Trial(workload, make)
    reference = trial.reference()
    row: Row = {}
    calls: dict[str, Call] = {}
    for backend in results.backends:
        with results.surviving_failure(name, backend):
            call = functools.partial(trial.step, backends.compile_with(backend, workload.function))
            cache.trim(0)  # another of our backends has just compiled the same kernels
            start = time.perf_counter()
            outputs = call()
            first_call = time.perf_counter() - start
            row[backend] = {"first_call_seconds": first_call, "error": relative_error(outputs, reference)}
            calls[backend] = call
    for backend, seconds in median_seconds(calls, device_seconds, make.device, _SAMPLES).items():
        row[backend] |= {"seconds": seconds, "share_of_floor": floor.seconds(trial.traffic) / seconds}
    return row


def _print_summary(results: Results) -> None:
    print()
    for backend in results.backends:
        if not (shares := results.figures(backend, "share_of_floor")):
            continue
        mean = statistics.geometric_mean(shares.values())
        first_call = statistics.median(results.figures(backend, "first_call_seconds").values())
        print(f"{backend}: {mean:.0%} of the floor's speed (geomean), median first call {first_call:.2f} s")
        if backends.is_ours(backend):
            lowest = sorted(shares, key=shares.__getitem__)[:_LOWEST_LISTED]
            print("  lowest: " + ", ".join(f"{name} {shares[name]:.0%}" for name in lowest))
    results.print_speedups("seconds", "speed")


def run(options: argparse.Namespace, benchmark: str = "kernels", workloads: Mapping[str, Workload] = WORKLOADS) -> int:
    names = chosen_names(options, workloads)
    if options.list:
        print("\n".join(names))
        return 0
    with empty_caches():
        device = chosen_device(options)
        is_gpu = device.type == "cuda"
        if not is_gpu and not options.page_faults:
            _keep_freed_memory()
        dtype = options.dtype or ("bfloat16" if is_gpu else "float32")
        make = Inputs(device, DTYPES[dtype], options.shrink or (1 if is_gpu else 16))
        results = Results(benchmark, device, options.backends, options.json)
        backends.warm_up(options.backends, device)
        floor = Floor.of(make.device, make.shrink)
        results.details = {"dtype": dtype, "shrink": make.shrink, "copy_bytes_per_second": floor.bytes_per_second}
        print(f"{dtype}; a copy moves {floor.bytes_per_second / 1e9:.0f} GB/s")
        results.print_heading(_COLUMNS)
        for name in names:
            results.add(name, _measure(name, workloads[name], make, floor, results))
    _print_summary(results)
    return results.finish()

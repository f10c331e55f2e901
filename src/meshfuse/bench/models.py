"""`meshfuse bench models`: the wall time and the memory of whole steps.

Memory is measured on a GPU only, and is the peak above the weights and inputs. `used` counts live tensors. `held` is
what the allocator took from the device, and is the one to compare for CUDA graphs, whose private pools `used` misses.
`differs` is the relative distance of the loss or the output from the first backend's.
"""

import argparse
import gc
from collections.abc import Callable

import torch
from torch import Tensor

from meshfuse.bench.measure import empty_caches, median_seconds, relative_error, wall_seconds
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Figures, Results, Row
from meshfuse.bench.steps import MODELS, Instance, add_layers_argument

_COLUMNS = (
    Column("seconds", "ms", lambda seconds: f"{seconds * 1e3:.2f}"),
    Column("used_bytes", "used GB", lambda count: f"{count / 1e9:.2f}"),
    Column("held_bytes", "held GB", lambda count: f"{count / 1e9:.2f}"),
    Column("difference", "differs", "{:.0e}".format),
)
_WARM_UP_STEPS = 3  # enough to record CUDA graphs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, ["eager", "inductor", "meshfuse"])
    add_layers_argument(parser)
    parser.add_argument("--samples", type=positive_integer, default=15, help="steps to time (default: 15)")


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _measure_alone(step: Callable[[], Tensor], device: torch.device, samples: int) -> Figures:
    """On a GPU, where no other backend may hold any memory."""
    torch.compiler.reset()
    _release_memory()
    used, held = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(_WARM_UP_STEPS):
        step()
    _release_memory()
    torch.cuda.reset_peak_memory_stats()
    figures = median_seconds({"seconds": step}, wall_seconds, device, samples)
    figures["used_bytes"] = torch.cuda.max_memory_allocated() - used
    figures["held_bytes"] = torch.cuda.max_memory_reserved() - held
    return figures


def run(options: argparse.Namespace) -> int:
    names = chosen_names(options, MODELS)
    with empty_caches():
        device = chosen_device(options)
        results = Results("models", device, options.backends, options.json)
        results.print_heading(_COLUMNS)
        for name in names:
            instance = Instance(MODELS[name], device, options.layers)
            row: Row = {}
            steps, outputs = {}, []
            torch.compiler.reset()
            for backend in options.backends:
                with results.surviving_failure(name, backend):
                    step = instance.step_under(backend)
                    figures = _measure_alone(step, device, options.samples) if device.type == "cuda" else {}
                    outputs.append(step().to("cpu", copy=True))
                    row[backend] = figures | {"difference": relative_error(outputs[-1:], outputs[:1])}
                    steps[backend] = step
            if device.type == "cpu":  # whose speed drifts, so the backends take turns
                for backend, seconds in median_seconds(steps, wall_seconds, device, options.samples).items():
                    row[backend]["seconds"] = seconds
            results.add(name, row)
    print()
    results.print_speedups("seconds", "speed")
    return results.finish()

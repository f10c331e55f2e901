"""`meshfuse bench compile`: how long a model's first step takes, each time in a new process.

A cold start has every disk cache empty, and a warm start follows it with the same caches. Both count importing the
compiler, tracing, compiling and the step itself. The columns "c. call" and "w. call" are the same two without the
imports that come before the first call. When warm, torch.compile still traces, and `jit` does not. The workload
`passes` times meshfuse's own part on Llamas of growing depth, without PyTorch's tracing or the native compiler.
"""

import argparse
import json
import subprocess
import sys

import torch

from meshfuse.bench.measure import empty_caches
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Figures, Results, Row
from meshfuse.bench.steps import MODELS, add_layers_argument

_STARTS = ("cold", "warm")
_COLUMNS = (
    *(Column(f"{start}_seconds", f"{start} s", "{:.2f}".format) for start in _STARTS),
    *(Column(f"{start}_call_seconds", f"{start[0]}. call", "{:.2f}".format) for start in _STARTS),
)
_PASSES = "passes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, ["eager", "inductor", "meshfuse", "jit"], ["llama_train", _PASSES])
    add_layers_argument(parser)
    parser.add_argument(
        "--depths",
        type=positive_integer,
        nargs="+",
        default=[4, 40],
        metavar="N",
        help="the numbers of layers for `passes` (default: 4 40)",
    )


def _first_step_in_new_process(**arguments: object) -> list[float]:
    command = [sys.executable, "-m", "meshfuse.bench.first_step", json.dumps(arguments)]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"the process exited with status {child.returncode}:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def _cold_and_warm(**arguments: object) -> Figures:
    figures: Figures = {}
    with empty_caches():
        for start in _STARTS:
            imports, call = _first_step_in_new_process(**arguments)
            figures |= {f"{start}_seconds": imports + call, f"{start}_call_seconds": call}
    return figures


def _measure_passes(device: torch.device, depths: list[int], results: Results) -> None:
    from meshfuse.bench.passes import time_passes  # it loads the compiler, which no other command should wait for

    time_passes(device, layers=1)  # fills the tables that are made on first use
    print(f"\nmeshfuse's own passes\n{'layers':>8}{'ATen ops':>10}{'seconds':>10}{'ms a layer':>12}")
    results.details[_PASSES] = []
    for layers in depths:
        figures = time_passes(device, layers)
        results.details[_PASSES].append(figures)
        seconds = figures["seconds"]
        print(f"{layers:8}{figures['aten_nodes']:10}{seconds:10.2f}{seconds / layers * 1e3:12.1f}", flush=True)


def run(options: argparse.Namespace) -> int:
    names = chosen_names(options, [*MODELS, _PASSES])
    device = chosen_device(options)
    results = Results("compile", device, options.backends, options.json)
    if models := [name for name in names if name in MODELS]:
        results.print_heading(_COLUMNS)
        for name in models:
            row: Row = {}
            for backend in options.backends:
                with results.surviving_failure(name, backend):
                    row[backend] = _cold_and_warm(
                        model=name, backend=backend, device=device.type, layers=options.layers
                    )
            results.add(name, row)
        print()
        results.print_speedups("cold_seconds", "cold start")
        results.print_speedups("warm_seconds", "warm start")
    if _PASSES in names:
        _measure_passes(device, options.depths, results)
    return results.finish()

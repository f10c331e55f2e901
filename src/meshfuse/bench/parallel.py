"""`meshfuse bench parallel`: steps on CPU ranks against PyTorch's own parallelism, and what `stream` gains."""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfuse.bench import job_steps, parallel_steps
from meshfuse.bench.measure import Call, median_seconds, peak_cpu_bytes, relative_error, wall_seconds
from meshfuse.bench.options import positive_integer
from meshfuse.bench.parallel_steps import Workload
from meshfuse.bench.ranks import default_group, join, over_ranks, run_on_ranks, show
from meshfuse.collectives import BACKEND
from meshfuse.collectives.launch import Job

WORKLOADS = parallel_steps.WORKLOADS | job_steps.WORKLOADS
_ROW = "  {:<26} {:>10} {:>9} {:>8} {:>11}"
_CALLS_IN_A_SAMPLE = 3  # back to back, so that each way of running has the caches to itself
_MOST_ERROR = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="the steps to time (default: all)")
    add("--samples", type=positive_integer, default=30, help="times to measure each variant (default: 30)")
    add("--ranks", type=int, choices=(2, 4), default=2, help="ranks to start, unless a launcher did (default: 2)")


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if any result differs from one device's."""
    return run_on_ranks(_run_rank, options, add_arguments)


def _run_rank(job: Job, options: argparse.Namespace) -> bool:
    with default_group("gloo", job, join(job)):
        return _print_tables(options)


def _print_tables(options: argparse.Namespace) -> bool:
    groups = {"Gloo": dist.new_group(backend="gloo"), "SHM": dist.new_group(backend=BACKEND)}
    meshes = {name: DeviceMesh.from_group(group, "cpu", mesh_dim_names=(name,)) for name, group in groups.items()}
    show(f"{dist.get_world_size()} CPU ranks of one thread each, float32, torch {torch.__version__}")
    errors = []
    for name in options.only:
        torch.manual_seed(0)
        show(f"\n{name}\n" + _ROW.format("", "time (ms)", "speed-up", "error", "peak (MiB)"))
        errors += _print_rows(WORKLOADS[name](meshes), options.samples)
    return max(errors) < _MOST_ERROR


def _print_rows(workload: Workload, samples: int) -> list[float]:
    """Returns each row's error. A time is the slowest rank's median."""
    expected = workload.reference()
    results = (step() for step in workload.steps.values())
    wholes = (result.full_tensor() if isinstance(result, DTensor) else result for result in results)
    errors = [over_ranks(relative_error([whole], [expected]), dist.ReduceOp.MAX) for whole in wholes]

    medians = median_seconds(workload.steps, _seconds_per_step, torch.device("cpu"), samples)
    times = [over_ranks(median, dist.ReduceOp.MAX) for median in medians.values()]
    for (name, step), seconds, error in zip(workload.steps.items(), times, errors):
        peak = over_ranks(peak_cpu_bytes(step), dist.ReduceOp.MAX) / 2**20
        show(_ROW.format(name, f"{seconds * 1e3:.2f}", f"{times[0] / seconds:.2f}x", f"{error:.0e}", f"{peak:.1f}"))
    return errors


def _seconds_per_step(step: Call, device: torch.device) -> float:
    for _ in range(_CALLS_IN_A_SAMPLE):  # to bring the ranks level, and let the last turn's threads go to sleep
        step()
    return wall_seconds(lambda: [step() for _ in range(_CALLS_IN_A_SAMPLE)], device) / _CALLS_IN_A_SAMPLE

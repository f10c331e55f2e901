"""`meshfuse bench collectives`: times a collective over a range of sizes, with the flags and columns of nccl-tests."""

import argparse
import importlib.util
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuse.bench.ranks import default_group, join, over_ranks, run_on_ranks, show
from meshfuse.collectives import BACKEND
from meshfuse.collectives.launch import Job, find_job

_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_NCCL_DTYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16"}
_SIZE_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_ROW = "{:>12} {:>12} {:>9} {:>10} {:>8} {:>8} {:>7}"


@dataclass(frozen=True)
class _Trial:
    """One collective on one size. `output` holds `expected` after the first run."""

    run: Callable[[], object]
    output: Tensor
    expected: Tensor


def _all_reduce(inputs: list[Tensor], rank: int) -> _Trial:
    tensor = inputs[rank].clone()
    return _Trial(lambda: dist.all_reduce(tensor), tensor, _sum(inputs))


def _all_reduce_with_mpi(inputs: list[Tensor], rank: int) -> _Trial:
    from mpi4py import MPI  # only this peer needs it

    tensor = inputs[rank].clone()
    array = tensor.numpy()
    return _Trial(lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array), tensor, _sum(inputs))


def _reduce(inputs: list[Tensor], rank: int) -> _Trial:
    tensor = inputs[rank].clone()
    checked = slice(None if rank == 0 else 0)  # what a reduce leaves on the other ranks is unspecified
    return _Trial(lambda: dist.reduce(tensor, 0), tensor[checked], _sum(inputs)[checked])


def _broadcast(inputs: list[Tensor], rank: int) -> _Trial:
    tensor = inputs[rank].clone()
    return _Trial(lambda: dist.broadcast(tensor, 0), tensor, inputs[0])


def _all_gather(inputs: list[Tensor], rank: int) -> _Trial:
    parts = [_part(inputs, sender, sender) for sender in range(len(inputs))]
    output = torch.zeros_like(inputs[rank])
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
    return _Trial(lambda: gather(output, parts[rank]), output, torch.cat(parts))


def _reduce_scatter(inputs: list[Tensor], rank: int) -> _Trial:
    parts = [_part(inputs, sender, rank) for sender in range(len(inputs))]
    output = torch.zeros_like(parts[0])
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed in torch 2.13
    return _Trial(lambda: scatter(output, inputs[rank]), output, _sum(parts))


def _all_to_all(inputs: list[Tensor], rank: int) -> _Trial:
    parts = [_part(inputs, sender, rank) for sender in range(len(inputs))]
    output = torch.zeros_like(inputs[rank])
    return _Trial(lambda: dist.all_to_all_single(output, inputs[rank]), output, torch.cat(parts))


# Each collective, with the factor that turns its algorithm bandwidth on n ranks into bus bandwidth.
_COLLECTIVES: dict[str, tuple[Callable[[list[Tensor], int], _Trial], Callable[[int], float]]] = {
    "all_reduce": (_all_reduce, lambda n: 2 * (n - 1) / n),
    "reduce": (_reduce, lambda n: 1),
    "broadcast": (_broadcast, lambda n: 1),
    "all_gather": (_all_gather, lambda n: (n - 1) / n),
    "reduce_scatter": (_reduce_scatter, lambda n: (n - 1) / n),
    "all_to_all": (_all_to_all, lambda n: (n - 1) / n),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("collective", nargs="?", choices=list(_COLLECTIVES), default="all_reduce", help="default: all_reduce")
    add("-b", "--minbytes", type=_size, default="4K", help="the first size, such as 8, 4K or 1M (default: 4K)")
    add("-e", "--maxbytes", type=_size, default="16M", help="the largest size (default: 16M)")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("-f", "--stepfactor", type=_at_least(2), default=2, help="multiply sizes by this (default: 2)")
    steps.add_argument("-i", "--stepbytes", type=_size, help="add this to sizes instead")
    add("-n", "--iters", type=_at_least(1), default=20, help="timed calls for each size (default: 20)")
    add("-w", "--warmup_iters", type=_at_least(0), default=5, help="untimed calls before them (default: 5)")
    add(
        "-d",
        "--datatype",
        type=lambda name: _NCCL_DTYPE_NAMES.get(name, name),
        choices=_DTYPES,
        default="float32",
        help="default: float32",
    )
    add("--ranks", type=_at_least(1), default=2, help="ranks to start, unless a launcher did (default: 2)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    add(
        "--backend",
        nargs="+",
        choices=(BACKEND, "gloo", "nccl", "mpi"),
        default=[BACKEND],
        help=f"the backends to time, each in a table of its own (default: {BACKEND})",
    )


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if any element was wrong."""
    if options.minbytes > options.maxbytes:
        raise SystemExit(f"--minbytes {options.minbytes} is larger than --maxbytes {options.maxbytes}")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda needs a GPU, and torch sees none")
    if options.device == "cpu" and "nccl" in options.backend:
        raise SystemExit("--backend nccl needs --device cuda")

    if "mpi" in options.backend:
        _check_mpi(options)

    return run_on_ranks(_run_rank, options, add_arguments)


def _check_mpi(options: argparse.Namespace) -> None:
    if (options.collective, options.device) != ("all_reduce", "cpu") or options.datatype.endswith("16"):
        raise SystemExit("--backend mpi times only all_reduce, on the CPU, of 32-bit and 64-bit types")
    job = find_job(os.environ)
    if job is None or job.launcher != "mpirun" or not importlib.util.find_spec("mpi4py"):
        raise SystemExit("--backend mpi needs mpi4py, and ranks that mpirun started")


def _run_rank(job: Job, options: argparse.Namespace) -> bool:
    if options.device == "cuda":
        torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
    store = join(job)
    wrong = 0
    for number, backend in enumerate(options.backend):
        with default_group("gloo" if backend == "mpi" else backend, job, dist.PrefixStore(str(number), store)):
            wrong += _print_table(options, backend)
    return wrong == 0


def _print_table(options: argparse.Namespace, backend: str) -> int:
    rank, size = dist.get_rank(), dist.get_world_size()
    prepare, bus_factor = _COLLECTIVES[options.collective]
    if backend == "mpi":
        prepare = _all_reduce_with_mpi
    dtype = getattr(torch, options.datatype)

    show(f"# {options.collective} on {size} {options.device} ranks, backend {backend}")
    show("#" + _ROW.format("size", "count", "type", "time", "algbw", "busbw", "#wrong")[1:])
    show("#" + _ROW.format("(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "")[1:].rstrip())
    all_wrong = 0
    for requested in _sizes(options):
        count = requested // dtype.itemsize // size * size
        trial = prepare([_pattern(sender, count, dtype, options.device) for sender in range(size)], rank)
        trial.run()
        wrong = over_ranks(int((trial.output != trial.expected).sum()), dist.ReduceOp.SUM, options.device)
        seconds = over_ranks(_seconds_per_call(trial, options), dist.ReduceOp.MAX, options.device)

        nbytes = count * dtype.itemsize
        bandwidth = nbytes / seconds / 1e9
        figures = (f"{figure:.2f}" for figure in (seconds * 1e6, bandwidth, bandwidth * bus_factor(size)))
        show(_ROW.format(nbytes, count, options.datatype, *figures, int(wrong)))
        all_wrong += int(wrong)
    return all_wrong


def _seconds_per_call(trial: _Trial, options: argparse.Namespace) -> float:
    """The median on the CPU. On a GPU it is the mean, since waiting after each call would time the wait."""
    for _ in range(options.warmup_iters):
        trial.run()
    dist.barrier()
    times = [time.perf_counter()]
    for _ in range(options.iters):
        trial.run()
        times.append(time.perf_counter())
    if options.device == "cuda":
        torch.cuda.synchronize()
        return (time.perf_counter() - times[0]) / options.iters
    return statistics.median(end - start for start, end in itertools.pairwise(times))


def _pattern(rank: int, count: int, dtype: torch.dtype, device: str) -> Tensor:
    """Small integers of both signs, so that sums are exact in any order, in bfloat16 too."""
    index = torch.arange(count, device=device)
    return ((index + index // 1021 + 7 * rank) % 31 - 15).to(dtype)


def _part(inputs: list[Tensor], rank: int, part: int) -> Tensor:
    return inputs[rank].tensor_split(len(inputs))[part]


def _sum(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).sum(0, dtype=tensors[0].dtype)


def _sizes(options: argparse.Namespace) -> Iterator[int]:
    size = options.minbytes
    while size <= options.maxbytes:
        yield size
        size = size + options.stepbytes if options.stepbytes else size * options.stepfactor


def _size(text: str) -> int:
    match = re.fullmatch(r"0*([1-9][0-9]*)([KMG]?)", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive size such as 8, 4K, 16M or 1G")
    return int(match[1]) * _SIZE_UNITS[match[2]]


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse

"""Runs a benchmark on several ranks: a launcher's if there is one, else its own."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from meshfuse.collectives import register
from meshfuse.collectives.launch import Job, find_job

#: Returns whether everything was right, and the same on all ranks.
RankMain = Callable[[Job, argparse.Namespace], bool]


def run_on_ranks(
    main: RankMain, options: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> int:
    """The exit status."""
    if job := find_job(os.environ):
        return int(not main(job, options))

    # Only the benchmark's own flags go to the ranks, since the namespace may hold things that cannot be pickled.
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    flags = argparse.Namespace(**{name: getattr(options, name) for name in vars(parser.parse_args([]))})
    with tempfile.TemporaryDirectory(prefix="meshfuse-bench-") as folder:
        try:
            torch.multiprocessing.spawn(_run_own_rank, (main, f"file://{folder}/store", flags), nprocs=options.ranks)
        except torch.multiprocessing.ProcessExitedException as exited:
            if exited.exit_code != 1:
                raise
            return 1
    return 0


def _run_own_rank(rank: int, main: RankMain, url: str, options: argparse.Namespace) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if options.ranks <= len(cores):
        os.sched_setaffinity(0, cores[rank :: options.ranks])  # or the scheduler may leave two ranks on one core
    if not main(Job("meshfuse bench", rank, options.ranks, rank, url), options):
        raise SystemExit(1)


def join(job: Job) -> dist.Store:
    """Each rank computes on one thread."""
    torch.set_num_threads(1)
    register()
    store, _, _ = next(dist.rendezvous(job.url, job.rank, job.size))
    return store


@contextlib.contextmanager
def default_group(backend: str, job: Job, store: dist.Store) -> Iterator[None]:
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size)
    yield
    dist.barrier()
    dist.destroy_process_group()


def over_ranks(value: float, op: dist.ReduceOp.RedOpType, device: str = "cpu") -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, op)
    return tensor.item()


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)

"""This process's place in the job."""

import functools
import os

import torch
import torch.distributed as dist

from meshfuse.collectives import launch

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


class Communicator:
    """Stands for torch's default process group.

    The job is joined only once something must be sent, so a script may still call `init_process_group` itself.
    """

    @staticmethod
    @functools.cache
    def instance() -> "Communicator":
        communicator = Communicator()
        if torch.cuda.is_available() and not dist.is_initialized() and launch.find_job(os.environ):
            torch.cuda.set_device(communicator.local_rank() % torch.cuda.device_count())
        return communicator

    def size(self) -> int:
        if dist.is_initialized():
            return dist.get_world_size()
        job = launch.find_job(os.environ)
        return job.size if job else 1

    def rank(self) -> int:
        if dist.is_initialized():
            return dist.get_rank()
        job = launch.find_job(os.environ)
        return job.rank if job else 0

    def local_size(self) -> int:
        return next((int(os.environ[name]) for name in _LOCAL_SIZE_VARIABLES if name in os.environ), self.size())

    def local_rank(self) -> int:
        job = launch.find_job(os.environ)
        return job.local_rank if job else self.rank()

    def barrier(self) -> None:
        join_job()
        dist.barrier()


def join_job() -> None:
    if dist.is_initialized():
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if value := os.environ.get(f"NVFUSER_{name}"):
            os.environ.setdefault(name, value)
    launch.init()

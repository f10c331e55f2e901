"""Joining the job that torchrun, mpirun or srun started."""

import functools
import os
import re
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshfuse.collectives import BACKEND, register
from meshfuse.errors import CollectiveError
from meshfuse.support.log import logger

Environment = Mapping[str, str]

_DEFAULT_PORT = 29500
# Ports from here to 29,999 lie below the range that Linux gives to outgoing connections.
_FIRST_DERIVED_PORT = 20000


@dataclass(frozen=True)
class Job:
    """This process's place among the ranks, and where they meet."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    url: str


def init() -> DeviceMesh:
    """Join the job that started this process, or make a world of one. Returns a 1-D mesh of all ranks."""
    if not dist.is_initialized():
        register()
        _join(find_job(os.environ))
    on_gpus = torch.cuda.is_available() and "cuda:" in dist.get_backend_config() and dist.get_backend() != "gloo"
    return init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))


def find_job(env: Environment) -> Job | None:
    # Innermost launcher first, since it inherits the variables of the one that started it.
    return _torchrun(env) or _open_mpi(env) or _mpich(env) or _srun(env)


def _join(job: Job | None) -> None:
    if job is None:
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
    store = _store_of(job, _chosen_address(os.environ))
    dist.init_process_group(BACKEND, store=store, rank=job.rank, world_size=job.size)
    logger.info("joined %d ranks started by %s, through %s", job.size, job.launcher, job.url)
    if job.launcher == "mpirun" and len(os.sched_getaffinity(0)) == 1 and os.cpu_count() != 1:
        logger.warning("mpirun bound this rank to one core, which starves threaded kernels; pass --bind-to none")


@functools.cache
def _store_of(job: Job, address: str | None) -> dist.Store:
    """The same store for every join. A new one could find the old one's file or server just before it goes.

    `address` is where "env://" points.
    """
    store, _, _ = next(dist.rendezvous(job.url, job.rank, job.size, timeout=dist.default_pg_timeout))
    store.set_timeout(dist.default_pg_timeout)
    return dist.PrefixStore(BACKEND, store)


def _torchrun(env: Environment) -> Job | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    rank, size = _place(env, "RANK", "WORLD_SIZE")
    local_rank = _number(env, "LOCAL_RANK") if "LOCAL_RANK" in env else rank
    return Job("torchrun", rank, size, local_rank, "env://")


def _open_mpi(env: Environment) -> Job | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size = _place(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    url = _chosen_address(env)
    if url is None:
        _require_one_machine(size, _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE"))
        # mpirun removes this folder however the job ends.
        url = _file_url(Path(env["PMIX_SERVER_TMPDIR"]), env["PMIX_NAMESPACE"])
    return Job("mpirun", rank, size, _number(env, "OMPI_COMM_WORLD_LOCAL_RANK"), url)


def _mpich(env: Environment) -> Job | None:
    if "PMI_RANK" not in env or "MPI_LOCALRANKID" not in env:
        return None
    rank, size = _place(env, "PMI_RANK", "PMI_SIZE")
    url = _chosen_address(env)
    if url is None:
        _require_one_machine(size, _number(env, "MPI_LOCALNRANKS"))
        url = _file_url(_private_folder(), _mpich_launcher())
    return Job("mpirun", rank, size, _number(env, "MPI_LOCALRANKID"), url)


def _mpich_launcher() -> str:
    """The number and start time of the process that started this machine's ranks, since MPICH names no job.

    Wrappers such as scripts and `uv run` may lie in between. They were started with a rank's variables, and it was not.
    """
    process = os.getppid()
    while process:
        folder = Path(f"/proc/{process}")
        fields = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
        parent, start_time = fields[1], fields[19]
        try:
            variables = (folder / "environ").read_bytes().split(b"\0")
        except PermissionError:  # another user's process is no wrapper of ours
            variables = []
        if not any(variable.startswith(b"MPI_LOCALRANKID=") for variable in variables):
            return f"{process}.{start_time}"
        process = int(parent)
    raise CollectiveError("mpirun is outside this rank's container, so the ranks cannot meet: set MASTER_ADDR")


def _srun(env: Environment) -> Job | None:
    # A batch script has SLURM_PROCID too; only a task started by srun has the step's variables.
    if "SLURM_PROCID" not in env or "SLURM_STEP_NUM_TASKS" not in env:
        return None
    rank, size = _place(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    key = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}"
    url = _chosen_address(env)
    if url is None and _number(env, "SLURM_STEP_NUM_NODES") == 1:
        url = _file_url(_private_folder(), key)
    elif url is None:
        port = env.get("MASTER_PORT") or _FIRST_DERIVED_PORT + zlib.crc32(key.encode()) % 10000
        url = f"tcp://{_first_host(env['SLURM_STEP_NODELIST'])}:{port}"
    return Job("srun", rank, size, _number(env, "SLURM_LOCALID"), url)


def _number(env: Environment, variable: str) -> int:
    value = env.get(variable)
    if value is None or not value.isdecimal():
        raise CollectiveError(f"the launcher should have set {variable} to a whole number, but it is {value!r}")
    return int(value)


def _place(env: Environment, rank_variable: str, size_variable: str) -> tuple[int, int]:
    rank, size = _number(env, rank_variable), _number(env, size_variable)
    if rank >= size:
        raise CollectiveError(f"{rank_variable}={rank} must be less than {size_variable}={size}")
    return rank, size


def _chosen_address(env: Environment) -> str | None:
    host = env.get("MASTER_ADDR")
    if not host:
        return None
    is_ipv6 = ":" in host
    return f"tcp://{f'[{host}]' if is_ipv6 else host}:{env.get('MASTER_PORT') or _DEFAULT_PORT}"


def _require_one_machine(size: int, local_size: int) -> None:
    if local_size != size:
        raise CollectiveError(
            "this job spans several machines, and mpirun does not say where rank 0 is: "
            "set MASTER_ADDR to its host on every rank, for example with `mpirun -x MASTER_ADDR=host`"
        )


def _first_host(node_list: str) -> str:
    """`gpu[07-09,12],login1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _file_url(folder: Path, job_key: str) -> str:
    return f"file://{folder}/meshfuse-{job_key.encode().hex()}"


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"meshfuse-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise CollectiveError(f"ranks meet in {folder}, but it is not private to this user; set MASTER_ADDR or TMPDIR")
    return folder

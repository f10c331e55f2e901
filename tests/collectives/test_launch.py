import importlib.util
import os
import re
import shutil
import tempfile
from pathlib import Path

import manual
import pytest
import torch.distributed as dist
from collectives.launchers import LAUNCHERS, run_python
from ranks import on_ranks

import meshfuse
from meshfuse.collectives.direct import transport_for
from meshfuse.collectives.launch import Job, find_job
from meshfuse.errors import CollectiveError

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-09,12],login1",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_manuals_example_runs_and_joins_again(name):
    size, launcher = LAUNCHERS[name]
    if name == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    example = "\n".join(manual.examples("collectives.md"))
    checks = "assert meshfuse.init() == mesh and dist.get_backend() == 'meshfuse'\n"
    leave = "dist.barrier(); dist.destroy_process_group(); del mesh\n"
    assert run_python((example + checks + leave) * 2, launcher).count(f"[{size}.0, {size}.0]") == 2 * size


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_the_benchmark_uses_a_launchers_ranks():
    peers = ["mpi"] if importlib.util.find_spec("mpi4py") else []
    command = ["bench", "collectives", "-b", "1K", "-e", "1K", "-n", "1", "--backend", "meshfuse", *peers]
    output = run_python(f"from meshfuse.cli import main; raise SystemExit(main({command}))", LAUNCHERS["mpirun"][1])
    assert re.findall(r"on 3 cpu ranks, backend (\w+)", output) == ["meshfuse", *peers]


def test_a_process_may_exit_with_a_collective_and_a_recv_pending():
    source = """
import time, torch, torch.distributed as dist, meshfuse
meshfuse.init()
idle, pending = dist.new_group(), dist.new_group()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(2), group=pending, async_op=True)
    dist.irecv(torch.ones(2), 1, pending)
else:
    try:
        dist.barrier(idle)
    except meshfuse.CollectiveError as error:
        print(error)
"""
    assert "rank 0 left the group" in run_python(source, LAUNCHERS["torchrun"][1])


def test_mpich_ranks_meet_through_wrappers(monkeypatch, tmp_path):
    source = """
import torch, torch.distributed as dist, meshfuse
x = torch.ones(1, device=meshfuse.init().device_type)
dist.all_reduce(x)
print(x.item())
"""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # As mpirun would, a shell starts the ranks. Rank 1 is behind two more shells.
    mpirun = """
place() { echo PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_RANK=$1 MPI_LOCALRANKID=$1; }
wrapper='"$@"; exit'
env $(place 0) "$@" &
env $(place 1) sh -c "$wrapper" - sh -c "$wrapper" - "$@" && wait $!
"""
    assert run_python(source, ["sh", "-c", mpirun, "-"]).count("2.0") == 2


@on_ranks(most=2, backends=["meshfuse"])
def test_python_need_not_have_memfd_create(world, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert transport_for(dist.new_group(), world.device) is not None
    dist.barrier()


def test_registering_loads_no_compiler():
    source = "import sys, meshfuse; print([name for name in ('llvmlite', 'torch._dynamo') if name in sys.modules])"
    assert run_python(source) == "[]\n"


@on_ranks(most=2)
def test_init_keeps_a_group_that_already_exists(world):
    mesh = meshfuse.init()
    assert (mesh.size(), mesh.get_local_rank(), dist.get_backend()) == (2, world.rank, "gloo")


def test_the_innermost_launcher_wins():
    assert find_job(SRUN | OPEN_MPI | TORCHRUN) == Job("torchrun", 3, 4, 1, "env://")
    assert find_job(SRUN | OPEN_MPI | {"MASTER_ADDR": "head"}) == Job("mpirun", 2, 4, 0, "tcp://head:29500")


def test_a_batch_script_is_no_job():
    assert find_job({"SLURM_PROCID": "0", "SLURM_JOB_ID": "77"}) is None


def test_srun_meets_on_the_first_host_at_a_port_of_the_steps_own():
    job, next_step = find_job(SRUN), find_job(SRUN | {"SLURM_STEP_ID": "1"})
    assert (job.rank, job.size, job.local_rank) == (5, 8, 1)
    assert re.fullmatch(r"tcp://gpu07:2\d{4}", job.url)
    assert job.url != next_step.url
    assert find_job(SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]", "MASTER_PORT": "5"}).url == "tcp://a:5"


@pytest.mark.parametrize("environment", [MPICH, SRUN | {"SLURM_STEP_NUM_NODES": "1"}], ids=["mpich", "srun"])
def test_ranks_on_one_machine_meet_in_a_private_folder(environment, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = Path(find_job(environment).url.removeprefix("file://")).parent
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)

    folder.chmod(0o777)
    with pytest.raises(CollectiveError, match="not private"):
        find_job(environment)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (OPEN_MPI, "set MASTER_ADDR"),
        (TORCHRUN | {"RANK": "4"}, "RANK=4 must be less than WORLD_SIZE=4"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "WORLD_SIZE to a whole number, but it is 'two'"),
    ],
)
def test_a_bad_environment_is_named(environment, message):
    with pytest.raises(CollectiveError, match=message):
        find_job(environment)

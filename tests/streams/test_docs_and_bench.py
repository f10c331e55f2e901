import manual
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from streams.helpers import loops, outline
from torch.distributed.tensor import DTensor

from meshfuse.bench import parallel, parallel_steps


@on_ranks(2, 2, backends=["meshfuse"], devices=["cpu", "cuda"])
def test_the_manuals_examples_run(world, programs):
    manual.run("streams.md")
    outlines = [outline(loop) for program in programs for loop in loops(program)]
    assert ["mm", "kernel", "mm", "start all_reduce", "wait"] in outlines


@pytest.mark.slow
@on_ranks(2, 2, backends=["meshfuse"])
def test_the_benchmarks_decode_step_fuses_every_all_reduce(world, programs):
    workload = parallel_steps.decode(dict.fromkeys(["Gloo", "SHM"], world.mesh()))
    logits = workload.steps["jit, SHM"]()
    assert isinstance(logits, DTensor)
    torch.testing.assert_close(logits.full_tensor(), workload.reference())
    assert [word for word in outline(programs[0]) if "all_" in word or word == "show"] == ["show"] * 8


@on_ranks(2, 2)
def test_the_benchmark_reports_a_result_that_is_wrong_on_any_rank(world, capsys):
    steps = {"right": lambda: torch.ones(2), "wrong": lambda: torch.ones(2) + dist.get_rank()}
    assert parallel._print_rows(parallel_steps.Workload(steps["right"], steps), samples=1) == [0, 1]
    assert len(capsys.readouterr().out.splitlines()) == (2 if world.rank == 0 else 0)

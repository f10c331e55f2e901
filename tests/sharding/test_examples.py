"""The examples, and the code in the manual."""

import runpy
from pathlib import Path

import manual
import pytest
import torch
from ranks import on_ranks
from torch.distributed.tensor import DTensor

ROOT = Path(__file__).parents[2]


def train_llama(mesh, job="tensor"):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "llama.py"))
    losses, expected = example["compare"](mesh, 3, example["JOBS"][job])
    if job == "pipeline" and mesh.get_rank() == 0:
        assert losses == [[]] * 3
        return
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
    assert losses[-1] < 0.95 * losses[0]


@on_ranks(most=2, backends=["meshfuse"], devices=["cpu", "cuda"], seconds=300)
def test_llama_trains_on_two_ranks(world):
    train_llama(world.mesh(1, 2))


@pytest.mark.gpu
@on_ranks(most=2, devices=["cuda"], seconds=300)
@pytest.mark.parametrize("job", ["fully-sharded", "context", "experts", "pipeline"])
def test_each_job_on_a_gpu(world, job):
    train_llama(world.mesh(1, 2), job)


@pytest.mark.slow
@on_ranks(least=4, most=4, seconds=300)
def test_llama_trains_on_a_square_mesh(world):
    train_llama(world.mesh(2, 2))


SCRIPTS_FOR_RANKS = [
    pytest.param(page, script, id=page)
    for page in manual.PAGES
    for script in manual.scripts(page)
    if page not in manual.OWN_TESTS and any(map(manual.joins_a_job, script))
]


@on_ranks(most=2)
@pytest.mark.parametrize(("page", "script"), SCRIPTS_FOR_RANKS)
def test_the_manual(world, page, script):
    names = manual.run(page, script)
    assert any(value.device_mesh.size() == world.size for value in names.values() if isinstance(value, DTensor))

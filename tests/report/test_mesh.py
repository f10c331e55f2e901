"""`explain` never communicates, so one process can stand for any rank of any world."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshfuse

KIB = 1024


@contextlib.contextmanager
def pretending(rank, *shape):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=torch.Size(shape).numel())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def piece(mesh, shape, *placements):
    return DTensor.from_local(torch.randn(shape), mesh, placements)


def test_a_streamed_collective(tmp_path):
    def mlp(x, up, down):
        x = meshfuse.stream(x, dim=0, chunks=4)
        return (F.gelu(x @ up) @ down).sin()

    with pretending(3, 2, 2) as mesh:
        x = piece(mesh, (256, 64), Shard(0), Replicate())
        up, down = piece(mesh, (64, 128), Replicate(), Shard(1)), piece(mesh, (128, 64), Replicate(), Shard(0))
        report = meshfuse.explain(lambda *args: meshfuse.shard(mlp(*args), mesh, x.placements), x, up, down)

    [collective] = report.collectives
    assert (collective.kind, collective.team, collective.nbytes) == ("all_reduce", (2, 3), 16 * KIB)
    assert "Collectives carry 64.0 KiB" in str(report)
    assert "carries: 16.0 KiB a chunk among ranks 2, 3\n     stream: runs for each of 4 chunks" in str(report)
    assert [[boundary.step for boundary in step.boundaries] for step in report.steps] == [[], [1], [2], [3], [4]]
    assert [(kernel.nbytes, kernel.eager_nbytes) for kernel in report.kernels] == [(256 * KIB,) * 2, (128 * KIB,) * 2]

    report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "as rank 3 sees it" in page and page.count("<em>4 chunks</em>") == 5


def test_an_op_with_no_sharding_rule_is_named():
    with pretending(1, 4) as mesh:
        report = meshfuse.explain(lambda x: x.mode(0).values, piece(mesh, (8, 32), Shard(0)))
    assert "carries: 4.0 KiB among ranks 0, 1, 2, 3\n     because: aten.mode.default has no sharding" in str(report)


def test_a_large_team_is_abridged(tmp_path):
    with pretending(70, 512) as mesh:
        report = meshfuse.explain(lambda x: x.sum(), piece(mesh, (8, 32), Shard(0)))
    assert "4 B among ranks 0, 1, 2, ..., 511 (512 in all)" in str(report)
    report.save_html(tmp_path / "report.html")
    assert ">70</text>" in (tmp_path / "report.html").read_text()


def test_a_transfer_between_meshes_has_a_root(tmp_path):
    with pretending(0, 4):
        source, others = DeviceMesh("cpu", [0]), DeviceMesh("cpu", [1, 2, 3])
        x = piece(source, (6, 32), Replicate())
        report = meshfuse.explain(lambda x: meshfuse.shard(x.sin(), others, [Shard(0)]), x)
    [scatter] = report.collectives
    assert (scatter.kind, sorted(scatter.team)) == ("scatter", [0, 1, 2, 3])
    assert f"768 B among ranks {', '.join(map(str, scatter.team))}; the root is 0" in str(report)
    report.save_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('<circle class="root"') == 1

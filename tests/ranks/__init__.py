"""Tests that run on several ranks, each a real process.

    from ranks import on_ranks

    @on_ranks(least=2, most=4, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
    def test_sum(world):
        x = torch.ones(3, device=world.device)
        dist.all_reduce(x)
        assert x.tolist() == [world.size] * 3

The body runs on every rank, with a new default group. Parameters, marks and fixtures work as usual, and each rank
has its own fixtures. Run it with `pytest`, `torchrun --nproc-per-node 4 -m pytest` or `mpirun -n 4 pytest`.

    world.py       what a test declares, and the `world` fixture
    controller.py  in the pytest that you started: hands a test to the ranks and judges what they report
    worker.py      a rank: a second pytest that runs one test at a time on request
"""

from ranks.world import World, on_ranks

__all__ = ["World", "on_ranks"]

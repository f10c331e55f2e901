import argparse

import pytest
import torch.distributed as dist
from collectives.helpers import on_our_ranks

from meshfuse.bench import collectives as bench


def options(command):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return parser.parse_args(command.split())


def rows(output):
    return [line.split() for line in output.splitlines() if not line.startswith("#")]


def test_it_starts_its_own_ranks_and_prints_a_table_for_each_backend(capfd):
    assert bench.run(options("-b 1K -e 16k -f 4 -n 2 -d half --backend meshfuse gloo")) == 0
    table = rows(capfd.readouterr().out)
    expected = [[str(size), str(size // 2), "float16", "0"] for size in (1024, 4096, 16384)]
    assert [[*row[:3], row[6]] for row in table] == expected * 2


@on_our_ranks(3, 3)
def test_every_collective_is_right_and_has_its_bus_factor(world, capsys):
    factors = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1}
    for name in bench._COLLECTIVES:
        assert bench._print_table(options(f"{name} -b 12 -e 1M -i 600000 -n 2 -d bfloat16"), "meshfuse") == 0
        if world.rank == 0:
            size, _, _, time, algorithm, bus, _ = rows(capsys.readouterr().out)[-1]
            assert float(algorithm) == pytest.approx(int(size) / float(time) / 1000, abs=0.02)
            assert float(bus) == pytest.approx(float(algorithm) * factors.get(name, 2 / 3), abs=0.02)


@on_our_ranks(most=2)
def test_wrong_elements_are_counted(world, monkeypatch):
    broadcast = dist.broadcast

    def lossy_broadcast(tensor, root):
        broadcast(tensor, root)
        tensor[-1] += world.rank

    monkeypatch.setattr(dist, "broadcast", lossy_broadcast)
    assert bench._print_table(options("broadcast -b 1K -e 2K -n 1"), "meshfuse") == 2


def test_mpi_is_a_peer_only_under_mpirun(monkeypatch):
    monkeypatch.setattr(bench, "find_job", lambda environment: None)
    with pytest.raises(SystemExit, match="ranks that mpirun started"):
        bench.run(options("--backend mpi"))
    with pytest.raises(SystemExit, match="only all_reduce"):
        bench.run(options("broadcast --backend mpi"))


@pytest.mark.parametrize("flags", ["-b 0", "-e 4X", "-f 1", "-n 0", "-d string", "-f 4 -i 8"])
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        options(flags)
    assert f"error: argument {flags.split()[-2]}" in capsys.readouterr().err

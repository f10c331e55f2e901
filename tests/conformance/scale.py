"""Programs that grow: `PYTHONPATH=tests python -m conformance.scale` prints the work that each takes to compile.

Work is counted in Python calls from the traced graph onwards, which does not depend on what else the machine is doing.
"""

import cProfile
import pstats
from unittest import mock

import torch

import meshfuse
from meshfuse.frontend.calling.compiled_graph import CompiledGraph


def chain(length):
    def function(x, y):
        for _ in range(length // 4):
            x = (x * y + 1).abs() - y
        return x

    return function, (torch.rand(100), torch.rand(100))


def wide_cat(count):
    return lambda *pieces: torch.cat(pieces, 1) + 1, [torch.rand(3, 1 + number % 5) for number in range(count)]


def nested_cats(depth):
    def function(x):
        for level in range(depth):
            cut = 1 + 7 * level % 60
            x = torch.cat([x[cut:], x[:cut] + 1]) + x
        return x

    return function, (torch.rand(64),)


FULL_SIZES = {chain: 20_000, wide_cat: 1000, nested_cats: 30}


def calls_to_compile(program, size):
    """The result is checked against eager's too."""
    function, args = program(size)
    profile, compile_graph = cProfile.Profile(), CompiledGraph.__init__
    with mock.patch.object(CompiledGraph, "__init__", lambda *a, **k: profile.runcall(compile_graph, *a, **k)):
        assert torch.equal(meshfuse.jit(function)(*args), function(*args))
    return pstats.Stats(profile).total_calls


if __name__ == "__main__":
    for program, size in FULL_SIZES.items():
        half, full = calls_to_compile(program, size // 2), calls_to_compile(program, size)
        print(f"{program.__name__}: {full:,} calls at size {size:,}, which is {full / half:.2f} times those at half")

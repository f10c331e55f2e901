import pytest
import torch

import meshfuse
from meshfuse.frontend.calling import compiled_graph


@pytest.fixture(autouse=True)
def fresh_state(tmp_path, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def programs(monkeypatch):
    """Every program that the front end has compiled so far, each with a count of its `runs`."""
    compiled, compile_graph = [], compiled_graph.compile_graph

    def counting(*args, **options):
        program = compile_graph(*args, **options)
        compiled.append(_Counted(program))
        return compiled[-1]

    monkeypatch.setattr(compiled_graph, "compile_graph", counting)
    return compiled


class _Counted:
    def __init__(self, program):
        vars(self).update(program=program, runs=0)

    def run(self, args):
        vars(self)["runs"] += 1
        return self.program.run(args)

    def __getattr__(self, name):
        return getattr(self.program, name)

    def __setattr__(self, name, value):
        vars(self)[name] = value
        setattr(self.program, name, value)

    def __reduce__(self):
        return _same, (self.program,)


def _same(program):
    return program


@pytest.fixture(params=["jit", "torch.compile"])
def compiler(request):
    """Each of the two ways in."""
    if request.param == "jit":
        return meshfuse.jit
    return lambda function, **options: torch.compile(function, backend=meshfuse.backend, fullgraph=True, **options)

import pytest

from meshfuse.frontend.mesh import checksums
from meshfuse.pipeline import compile_graph
from meshfuse.program import Program


@pytest.fixture
def programs(monkeypatch):
    """Every program that the test compiles, in order, but for the checksums by which ranks compare their arguments."""
    compiled, construct = [], Program.__init__

    def recording(program, *args, **kwargs):
        construct(program, *args, **kwargs)
        compiled.append(program)

    def unrecorded(*args):
        compile_graph(*args)
        return compiled.pop()

    monkeypatch.setattr(checksums, "compile_graph", unrecorded)
    monkeypatch.setattr(Program, "__init__", recording)
    return compiled

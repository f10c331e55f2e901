import pytest

from meshfuse.program import Program


@pytest.fixture
def programs(monkeypatch):
    """Every program that the test compiles, in order."""
    compiled, construct = [], Program.__init__

    def recording(program, *args, **kwargs):
        construct(program, *args, **kwargs)
        compiled.append(program)

    monkeypatch.setattr(Program, "__init__", recording)
    return compiled

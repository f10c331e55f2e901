"""A fault is planted in the compiler, and the advice in the error is followed."""

import re
import runpy
import tempfile

import pytest
import torch
from torch.testing import assert_close

import meshfuse
from meshfuse.errors import InternalError
from meshfuse.frontend import repro
from meshfuse.frontend.calling import compiled_graph
from meshfuse.frontend.jit import graphs
from meshfuse.graph.ir import Origin


@pytest.fixture(autouse=True)
def scripts_go_to_a_test_folder(tmp_path, monkeypatch):
    folder = tmp_path / "it's a folder"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))


@pytest.fixture
def plant(monkeypatch):
    """Make lowering fail on graphs that contain `op`."""

    def plant(op, error):
        to_graph = compiled_graph.to_graph

        def faulty(module):
            if any(node.target is op for node in module.graph.nodes):
                raise error
            return to_graph(module)

        for user in (compiled_graph, repro):
            monkeypatch.setattr(user, "to_graph", faulty)

    return plant


def script_named_in(error):
    return re.search(r"without your model or its weights: (.*\.py)", str(error))[1]


def wave(x):
    return x.sin() * torch.tensor([2.0, float("inf")])


def test_a_slip_of_ours_while_tracing_is_not_hidden_by_running_in_python(monkeypatch):
    monkeypatch.setattr(graphs, "current_recording", lambda: None)
    with pytest.raises(InternalError, match="while it traced this call: AssertionError"):
        meshfuse.jit(wave)(torch.ones(3, 2))


def test_the_advice_works(compiler, plant, monkeypatch):
    plant(torch.ops.aten.sin.default, KeyError("planted"))
    compiled, x = compiler(wave), torch.ones(3, 2)
    with pytest.raises(Exception, match="This is a bug in meshfuse") as caught:
        compiled(x)
    for part in (__file__, "return x.sin() *", "KeyError: 'planted'", "MESHFUSE_DISABLE=1", "Please report"):
        assert part in str(caught.value)

    with pytest.raises(KeyError, match="planted"):
        runpy.run_path(script_named_in(caught.value))
    with meshfuse.disabled():
        assert_close(compiled(x), wave(x))
    monkeypatch.setenv("MESHFUSE_DISABLE", "1")
    assert_close(compiled(x), wave(x))


def test_a_fault_in_the_backward_waits_until_it_is_needed(compiler, plant):
    plant(torch.ops.aten.cos.default, AssertionError("planted"))
    x = torch.ones(3, 2, requires_grad=True)
    result = compiler(lambda x: x.sin())(x)
    assert_close(result, x.sin())
    with pytest.raises(meshfuse.InternalError, match=r"(?s)test_bugs.py:\d+: result = compiler.*planted") as caught:
        result.sum().backward()
    with pytest.raises(AssertionError, match="planted"):
        runpy.run_path(script_named_in(caught.value))


def test_the_line_that_the_compiler_blames_is_shown(plant):
    error = ValueError("planted")
    error.origin = Origin("model.py", 12, "y = f(x)")
    plant(torch.ops.aten.sin.default, error)
    with pytest.raises(meshfuse.InternalError, match=r"model.py:12: y = f\(x\)"):
        meshfuse.jit(wave)(torch.ones(2))


def test_a_fault_while_running_saves_a_script_with_symbolic_sizes(programs, monkeypatch):
    def function(x):
        return torch.cat([wave(x), x]).flatten()

    torch.compile(function, backend=meshfuse.backend, dynamic=True)(torch.ones(5, 2))
    with pytest.raises(meshfuse.InternalError, match="planted") as caught:
        programs[0].on_bug(RuntimeError("planted"))

    results, replay = [], repro.replay
    monkeypatch.setattr(repro, "replay", lambda *args: results.append((args[2], replay(*args))))
    runpy.run_path(script_named_in(caught.value))
    [(sizes, [result])] = results
    assert 5 in sizes.values()
    assert_close(result, function(torch.zeros(5, 2)), equal_nan=True)

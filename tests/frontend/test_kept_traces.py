"""A later process loads the traces of a jitted function, and calls of those mean what the plain calls mean."""

import logging

import pytest
import torch
from kept_traces import new_program, traced_frames
from torch import nn
from torch.testing import assert_close

from meshfuse import jit
from meshfuse.frontend.calling import graph_key
from meshfuse.support import cache

pytestmark = pytest.mark.keeps_traces
ON_A_GPU = [pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in (None, "reduce-overhead")]


@pytest.fixture
def start(tmp_path):
    """Runs a program's `run(jit)` as a new process would, compares it with eager, and returns how much was traced."""

    def start(source):
        with new_program(tmp_path, source) as program:
            expected = program.run(lambda function, **_: function)
        with new_program(tmp_path, source) as program, traced_frames() as traced:
            assert_close(program.run(jit), expected)
        return len(traced)

    return start


TRAINING = """
    def run(jit):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to("{device}")
        compiled = jit(model, mode={mode!r})
        for _ in range(3):
            compiled(torch.randn(2, 4, device="{device}")).sum().backward()
        return model[0].weight.grad
"""
WHOLE_STEP = """
    def run(jit):
        model = nn.Linear(4, 4, bias=False, device="{device}")
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            loss = model(x).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step = jit(step, mode={mode!r})
        losses = [step(torch.randn(2, 4, device="{device}")).detach().clone() for _ in range(3)]
        return losses, model.weight, optimizer.state[model.weight]["exp_avg"]
"""


@pytest.mark.parametrize("source", [TRAINING, WHOLE_STEP], ids=["backward", "whole step"])
@pytest.mark.parametrize("device, mode", [("cpu", None), *ON_A_GPU])
def test_training_starts_warm(start, source, device, mode):
    source = source.format(device=device, mode=mode)
    assert [start(source), start(source)] == [1, 0]


def test_a_step_that_does_not_fit_leaves_no_state_in_the_optimizer(start):
    start(WHOLE_STEP.format(device="cpu", mode=None))
    frozen = WHOLE_STEP.replace("    step = jit", "    model.weight.requires_grad = False; step = jit")
    frozen = frozen.replace("losses = [", "return fails(step), len(optimizer.state); [")
    frozen += """
    def fails(step):
        try:
            step(torch.randn(2, 4))
        except RuntimeError:
            return True
    """
    assert start(frozen.format(device="cpu", mode=None))


def test_a_hook_that_only_autograd_knows_of_still_runs(start):
    source = """
    def run(jit):
        weight, calls = torch.ones(2, requires_grad=True), []
        node = torch.autograd.graph.get_gradient_edge(weight).node
        pass
        jit(lambda x: (x * x).sum().backward())(weight)
        return weight.grad, len(calls)
    """
    start(source)
    start(source.replace("pass", "node.register_hook(lambda *_: calls.append(1))"))


def test_effects_and_graph_breaks_are_replayed(start):
    source = """
    import collections
    LOG, Result = [], collections.namedtuple("Result", "last others")

    @functools.lru_cache
    def table(size):
        return torch.arange(size)

    def in_a_loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x

    def run(jit):
        state = types.SimpleNamespace(last=None)

        def function(x):
            LOG.append(x + table(3))
            with torch.no_grad():
                state.last = in_a_loop(x)
            return Result(state.last, {"ones": torch.ones(1, dtype=x.dtype)}) if LOG else None

        function = jit(function)
        return [function(torch.randn(3)) for _ in range(2)], LOG, state.last
    """
    cold = start(source)
    assert cold > 2 and start(source) == 0
    assert 0 < start(source.replace("if LOG else None", "if LOG else 0")) <= cold


def test_sizes_become_symbolic_as_they_would_by_tracing(start):
    source = """
    def run(jit):
        function = jit(lambda x, n: x * n if len(x) < 10 else x - n)
        return [function(torch.randn(size), size) for size in {}]
    """
    assert start(source.format([3, 5, 7])) == 2
    assert start(source.format([3, 6, 8])) == 0
    assert start(source.format([4, 9])) == 1  # the first call has a fixed size
    assert start(source.format([3, 20, 30, 5])) == 1


def test_a_loaded_trace_is_guarded(start):
    source = """
    SCALE = 2

    def run(jit):
        global SCALE
        model, x = nn.Identity(), torch.randn(3)
        function = jit(lambda x: model(x) * SCALE)
        results = [function(x)]
        if CHANGES:
            SCALE = 2.5
            results.append(function(x))
            SCALE = 2
            model.register_forward_hook(lambda *arguments: arguments[2] + 1)
            results.append(function(x))
        return results
    CHANGES = {}
    """
    assert [start(source.format(False)), start(source.format(True))] == [1, 2]


def test_a_trace_is_loaded_once(logged):
    _traces_of_a_start()
    torch.compiler.reset()
    compiled = jit(_scale)
    for _ in range(3):
        compiled(torch.ones(3))
    assert logged == ["loaded a trace of `_scale`"]


def test_a_loaded_trace_serves_arguments_that_overlap(start):
    source = """
    def update(x, y):
        x.add_(1)
        return torch.utils.checkpoint.checkpoint(lambda y: F.relu(y[1:]) * 2, y, use_reentrant=False)

    def run(jit):
        function, x = jit(update), torch.randn(4)
        return function(x, torch.randn(4)), function(x, x[:]), x
    """
    assert [start(source), start(source)] == [1, 0]


def _scale(x):
    return x * 2


def _traces_of_a_start(x=None):
    torch.compiler.reset()
    x = torch.ones(3) if x is None else x
    with traced_frames() as traced:
        assert_close(jit(_scale)(x), x * 2)
    return len(traced)


def test_damaged_entries_are_made_again():
    assert _traces_of_a_start() == 1
    for path, _ in cache.entries():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert [_traces_of_a_start(), _traces_of_a_start()] == [1, 0]


def test_the_key_covers_versions_and_a_dump_shows_every_stage(monkeypatch, tmp_path):
    assert [_traces_of_a_start(), _traces_of_a_start()] == [1, 0]
    monkeypatch.setattr(graph_key, "_source_digest", lambda: "edited")
    assert _traces_of_a_start() == 1
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert _traces_of_a_start() == 1
    monkeypatch.setenv("MESHFUSE_DUMP", str(tmp_path / "dump"))
    assert _traces_of_a_start() == 1


def test_the_log_names_what_has_changed(logged):
    _traces_of_a_start()
    _traces_of_a_start(torch.ones(3, 2)[:, 0])
    assert logged == ["a kept trace of `_scale` does not fit: L['args'][0] has changed"]


@pytest.fixture
def logged(monkeypatch):
    records, logger = [], logging.getLogger("meshfuse.jit")
    monkeypatch.setattr(logger, "info", lambda text, *arguments: records.append(text % arguments))
    return records


def test_no_tensor_of_the_users_is_written():
    model, x, outside = nn.Linear(64, 1), torch.randn(64), torch.randn(64)
    torch._dynamo.mark_static_address(outside, guard=True)
    model.register_buffer("shift", torch.randn(64))

    def function(x):
        return model(x + model.shift + outside)

    for expected in (1, 0):
        torch.compiler.reset()
        with traced_frames() as traced, torch.no_grad():
            assert_close(jit(function)(x), function(x))
        assert len(traced) == expected
    written = b"".join(path.read_bytes() for path, _ in cache.entries())
    for tensor in (x, outside, model.shift, model.weight):
        assert bytes(tensor.detach().flatten()[:2].view(torch.uint8).tolist()) not in written

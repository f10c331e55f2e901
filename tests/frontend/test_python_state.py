"""A jitted call reads and writes Python's state as the plain call does."""

import copy
import functools
import gc
import random
import runpy
import time
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from meshfuse import jit

pytestmark = pytest.mark.filterwarnings("error:meshfuse.jit runs part")

X = torch.ones(2)
SCALE = 1.0


def same_as_plain(programs, scenario):
    """`scenario` takes what to wrap its function in, and returns what it saw."""
    assert_close(scenario(jit), scenario(lambda function: function))
    assert any(program.runs for program in programs)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.mask, self.active = 1.0, torch.ones(2), "a"
        self.config = types.SimpleNamespace(shift=[0])
        self.adapters = nn.ModuleDict({"a": nn.Identity(), "b": nn.Tanh()})
        self.extras = nn.ParameterList([nn.Parameter(torch.ones(2), requires_grad=False)])

    def forward(self, x):
        x = self.adapters[self.active](x) * self.mask * SCALE / self.temperature
        return x + sum(self.extras) * getattr(self.extras[0], "gain", 1) + self.config.shift[0]


def test_what_the_function_reads_is_current(programs, monkeypatch):
    model, hooks = Model(), []
    compiled = jit(model)
    for change in [
        lambda: None,
        lambda: setattr(model, "temperature", 0.5),
        lambda: setattr(compiled, "temperature", 0.25),
        lambda: setattr(model, "mask", torch.zeros(2) + 3),
        lambda: setattr(model, "active", "b"),
        lambda: model.config.shift.insert(0, 7),
        lambda: model.extras.append(nn.Parameter(torch.ones(2), requires_grad=False)),
        lambda: setattr(model.extras[0], "gain", 4),
        lambda: setattr(model.extras[0], "data", torch.arange(4.0)[::2]),
        lambda: hooks.append(model.adapters["b"].register_forward_hook(lambda *_: X * 5)),
        lambda: hooks.pop().remove(),
        lambda: hooks.append(compiled.register_forward_pre_hook(lambda _, args: args[0] * 2)),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
    ]:
        change()
        runs = sum(program.runs for program in programs)
        assert_close(compiled(X), model(X))
        assert sum(program.runs for program in programs) == runs + 1


def test_a_rebound_closure_and_a_changed_default(programs):
    def scenario(compile):
        weight = torch.ones(2)

        def function(x, shift=1):
            return x * weight + shift

        compiled = compile(function)
        seen = [compiled(X)]
        weight = weight + 1
        seen.append(compiled(X))
        function.__defaults__ = (5,)
        return [*seen, compiled(X)]

    same_as_plain(programs, scenario)


def test_identity_and_types_are_eagers(programs):
    def scenario(compile):
        torch.manual_seed(0)
        model = nn.Linear(2, 2).requires_grad_(False)

        def function(x):
            decay = sum(each.sum() for each in model.parameters() if each is not model.bias)
            return x * decay * isinstance(model.weight, nn.Parameter) * isinstance(x.shape[0], int)

        return list(map(compile(function), (torch.ones(2), torch.ones(3))))

    same_as_plain(programs, scenario)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.hidden, self.steps, self.is_ready = torch.zeros(2), 0, False
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, log, features):
        if not self.is_ready:
            self.total.copy_(-x)
            self.is_ready = True
        self.steps += 1
        self.hidden = self.hidden + x
        self.total = self.total + x * self.steps
        self.auxiliary = (self.weight * 3).sum()
        log["last"] = log["last"] + 1
        features.append(x * 2)
        return self.weight * self.hidden


def test_what_the_function_writes_is_written_once_a_call(programs):
    def scenario(compile):
        model, log, lengths = Stateful(), {"last": torch.zeros(2)}, []
        compiled = compile(model)
        for _ in range(6):
            features = []
            (compiled(X, log, features).sum() + model.auxiliary).backward()
            lengths.append(len(features))
        assert {type(value) for value in (model.hidden, model.total, model.auxiliary, *features)} == {torch.Tensor}
        return model.hidden, model.steps, model.state_dict(), model.weight.grad, log, lengths

    same_as_plain(programs, scenario)
    assert len(programs) <= 4  # the counter became an argument


def test_assignment_to_data(programs):
    def scenario(compile):
        teacher, student = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))

        @compile
        def update():
            teacher.data = teacher.data * 0.5 + student.data * 0.5

        update(), update()
        return teacher

    same_as_plain(programs, scenario)


def test_a_memo_table_is_filled_once(programs):
    tables = {}

    @jit
    def project(x):
        if len(x) not in tables:
            tables[len(x)] = torch.randn(len(x))
        return x * tables[len(x)]

    for length in (2, 2, 3, 2, 3):
        assert torch.equal(project(torch.ones(length)), tables[length])


def test_a_cached_function_keeps_its_cache(programs):
    @functools.lru_cache
    def table(length):
        return torch.randn(length)

    compiled = jit(lambda x: x * table(len(x)))
    for length in (2, 2, 3, 4, 2):
        assert torch.equal(compiled(torch.ones(length)), table(length))
        assert torch.equal(compiled(torch.ones(length)), table(length).add_(0))
        table.cache_clear()
    assert programs[0].runs >= 4


def test_the_clock_and_pythons_random_numbers_are_not_constants():
    for source in (random.random, time.perf_counter_ns):
        compiled = jit(lambda x, source=source: x * source())
        assert len({compiled(torch.ones((), dtype=torch.float64)).item() for _ in range(3)}) == 3


def test_a_function_reads_its_own_globals_where_a_module_has_their_name(tmp_path, programs):
    script = tmp_path / "script.py"
    script.write_text("SCALE = 7.0\ndef scaled(x):\n    return x * SCALE\n")
    scope = {"__name__": __name__}
    exec(script.read_text(), scope)
    compiled = jit(scope["scaled"])
    assert compiled(X).tolist() == [7, 7]
    scope["SCALE"] = 8.0
    assert compiled(X).tolist() == [8, 8]
    assert jit(runpy.run_path(str(script))["scaled"])(X).tolist() == [7, 7]
    assert sum(program.runs for program in programs) == 3


@pytest.mark.parametrize(
    "make_optimizer",
    [functools.partial(torch.optim.SGD, momentum=0.9), functools.partial(torch.optim.AdamW, foreach=True)],
    ids=["SGD", "AdamW"],
)
def test_an_optimizer_follows_its_scheduler(programs, make_optimizer):
    start = nn.Linear(3, 2, bias=False)

    def scenario(compile):
        model = copy.deepcopy(start)
        optimizer = make_optimizer(model.parameters(), lr=0.1)
        scheduler, step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), compile(optimizer.step)
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.ones(3)).square().sum().backward()
            step()
            scheduler.step()
        return model.weight, list(optimizer.state.values())

    same_as_plain(programs, scenario)
    assert len(programs) <= 3  # the rate became an argument
    assert not any(program.report().fallbacks for program in programs)


def test_a_module_is_freed_with_its_jit(programs):
    model = nn.Linear(2, 2)
    compiled, weight = jit(model), weakref.ref(model.weight)
    compiled(X).sum().backward()
    del model, compiled
    gc.collect(), gc.collect()
    assert weight() is None


def test_a_hook_on_all_modules_is_seen_when_it_is_added_later(compiler):
    module, x = torch.nn.ReLU(), torch.ones(2)
    compiled = compiler(lambda x: module(x))
    compiled(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda _module, _args, result: result * 2):
        assert compiled(x).tolist() == [2.0, 2.0]

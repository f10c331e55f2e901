import collections
import copy
import dataclasses
import math
import pickle
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse import MeshfuseError, jit

Pair = collections.namedtuple("Pair", "left right")


class TripleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


triple_gradient = TripleGradient.apply


def small_model():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))


# Arguments and results


def test_pytrees_go_in_and_come_out(programs):
    def function(batch, pair, *, scale):
        total = batch["x"][0] + pair.left * scale
        return {"total": total, "rest": [Pair(pair.right + 1, None), ("text", 3)], "shape": total.shape}

    compiled = jit(function)
    for length in (2, 3, 4):
        args = {"x": [torch.randn(length)], "it's \n{odd}": None}, Pair(*torch.randn(2, length))
        got, want = compiled(*args, scale=2), function(*args, scale=2)
        assert torch.equal(got["total"], want["total"])
        assert torch.equal(got["rest"][0].left, want["rest"][0].left)
        assert (got["rest"][0].right, got["rest"][1], got["shape"]) == (None, ("text", 3), torch.Size([length]))
    assert len(programs) == 2


@pytest.mark.filterwarnings("ignore:meshfuse.jit has traced")
def test_equal_looking_constants_are_told_apart():
    compiled, x = jit(lambda x, factor: x * factor), torch.tensor([True])
    for factor in (1, 1.0, True, 0.0, -0.0, math.nan, math.nan):
        got, want = compiled(x, factor), x * factor
        assert (got.dtype, repr(got.item())) == (want.dtype, repr(want.item()))


def test_a_changed_options_object_is_noticed():
    @dataclasses.dataclass(frozen=True)
    class Options:
        scales: list

    compiled, options = jit(lambda x, options: x * options.scales[0]), Options([2])
    assert compiled(torch.ones(1), options).item() == 2
    options.scales[0] = 3
    assert compiled(torch.ones(1), options).item() == 3


@pytest.mark.filterwarnings("ignore:meshfuse.jit has traced")
def test_traces_are_keyed_on_layout_dtype_and_grad_mode():
    def function(x):
        return x * 2 + torch.ones(())

    compiled, base = jit(function), torch.randn(6, 6)
    for x in (base, base.t(), base[::2], base[:, 1:], base[:1].expand(6, 6), base[:0], base.int(), base.double()):
        assert_close(compiled(x), function(x), check_stride=x.numel() > 0)
    base.requires_grad_()
    assert compiled(base).requires_grad
    with torch.no_grad():
        assert not compiled(base).requires_grad
    with torch.inference_mode():
        assert_close(compiled(base + 1), function(base + 1))


def test_branches_on_symbolic_sizes_are_guarded(programs):
    def function(x, y):
        return x + y if x.shape[0] % 2 == 0 else x * x.shape[0]

    compiled = jit(function)
    for length in (2, 4, 5, 6, 7, 1, 0, 9):
        x, y = torch.randn(2, length, 3)
        assert torch.equal(compiled(x, y), function(x, y))
    assert len(programs) == 5  # 2, even, odd, 1 and 0
    with pytest.raises(RuntimeError, match=r"size of tensor a \(4\) must match the size of tensor b \(6\)"):
        compiled(torch.ones(4, 3), torch.ones(6, 3))


def test_a_guard_with_alternatives_does_not_excuse_the_others():
    def function(x):
        return x.unflatten(1, (-1, 4)).sum(2) + (1 if x.shape[0] < 10 else 2)  # the width is 4, or 4 divides it

    compiled = jit(function)
    for shape in ((2, 8), (3, 12), (20, 4), (1, 4)):
        x = torch.ones(shape)
        assert torch.equal(compiled(x), function(x))


def test_an_op_that_cannot_trace_symbolic_sizes_gets_fixed_ones(programs):
    @torch.library.custom_op("test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    doubled.register_fake(lambda x: x.new_empty({2: 4, 3: 6, 5: 10}[x.shape[0]]))  # a symbolic size has no hash
    compiled = jit(lambda x: doubled(x) + 1)
    for length in (2, 3, 5, 3):
        x = torch.randn(length)
        assert torch.equal(compiled(x), x.repeat(2) + 1)
    assert len(programs) == 3


def test_a_guard_that_divides_by_zero_does_not_fit():
    def function(x, y):
        return x + 1 if y.shape[0] == 0 or x.shape[0] % y.shape[0] else x * 3

    compiled = jit(function)
    for lengths in ((4, 2), (9, 3), (6, 0)):
        x, y = map(torch.ones, lengths)
        assert torch.equal(compiled(x, y), function(x, y))


@pytest.mark.filterwarnings("ignore:meshfuse.jit has traced")
def test_strides_of_symbolic_tensors_are_guarded():
    compiled = jit(lambda x: x + 1)
    for rows, columns in ((2, 3), (4, 5), (6, 7)):
        wide = torch.randn(rows, 2 * columns)
        for x in (wide, wide[:, :columns], wide[:, ::2], wide.t()):
            assert torch.equal(compiled(x), x + 1)


def test_offsets_are_guarded_when_the_function_depends_on_them():
    compiled, x = jit(lambda x: x + x.storage_offset()), torch.zeros(3, 2)
    assert [compiled(row)[0].item() for row in x] == [0, 2, 4]


def test_repeated_and_overlapping_arguments():
    def function(x, y):
        x.add_(1)
        return x * y

    compiled = jit(function)
    cuts = [(0, 4), (0, 0), (0, 1), (1, 0), (0, 2), (4, 0)]
    for arguments in [
        lambda base: (base[:4].clone(), base[:4].clone()),
        lambda base: (base[:4],) * 2,
        *[lambda base, i=i, j=j: (base[i : i + 4], base[j : j + 4]) for i, j in cuts],
        lambda base: (base[:4].clone(), base[:4].clone()),
    ]:
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        assert torch.equal(compiled(*arguments(ours)), function(*arguments(theirs)))
        assert torch.equal(ours, theirs)


def test_a_repeated_argument_is_not_assumed_to_repeat():
    compiled, (x, y) = jit(lambda x, y: x - y), torch.randn(2, 4)
    assert not compiled(x, x).any()
    assert torch.equal(compiled(x, y), x - y)


def test_a_number_that_changes_becomes_an_argument(programs):
    compiled = jit(lambda x, step, rate: (x + step) * rate)
    assert [compiled(torch.zeros(1), step, step / 2).item() for step in range(9)] == [n * n / 2 for n in range(9)]
    assert len(programs) <= 3


def test_an_argument_that_forces_retraces_is_named_once():
    compiled = jit(lambda x, name: x + len(name))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.zeros(1), "a" * length).item() for length in range(8)] == list(range(8))
    [warning] = [warning for warning in caught if "meshfuse" in str(warning.message)]
    assert "`name == " in str(warning.message)
    assert warning.filename == __file__


def test_printing_happens_in_every_call_between_two_graphs(capsys, programs):
    @jit
    def function(x):
        y = x + 1
        print(y)
        return y * 2

    assert [function(torch.full((1,), number)).item() for number in (1.0, 2.0)] == [4, 6]
    assert capsys.readouterr().out == "tensor([2.])\ntensor([3.])\n"
    assert [program.runs for program in programs] == [2, 2]


def test_each_op_knows_the_users_line_in_backward_too(tmp_path, monkeypatch):
    def function(x):
        y = x.sin()
        return y * 2

    monkeypatch.setenv("MESHFUSE_DUMP", str(tmp_path))
    meshfuse.explain(function, torch.ones(2, requires_grad=True))
    [backward] = tmp_path.glob("*-backward/00-aten.txt")
    assert "aten.cos" in backward.read_text().partition("y = x.sin()")[2]


def test_a_function_without_tensor_arguments_follows_the_default_dtype():
    compiled = jit(lambda size: torch.ones(size) * 2)
    assert_close(compiled(3), torch.full((3,), 2.0))
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(3).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


# Autograd and captured tensors


def test_captured_tensors_are_inputs_with_gradients():
    weight = torch.ones(3, requires_grad=True)
    compiled = jit(lambda x: (x * weight).sum())
    compiled(torch.arange(3.0)).backward()
    assert weight.grad.tolist() == [0, 1, 2]
    with torch.no_grad():
        weight.mul_(2)
    assert compiled(torch.arange(3.0)).item() == 6


def test_a_captured_tensor_may_also_be_an_argument():
    captured = torch.ones(2)
    compiled = jit(lambda x: x + captured)
    assert compiled(captured).tolist() == [2, 2]
    assert compiled(torch.zeros(2)).tolist() == [1, 1]


def test_a_captured_tensor_is_updated_in_place():
    total = original = torch.zeros(2)

    @jit
    def accumulate(x):
        nonlocal total
        total += x

    for _ in range(3):
        accumulate(torch.ones(2))
    assert total is original and total.tolist() == [3, 3]


def test_a_tensor_made_from_numpy_is_a_constant():
    compiled = jit(lambda x: x + torch.from_numpy(numpy.arange(3, dtype="float32")) + torch.tensor([1.0, 1.0, 1.0]))
    assert compiled(torch.ones(3)).tolist() == [2, 3, 4]


def test_custom_functions_keep_their_backward():
    x, captured = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    jit(lambda x: (triple_gradient(x) + TripleGradient.apply(captured)).sum())(x).backward()
    assert x.grad.tolist() == captured.grad.tolist() == [3, 3]


def test_a_captured_gradient_is_never_lost_silently():
    captured = torch.ones(2, requires_grad=True)
    compiled = jit(lambda x: (x + triple_gradient(captured)).sum())
    compiled(torch.ones(2)).backward()
    assert captured.grad.tolist() == [3, 3]


def test_unused_arguments_and_results_in_backward():
    leaf = torch.ones(3, requires_grad=True)
    spent = leaf.exp()
    spent.sum().backward()
    x = torch.ones(3, requires_grad=True)
    used, _unused, index = jit(lambda x, other: (x * 2, x * 3, (x + other.detach()).argmax()))(x, spent)
    used.sum().backward()
    assert x.grad.tolist() == [2, 2, 2] and not index.requires_grad


def test_gradients_of_parameters_are_read_at_each_call():
    model = nn.Linear(2, 1, bias=False)

    @jit
    @torch.no_grad()
    def step():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= parameter.grad

    start = model.weight.detach().clone()
    for gradient in (torch.full((1, 2), 1.0), None, torch.full((1, 2), 2.0)):
        model.weight.grad = gradient
        step()
    assert_close(model.weight.detach(), start - 3)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_dropout_uses_one_mask(use_reentrant):
    x = torch.ones(256, requires_grad=True)
    result = jit(lambda x: checkpoint(F.dropout, x, use_reentrant=use_reentrant))(x)
    result.sum().backward()
    assert torch.equal(x.grad, result) and 0 < result.count_nonzero() < 256


# Modules


def test_a_module_trains_like_the_original(programs):
    model = small_model()
    reference, compiled = copy.deepcopy(model), jit(model)
    for _ in range(2):
        x = torch.randn(5, 4)
        for module in (reference, compiled):
            module(x).square().sum().backward()
            torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert_close(compiled.state_dict(), reference.state_dict())
    assert [program.runs for program in programs] == [2, 2]
    assert not compiled.eval().training and not model.training
    assert_close(compiled(x), reference.eval()(x))


def test_a_module_shares_state_and_keys():
    model = small_model().eval()
    compiled, x = jit(model), torch.randn(5, 4)
    compiled(x)
    parent = nn.ModuleDict({"inner": compiled})
    parent.load_state_dict(nn.ModuleDict({"inner": small_model()}).state_dict())
    assert [name for name, _ in compiled.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert_close(compiled(x), model(x))
    model[0].weight = nn.Parameter(torch.randn(6, 4))
    model[3].bias = None
    assert_close(compiled(x), model(x))
    model[2] = nn.Tanh()
    assert_close(compiled(x), model(x))
    parent.double()
    assert_close(compiled(x.double()), model(x.double()))


def test_a_module_can_be_copied_and_pickled():
    model = nn.Linear(2, 2)
    compiled, x = jit(model), torch.randn(3, 2)
    expected = compiled(x)
    copies = copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))
    nn.init.zeros_(model.weight)
    for duplicate in copies:
        assert_close(duplicate(x), expected)


@pytest.mark.parametrize("reach", ["closure", "argument", "method"])
def test_a_module_is_followed_however_it_is_reached(reach):
    model, x = small_model(), torch.randn(5, 4)
    taking_model = jit(lambda model, x: model(x))
    compiled = {
        "closure": jit(lambda x: model(x)),
        "argument": lambda x: taking_model(model, x),
        "method": jit(model.forward),
    }[reach]
    assert_close(compiled(x), model(x))
    model.eval()
    model[0].weight = nn.Parameter(torch.randn(6, 4))
    assert_close(*(torch.autograd.grad(run(x).sum(), model[0].weight) for run in (compiled, model)))


def test_tied_parameters_through_a_custom_function():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return (triple_gradient(self.first) + self.second * x).sum()

    model = Tied()
    jit(model)(torch.ones(2)).backward()
    assert model.first.grad.tolist() == [4, 4]


def test_an_lstm_trains():
    model, x = nn.LSTM(4, 4), torch.randn(2, 2, 4)
    assert_close(*(torch.autograd.grad(run(x)[0].sum(), list(model.parameters())) for run in (jit(model), model)))


# Composition


def test_nested_jit_inlines(programs):
    inner, module = jit(lambda x: x.sin()), jit(nn.ReLU())
    x = torch.randn(4)
    assert_close(jit(nn.Sequential(module, nn.Tanh()))(x), x.relu().tanh())
    assert_close(jit(lambda x: module(inner(x)) * 2)(x), x.sin().relu() * 2)
    assert [len(program.report().kernels) for program in programs] == [1, 1]


def test_jit_and_torch_compile_inline_each_other(programs):
    x = torch.randn(4)
    function, module = jit(lambda x: x.sin()), jit(nn.Linear(4, 4))
    outer = torch.compile(lambda x: module(function(x)) * 2, backend=meshfuse.backend, fullgraph=True)
    with torch.no_grad():
        assert_close(outer(x), F.linear(x.sin(), module.weight, module.bias) * 2)
    inner = torch.compile(lambda x: x.cos(), backend=meshfuse.backend)
    assert_close(jit(lambda x: inner(x) * 2)(x), x.cos() * 2)
    assert len(programs) == 2


def test_function_transforms_see_the_original():
    compiled, x = jit(lambda x: x.sin().sum()), torch.randn(3, 4)
    compiled(x[0])
    assert_close(torch.vmap(torch.func.grad(compiled))(x), x.cos())


def test_threads_share_one_trace(programs):
    model = nn.Linear(4, 4).requires_grad_(False)
    compiled, start = jit(model), threading.Barrier(4)

    def work(x):
        start.wait()
        return [(compiled(x), model(x)) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for pairs in pool.map(work, torch.randn(4, 3, 4)):
            assert_close(*zip(*pairs))
    assert len(programs) == 1


# Errors


@pytest.mark.parametrize(
    "function, args",
    [
        (torch.add, (torch.ones(3), torch.ones(4))),
        (torch.matmul, (torch.ones(3, 4), torch.ones(5, 6))),
        (torch.matmul, (torch.ones(3, 4), torch.ones(4, 6).double())),
        (torch.add, (torch.ones(3), torch.ones(3, device="meta"))),
        (torch.bitwise_and, (torch.ones(3), torch.ones(3))),
        (lambda x: x.sum(2), (torch.ones(3),)),
        (lambda x: x[5], (torch.ones(3),)),
        (lambda x: x.view(2, 2), (torch.ones(3),)),
        (lambda x: x.add_(1), (torch.ones(3, requires_grad=True),)),
        (lambda x: x[1:].zero_(), (torch.ones(3, requires_grad=True),)),
    ],
)
def test_errors_are_eagers(function, args):
    with pytest.raises(Exception) as eager:
        function(*args)
    with pytest.raises(Exception) as ours:
        jit(function)(*args)
    assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x if x.sum().item() > 0 else -x,
        lambda x: [x for _ in range(x.long().sum())],
        lambda x: x * len(str(x)),
    ],
)
def test_control_flow_on_values_runs_in_python_but_cannot_be_explained(function):
    compiled = jit(function)
    for x in (torch.ones(2), -torch.ones(2), torch.ones(2) * 2):
        assert_close(compiled(x), function(x))
    with pytest.raises(MeshfuseError, match=r"(?s)as one graph.*test_jit.py.*lambda x"):
        meshfuse.explain(function, x)


def test_objects_may_hold_tensors(programs):
    box = jit(lambda box: types.SimpleNamespace(x=box.x + 1))(types.SimpleNamespace(x=torch.ones(1)))
    assert box.x.tolist() == [2] and programs[0].runs == 1


@pytest.mark.parametrize("compiler", [jit, torch.compile(backend=meshfuse.backend)], ids=["jit", "torch.compile"])
def test_double_backward_is_a_clear_error(compiler):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(MeshfuseError, match="double backward"):
        torch.autograd.grad(compiler(lambda x: x.exp().sum())(x), x, create_graph=True)


def test_backward_may_be_called_inside():
    x, step = torch.ones(2, requires_grad=True), jit(lambda x: (x * 3).sum().backward())
    step(x), step(x)
    assert x.grad.tolist() == [6, 6]


# explain


def test_explain_runs_nothing(programs, tmp_path):
    def function(x, total, *, fn):
        total.add_(1)
        return fn(x).sum()

    total, generator_state = torch.zeros(1), torch.get_rng_state()
    report = meshfuse.explain(jit(function), torch.ones(4, requires_grad=True), total, fn=F.dropout)
    assert report.kernels and report.backward.kernels and report.backward.backward is None
    assert total.item() == 0 and torch.equal(torch.get_rng_state(), generator_state)
    assert [program.runs for program in programs] == [0, 0]
    assert not (tmp_path / "cache").exists()
    assert meshfuse.explain(torch.sin, torch.ones(4)).backward is None


def test_a_side_effect_that_only_the_backward_has():
    x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    gradients = [
        torch.autograd.grad(run(x).abs().sum(), x) for run in (jit(torch.linalg.eigvals), torch.linalg.eigvals)
    ]
    torch.testing.assert_close(*gradients)


def test_a_closure_of_a_modules_forward_is_followed():
    scale = 1.0

    class Decay(torch.nn.Module):
        def forward(self, x):
            nonlocal scale
            scale *= 0.5
            return x * scale

    compiled = jit(Decay())
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [0.5, 0.25, 0.125]

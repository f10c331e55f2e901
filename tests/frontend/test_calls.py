"""What `jit` and `torch.compile` have in common."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import meshfuse


def gradients(function, *args):
    result = function(*args)
    seed = torch.randn(result.shape[::-1], generator=torch.Generator().manual_seed(1)).to(result.dtype)
    seed = seed.permute(*reversed(range(result.dim())))  # not the layout that was traced
    return result, torch.autograd.grad(result, [arg for arg in args if arg.requires_grad], seed)


def dense(x, weight):
    return F.gelu(F.linear(x, weight)) * 2


def test_inference_is_one_kernel_compiled_once(compiler, programs):
    compiled = compiler(lambda x, y: (x * y + 1).relu())
    for _ in range(3):
        x, y = torch.randn(2, 4, 8)
        assert torch.equal(compiled(x, y), (x * y + 1).relu())
    [program] = programs
    assert (program.runs, len(program.report().kernels), len(program.report().fallbacks)) == (3, 1, 0)


def test_training(compiler, programs):
    args = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    assert_close(gradients(compiler(dense), *args), gradients(dense, *args))
    assert [program.runs for program in programs] == [1, 1]


def test_a_size_that_changes_becomes_symbolic(compiler, programs):
    compiled, weight = compiler(dense), torch.randn(5, 8, requires_grad=True)
    for length in (3, 4, 7, 20):
        x = torch.randn(2, length, 8, requires_grad=True)
        assert_close(gradients(compiled, x, weight), gradients(dense, x, weight))
    assert [program.runs for program in programs] == [1, 1, 3, 3]


def test_backward_can_run_twice(compiler):
    x = torch.randn(6, 6, requires_grad=True)
    loss = compiler(lambda x: ((x @ x).tanh() @ x).sum())(x)
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, x)[0], first)


def test_autocast_leaves_a_float32_region_alone_in_both_passes(compiler):
    def mixed(x, weight):
        low = x @ weight
        with torch.autocast("cpu", enabled=False):
            return low.float().detach() + x @ weight

    def under_autocast(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    args = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    compiled = compiler(mixed)
    assert_close(gradients(under_autocast(compiled), *args), gradients(under_autocast(mixed), *args))
    assert_close(compiled(*args), mixed(*args))
    with torch.no_grad():
        assert_close(under_autocast(compiled)(*args), under_autocast(mixed)(*args))


def test_writing_to_an_argument_is_noticed_by_autograd(compiler):
    def double(x):
        x.mul_(2)

    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * x).sum()
    compiler(double)(x)
    assert x.tolist() == [2, 2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_flow_through_a_written_argument(compiler):
    def loss(function):
        leaf = torch.arange(4.0, requires_grad=True)
        x = leaf * 1
        result = function(x)
        return torch.autograd.grad((result + x).sum(), leaf)

    def scale(x):
        return x.mul_(3).sin()

    assert_close(loss(compiler(scale)), loss(scale))


def test_results_alias_what_they_do_in_eager(compiler):
    def views(x):
        y = x + 1
        return x, x[1:], y, y.t()

    x = torch.randn(3, 4)
    same, tail, y, transposed = compiler(views)(x)
    assert same is x
    assert tail.data_ptr() == x[1:].data_ptr()
    assert (transposed.data_ptr(), transposed.stride()) == (y.data_ptr(), (1, 4))


def regrouped(x):
    """Only a guard, that the width is even, says that strides can describe this."""
    halved = x[1:, ::2]
    return halved.view(halved.shape[::-1])


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x + 1, lambda x: x.mul_(2)], ids=["input", "new", "updated"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_result_that_is_a_view_at_some_sizes_only_is_still_one(compiler, base, step):
    def function(x):
        y = base(x)
        return y, regrouped(y)

    compiled = compiler(function)
    for rows, columns in ((3, 4), (5, 6), (4, 10)):
        wide = torch.randn(rows, columns * step)
        (whole, view), (_, expected) = compiled(wide.clone()[:, ::step]), function(wide.clone()[:, ::step])
        assert torch.equal(view, expected)
        assert view.is_set_to(regrouped(whole))


def test_such_a_view_can_be_saved_for_backward(compiler):
    def function(x, weight):
        return regrouped(x) @ weight

    compiled = compiler(function)
    for rows, columns in ((3, 4), (5, 6), (4, 10)):
        args = torch.randn(rows, columns), torch.randn(rows - 1, 3, requires_grad=True)
        assert_close(gradients(compiled, *args), gradients(function, *args))


@pytest.mark.parametrize("view", [lambda y: y.unfold(1, 4, 1), lambda y: y.expand(2, 3, 5), lambda y: y[:, ::2]])
def test_the_gradient_of_a_result_that_overlaps_or_has_gaps_arrives_whole(compiler, view):
    def function(x):
        return view(x * 2)

    x = torch.randn(3, 5, requires_grad=True)
    assert_close(gradients(compiler(function), x), gradients(function, x))


def test_a_result_can_be_written_to(compiler):
    def then_scaled(function):
        return lambda x, weight: function(x, weight).mul_(3)

    args = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    compiled = compiler(lambda x, weight: F.linear(x, weight))
    assert_close(gradients(then_scaled(compiled), *args), gradients(then_scaled(F.linear), *args))


def test_a_result_without_gradient_does_not_require_one(compiler):
    weight = torch.randn(4, 4, requires_grad=True)
    assert not compiler(torch.no_grad()(lambda weight: weight @ weight))(weight).requires_grad
    assert torch.is_grad_enabled()


def test_saved_tensors_may_come_back_in_another_layout(compiler):
    def function(x, y):
        return (x.sin() * y).cos()

    args = torch.randn(5, 3).t().requires_grad_(), torch.randn(3, 10)[:, ::2].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
        assert_close(gradients(compiler(function), *args), gradients(function, *args))


def test_arguments_are_not_kept_alive(compiler):
    compiled, x = compiler(lambda x: x.sin()), torch.randn(4, requires_grad=True)
    compiled(x).sum().backward()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_every_mode_is_accepted(compiler, programs, mode, recwarn):
    compiled = compiler(lambda x: x + 1, mode=mode)
    assert [compiled(torch.tensor([step])).item() for step in range(3)] == [1, 2, 3]
    assert programs[0].runs == 3
    assert not [warning for warning in recwarn if "meshfuse" in str(warning.message)]


def test_an_unknown_mode_is_named(compiler):
    with pytest.raises(Exception, match="unknown mode 'fastest'"):
        compiler(lambda x: x + 1, mode="fastest")(torch.ones(2))


def test_inductor_options_are_ignored_with_a_warning():
    compiled = torch.compile(lambda x: x + 1, backend=meshfuse.backend, options={"epilogue_fusion": True})
    with pytest.warns(UserWarning, match="ignores these options of torch.compile: epilogue_fusion"):
        assert compiled(torch.ones(1)).item() == 2


def test_the_switch_turns_off_what_is_already_compiled(compiler, programs, monkeypatch):
    compiled, x = compiler(lambda x: x + 1), torch.ones(1)
    compiled(x)
    with meshfuse.disabled():
        assert compiled(x).item() == 2
    monkeypatch.setenv("MESHFUSE_DISABLE", "1")
    assert compiled(x).item() == 2
    assert programs[0].runs == 1
    monkeypatch.setenv("MESHFUSE_DISABLE", "0")
    compiled(x)
    assert programs[0].runs == 2


def test_nothing_compiles_until_the_switch_is_back_on(compiler, programs):
    compiled, x = compiler(lambda x: x + 1), torch.ones(1)
    with meshfuse.disabled():
        assert compiled(x).item() == 2
    assert not programs
    assert compiled(x).item() == 2
    assert programs[0].runs == 1


def test_dump_has_every_stage_and_the_report(compiler, programs, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_DUMP", str(tmp_path / "a dump"))
    compiler(lambda x: x.sin() * 2)(torch.randn(4, requires_grad=True))
    folders = sorted((tmp_path / "a dump").iterdir())
    assert [folder.name.rpartition("-")[2] for folder in folders] == ["forward", "backward"]
    for folder, program in zip(folders, programs):
        aten, *stages, page, report = (path.read_text() for path in sorted(folder.iterdir()))
        assert "x.sin() * 2" in aten
        names = [path.stem.partition("-")[2] for path in sorted(folder.glob("[0-9]*"))]
        assert [names[1], *names[-2:]] == ["graph", "kernels", "host"]
        assert {"simplify", "plan_memory", "fuse", "sink_waits"} < set(names)
        assert all(text.strip() for text in stages)
        assert [text.strip() for text in stages[-2:]] == [program.kernel_source().strip(), program.source.strip()]
        assert report.strip() == str(program.report()).strip()
        assert all(kernel.name in page for kernel in program.report().kernels)


def test_compiled_autograd(programs):
    x = torch.randn(4, requires_grad=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=meshfuse.backend)):
        x.sin().sum().backward()
    assert_close(x.grad, x.cos())
    assert [program.runs for program in programs] == [1]

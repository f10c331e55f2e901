"""Writes whose meaning PyTorch's tracing changes."""

import contextlib

import pytest
import torch
from harness import on_devices
from through_dynamo import check_calls, compiled, reports

import meshfuse

THROUGH_WINDOWS = {
    "windows with gaps": lambda x: x.unfold(1, 2, 4).mul_(3),
    "windows that leave a tail": lambda x: x.unfold(1, 3, 3).add_(1),
    "one of some overlapping windows": lambda x: x.unfold(1, 3, 1)[:, 2].neg_(),
    "windows of a slice": lambda x: x[1:, 1:].unfold(1, 2, 3).copy_(x[:2, :2, None].sin().transpose(1, 2)),
    "windows of a tensor written before": lambda x: x.mul_(2).unfold(0, 1, 2).sub_(1),
    "out": lambda x: torch.add(x[0, :3] * 2, 1, out=x.unfold(1, 3, 4)[1, 1]),
    "one row of a broadcast": lambda x: x[0].expand(4, 11)[2].fill_(1e30).fill_(1),
    "all of a broadcast": lambda x: x[0].expand(4, 11).zero_(),
    "foreach": lambda x: torch._foreach_mul_([x.unfold(1, 2, 4)], 3),
}
THROUGH_AS_STRIDED = {
    "inside": lambda x: x.as_strided((3, 2), (5, 2)).mul_(3),
    "outside of a slice": lambda x: x[1, :2].as_strided((4,), (3,)).mul_(3),
    "one of some overlapping rows": lambda x: x.as_strided((4, 4), (1, 1))[1].neg_(),
    "at an offset": lambda x: x.as_strided((4,), (2,), 17).add_(1),
}
LAYOUTS = {
    "dense": lambda: torch.randn(3, 11),
    "offset": lambda: torch.randn(5, 11)[1:4],
    "gapped": lambda: torch.randn(3, 23)[:, 1::2],
}


def _then_read(write):
    def function(x):
        write(x)
        return x + 1

    return function


@on_devices
@pytest.mark.parametrize("layout", ["dense", "gapped"])
@pytest.mark.parametrize("write", THROUGH_WINDOWS)
def test_a_write_through_a_window_changes_only_its_elements(target, write, layout):
    is_one_graph = (write, layout) != ("out", "gapped")  # Dynamo leaves an `out=` with gaps to Python
    check_calls(target, _then_read(THROUGH_WINDOWS[write]), (LAYOUTS[layout](),), fullgraph=is_one_graph)


@on_devices
@pytest.mark.parametrize("layout", ["dense", "offset"])
@pytest.mark.parametrize("write", THROUGH_AS_STRIDED)
def test_a_write_through_as_strided_finds_its_elements(target, write, layout):
    check_calls(target, _then_read(THROUGH_AS_STRIDED[write]), (LAYOUTS[layout](),))


def test_as_strided_follows_an_argument_that_starts_elsewhere():
    buffer = torch.randn(6, 11)
    check_calls("cpu", _then_read(THROUGH_AS_STRIDED["outside of a slice"]), (buffer[1:4],), (buffer[2:5],))


@pytest.mark.parametrize("write", [THROUGH_WINDOWS["windows with gaps"], THROUGH_AS_STRIDED["inside"]])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_a_window(write, dynamic):
    function = _then_read(write)
    check_calls("cpu", lambda x: function(x.sin()), (torch.randn(3, 11, requires_grad=True),), dynamic=dynamic)


@on_devices
@pytest.mark.parametrize("layout", ["offset", "gapped"])
def test_as_strided_reads_the_memory_of_an_updated_argument(target, layout):
    def function(x):
        early = x.as_strided((5,), (1,))
        x[1:].mul_(3)
        x.add_(1)
        return early + 1, x.as_strided((20,), (2,), 0) + 1

    check_calls(target, function, (LAYOUTS[layout](),))


def test_a_write_between_the_elements_of_an_argument_is_refused():
    with pytest.raises(RuntimeError, match="Pass the whole tensor"):
        compiled(THROUGH_AS_STRIDED["inside"])(LAYOUTS["gapped"]())


FOREACH = {
    "swapped": lambda a, b: torch._foreach_add_([a, b], [b, a]),
    "twice": lambda a, b: torch._foreach_mul_([a, a, b], [2.0, 3.0, 4.0]),
    "overlapping": lambda a, b: torch._foreach_sub_([a[:12], a[7:]], [b[:12], b[7:]]),
    "chained": lambda a, b: torch._foreach_copy_([b[:5], a[:5]], [a[5:10], b[:5]]),
}


@pytest.mark.parametrize("name", FOREACH)
def test_an_entry_of_a_foreach_op_sees_what_earlier_ones_wrote(name):
    """On the CPU only: CUDA runs the entries at once."""
    assert check_calls("cpu", lambda a, b: (FOREACH[name](a, b), a + b)[1], (torch.randn(19), torch.randn(19))) == []


@on_devices
@pytest.mark.parametrize("step", [1, 2])
def test_entries_that_swap_follow_the_device(target, step):
    """CUDA runs the entries at once only if they are dense."""
    a, b = torch.randn(2, 19 * step).unbind()
    check_calls(target, lambda a, b: (FOREACH["swapped"](a, b), a + b)[1], (a.clone()[::step], b.clone()[::step]))


@on_devices
@pytest.mark.parametrize("op", [torch.sum, torch.nansum, torch.prod, torch.cumsum, torch.cumprod, torch.mean])
def test_a_reduction_computes_in_the_dtype_of_out(target, op):
    x = (1 + torch.randn(5, 40) / 8).bfloat16()
    out = torch.empty(op(x, 1).shape)
    check_calls(target, lambda x, out: op(x, 1, out=out), (x, out))


@pytest.mark.parametrize("op", [torch.sum, torch.cumsum])
def test_elements_are_cast_to_an_integer_out_before_they_are_summed(op):
    x = torch.rand(9, 5) * 4
    check_calls("cpu", lambda x, out: op(x, 0, out=out) + 1, (x, torch.zeros(op(x, 0).shape, dtype=torch.int16)))


@pytest.mark.parametrize("write", [torch.Tensor.neg_, lambda x: x.add_(1).mul_(2), lambda x: x.copy_(x.sin())])
def test_a_write_to_a_float64_scalar_is_kept(write):
    calls = [(torch.tensor(value, dtype=torch.float64), torch.ones(3)) for value in (2.0, 5.0)]
    check_calls("cpu", lambda x, y: (write(x), y + 1)[1], *calls)


def test_a_write_to_a_float64_scalar_is_kept_beside_a_float_argument():
    calls = [(torch.tensor(2.0, dtype=torch.float64), torch.ones(3), scale) for scale in (0.5, 1.5, 2.5)]
    check_calls("cpu", lambda x, y, scale: (x.neg_(), (y * scale).clamp(max=scale))[1], *calls)


def test_a_written_float64_scalar_is_never_read_as_its_old_number():
    is_refused = torch.__version__ < "2.14"
    with pytest.raises(RuntimeError, match="Give the tensor one dim") if is_refused else contextlib.nullcontext():
        calls = [(torch.tensor(value, dtype=torch.float64), torch.ones(3)) for value in (2.0, 5.0)]
        check_calls("cpu", lambda x, y: y * x.item() + x.neg_().item(), *calls)


def _read_then_written(x, state):
    y = x * state.cos()
    state.add_(1)
    return y


def _written_then_read(x, state):
    state.mul_(2)
    return x * (state + 1)


def _read_then_replaced(x, state):
    y = x * state.cos()
    state.data = state + 1
    return y


def _read_through_views(x, state):
    y = x[:, :3] * state.split(3)[1].unsqueeze(0).exp()
    state[1:] = 0
    return y


@on_devices
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("function", [_read_then_written, _written_then_read, _read_then_replaced, _read_through_views])
def test_a_backward_sees_what_an_overwritten_argument_held(target, function, step):
    check_calls(target, function, (torch.randn(40, 6, requires_grad=True), torch.randn(6 * step)[::step]))


OPTIMIZERS = {
    "AdamW": lambda parameters, foreach: torch.optim.AdamW(parameters, 0.1, foreach=foreach),
    "Adam": lambda parameters, foreach: torch.optim.Adam(parameters, 0.1, amsgrad=True, foreach=foreach),
    "SGD": lambda parameters, foreach: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, foreach=foreach),
    "RMSprop": lambda parameters, foreach: torch.optim.RMSprop(
        parameters, momentum=0.9, centered=True, foreach=foreach
    ),
}


@on_devices
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_no_fallback(target, name, foreach):
    def train(wrap):
        torch.manual_seed(0)
        parameters = [torch.randn(4, width, device=target, requires_grad=True) for width in (3, 5)]
        step = wrap(OPTIMIZERS[name](parameters, foreach).step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    with reports() as found:
        ours = train(lambda step: compiled(step, fullgraph=False))
    torch.testing.assert_close(ours, train(lambda step: step))
    assert any(report.kernels for report in found)
    assert [op for report in found for op in report.fallbacks] == []


def test_many_arguments_are_still_checked_for_overlap_after_their_addresses_settle():
    def bump_then_sum(target, others):
        target.add_(1)
        return sum(others)

    jitted, target, others = meshfuse.jit(bump_then_sum), torch.zeros(4), [torch.ones(4) for _ in range(40)]
    for _ in range(3):
        assert jitted(target, others).tolist() == [40] * 4
    others[7] = target[:]
    assert jitted(target, others).tolist() == [39 + 4] * 4

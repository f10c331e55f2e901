"""Reductions over different or nested sets of axes read their input once."""

import pytest
import torch
import torch.nn.functional as F
from harness import GPU, check, device_of, generating_for, on_targets

import meshfuse


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def readings(report, tensor):
    return sum(kernel.nbytes for kernel in report.kernels) / tensor.nbytes


@on_targets
@pytest.mark.parametrize("shape, dim", [((3, 70, 264), 1), ((37, 5, 64), 0), ((2, 45, 67), 1)])
def test_columns_of_each_sheet_are_carried_along_the_rows(target, shape, dim):
    def function(x):
        centred = x - x.amax(-1, keepdim=True)
        return centred, centred.sum(dim), (x * x).sum((0, 1))

    x = whole_numbers(*shape)
    report = check(target, function, x, exact=True)
    assert readings(report, x) < 2.25
    assert target == "cpu" or "carried" in report.kernels[0].schedule


@on_targets
@pytest.mark.parametrize("length, is_carried", [(9, False), (36, False), (48, True), (197, False)])
def test_the_gradient_of_a_shared_bias_is_carried_only_if_its_rows_fill_sectors(target, length, is_carried):
    def function(x):
        centred = x - x.amax(-1, keepdim=True)
        return centred, centred.sum(0)

    (kernel,) = check(target, function, whole_numbers(40, 21, length), exact=True).kernels
    assert target == "cpu" or ("carried" in kernel.schedule) == is_carried


@on_targets
def test_sheets_of_symbolic_sizes(target):
    def function(x):
        return x.sum(-1), x.sum(1)

    compiled = torch.compile(function, backend=meshfuse.backend, dynamic=True)
    with generating_for(target):
        for shape in [(3, 70, 128), (5, 9, 256)]:
            x = whole_numbers(*shape).to(device_of(target))
            torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)


@on_targets
def test_a_sum_for_each_channel_finishes_the_one_for_each_sample(target):
    x = whole_numbers(4, 6, 12, 12)
    report = check(target, lambda x: ((x * 2).sum((0, 2, 3)), (x + 1).sum((2, 3)), x.abs().amax()), x, exact=True)
    assert readings(report, x) < 1.1


@on_targets
def test_columns_of_long_rows_are_summed_from_the_result(target):
    def function(x, y):
        result = (x + y) - x.amax(-1, keepdim=True)
        return result, result.sum(0)

    check(target, function, whole_numbers(9, 70000), whole_numbers(9, 70000) + 1, exact=True)


@on_targets
def test_a_small_kernel_between_two_readings_moves_out_of_their_way(target):
    def function(x, gain):
        peaks = x.amax(-1, keepdim=True)
        return peaks.sum(), (x - peaks) * gain.sin().cos()

    x = whole_numbers(64, 256)
    assert readings(check(target, function, x, whole_numbers(256)), x) < 2.1


PICKS = {
    "gather": lambda x, labels: x.gather(-1, labels[:, None])[:, 0],
    "index": lambda x, labels: x[torch.arange(len(x), device=x.device), labels - x.shape[1]],
}


@on_targets
@pytest.mark.parametrize("pick", PICKS)
def test_the_gradient_of_one_pick_from_each_row_is_a_map(target, pick):
    x, labels = torch.randn(24, 520).requires_grad_(), torch.arange(24) * 7
    report = check(target, lambda x, labels: PICKS[pick](x.log_softmax(-1), labels), x, labels)
    assert readings(report, x) < 1.1 and readings(report.backward, x) < 2.1


def test_a_pick_that_is_out_of_range_still_raises():
    scatter = meshfuse.jit(lambda x, labels: torch.zeros(4, 9).scatter_add(1, labels[:, None], x[:, None]))
    with pytest.raises((IndexError, RuntimeError), match="index"):
        scatter(torch.ones(4), torch.tensor([0, 1, 9, 2]))


SAVING = {
    "soft labels": lambda x, y: -(y.float().softmax(-1) * x.float().log_softmax(-1)).sum(-1),
    "distillation": lambda x, y: F.kl_div((x.float() / 2).log_softmax(-1), y.float().softmax(-1), reduction="sum"),
    "cosine": lambda x, y: F.cosine_similarity((x * y.sigmoid()).float().tanh(), y.float()),
    "two norms": lambda x, y: F.layer_norm(F.gelu(F.layer_norm(x.float() + y, (256,))), (256,)).relu().mean(-1),
}


@pytest.mark.parametrize("name", SAVING)
def test_backward_saves_narrow_inputs_and_a_few_numbers_a_row(name):
    torch.manual_seed(0)
    x, y = (torch.randn(16, 256).bfloat16().requires_grad_() for _ in range(2))
    report = check("cpu", SAVING[name], x, y)
    assert readings(report, x) < 2.1 and readings(report.backward, x) < 4.1


def test_a_sum_stays_whole_if_the_narrower_one_is_many_calls_away():
    def function(x, weight):
        totals = [x.sum((0, 1))]
        for _ in range(5):
            x = x + (x @ weight).sign()
        return totals, x.sum(0)

    report = check("cpu", function, whole_numbers(70, 3, 64), whole_numbers(64, 64), exact=True)
    assert len(report.kernels) == len(report.library_calls)  # one after each, and none to finish the first sum


@pytest.mark.parametrize("target", ["shim", GPU])
def test_a_row_in_odd_runs_is_still_read_in_vectors(target):
    def function(x, bias):
        return F.batch_norm(x, None, None, training=True), (x[:, 0] + bias).abs().sum()

    report = check(target, function, whole_numbers(33, 3, 143), whole_numbers(143))
    assert all(
        kernel.schedule.startswith("rows in registers") and "then" in kernel.schedule for kernel in report.kernels
    )


@pytest.mark.parametrize("target", ["shim", GPU])
def test_columns_of_odd_rows_are_summed_after_a_map(target):
    def function(x, scale):
        return x * scale, (x * scale).sum(0)

    (kernel,) = check(target, function, whole_numbers(40, 301), whole_numbers(40, 1), exact=True).kernels
    assert kernel.schedule.startswith("a map")

"""A kernel overwrites a large temporary or saved tensor, but only one that nobody could read again."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_devices, on_targets, report_and_result

import meshfuse
from meshfuse.host import reuse
from meshfuse.runtime import namespace


def loss(x, weight, labels):
    return F.cross_entropy(x @ weight, labels)


def operands(device):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, device=device).div(4).requires_grad_() for shape in [(512, 128), (128, 2304)])
    return x, weight, torch.randint(2304, (512,), device=device)


def gradients(result, arguments, **options):
    return torch.autograd.grad(result, arguments[:2], **options)


@pytest.fixture
def answers(monkeypatch):
    """What each check for spare memory said."""
    said, is_spare = [], namespace.is_spare
    monkeypatch.setitem(namespace.NAMES, "is_spare", lambda saved: said.append(is_spare(saved)) or said[-1])
    return said


@on_targets
def test_the_gradient_of_logits_takes_their_place_unless_the_graph_is_kept(target, answers):
    arguments = operands(device_of(target))
    expected = gradients(loss(*arguments), arguments)
    with generating_for(target):
        compiled = meshfuse.jit(loss)
        for _ in range(2):
            result = compiled(*arguments)
            torch.testing.assert_close(gradients(result, arguments, retain_graph=True), expected)
            torch.testing.assert_close(gradients(result, arguments), expected)
    assert answers == [False, True] * 2


@on_devices
@pytest.mark.parametrize("kept_as", [lambda saved: saved, torch.Tensor.detach], ids=["itself", "an alias"])
def test_a_saved_tensor_that_a_hook_keeps_is_left_alone(target, kept_as, answers):
    arguments, kept = operands(device_of(target)), []

    def pack(saved):
        kept.append((kept_as(saved), saved.clone()))
        return kept[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        result = meshfuse.jit(loss)(*arguments)
    gradients(result, arguments)
    assert all(torch.equal(*pair) for pair in kept) and True not in answers


def test_inputs_and_results_are_never_overwritten():
    x = torch.randn(1024, 2048, requires_grad=True)
    assert "is_spare" not in meshfuse.explain(torch.sin, x).backward.host_program
    assert "is_spare" not in meshfuse.explain(torch.exp, x).backward.host_program


def test_a_tensor_that_is_read_at_other_places_is_not_overwritten():
    def neighbours(x, weight):
        y = x @ weight
        return y[:, 1:] * y[:, :-1]

    assert "is_spare" not in meshfuse.explain(neighbours, *operands("cpu")[:2]).backward.host_program


def overwritten(report):
    """How many results of the forward take the memory of a temporary."""
    return len(re.findall(r"^ *t\d+ = view\(t\d+,", report.host_program, re.MULTILINE))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(reuse, "_FEWEST_BYTES", 0)


def factors(rows, columns):
    torch.manual_seed(0)
    return torch.randn(rows, 5), torch.randn(5, columns)


@on_targets
@pytest.mark.parametrize("rows, columns", [(33, 67), (9, 3001), (2, 70001)])
def test_rows_are_overwritten_once_their_labels_were_looked_up(target, rows, columns, any_size):
    def scores(x, weight, labels):
        log_probabilities = (x @ weight).log_softmax(1)
        return log_probabilities, log_probabilities.gather(1, labels)

    report = check(target, scores, *factors(rows, columns), torch.randint(columns, (rows, 1)))
    assert overwritten(report) == 1


@on_targets
def test_each_of_two_results_takes_an_operand_of_its_own(target, any_size):
    def sum_and_difference(x, weight):
        a, b = x @ weight, x @ weight.flip(0)
        return a + b, a - b, (a * b).sum(0)

    assert overwritten(check(target, sum_and_difference, *factors(300, 67), atol=1e-3, rtol=1e-5)) == 2


STILL_NEEDED = {
    "returned": lambda y: (y, y.sin()),
    "transposed": lambda y: y + y.T,
    "read by the library afterwards": lambda y: y.sin() @ y,
    "viewed by PyTorch": lambda y: (torch.view_as_complex(y.view(64, 32, 2)), y.sin()),
    "looked up at every element": lambda y: y + y.gather(1, torch.arange(64).flip(0).expand(64, 64)),
    "larger than the result": lambda y: y[:32].sin(),
}


@pytest.mark.parametrize("name", STILL_NEEDED)
def test_a_temporary_that_is_still_needed_is_left_alone(name, any_size):
    def function(x, weight):
        return STILL_NEEDED[name](x @ weight)

    arguments = factors(64, 64)
    report, result = report_and_result(meshfuse.jit(function), *arguments)
    torch.testing.assert_close(result, function(*arguments))
    assert overwritten(report) == 0

"""A backward pass overwrites a large saved tensor, but only one that nobody could read again."""

import pytest
import torch
import torch.nn.functional as F
from harness import device_of, generating_for, on_devices, on_targets

import meshfuse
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

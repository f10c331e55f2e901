"""A layer's input is not saved if the backward kernel that reads its ingredients can write it again."""

import pytest
import torch
import torch.nn.functional as F
from harness import compilations, device_of, generating_for, on_devices, on_targets

import meshfuse
from meshfuse.frontend.tracing import activations
from meshfuse.host import reuse

WIDTH, HIDDEN = 12, 40


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    for module in (activations, reuse):
        monkeypatch.setattr(module, "_FEWEST_BYTES", 1)


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gated_by_halves(x, gate, up, down):
    first, second = F.linear(x, torch.cat([gate, up])).chunk(2, -1)
    return F.linear(F.silu(first) * second, down)


def gelu(x, gate, up, down):
    return F.linear(F.gelu(F.linear(x, up, gate[:, 0])), down)


def relu(x, gate, up, down):
    return F.linear(F.relu(F.linear(x, up + gate)), down)


def returned_too(x, gate, up, down):
    hidden = F.gelu(F.linear(x, up + gate))
    return F.linear(hidden, down), hidden.detach()


def operands(device, length=35):
    torch.manual_seed(0)
    shapes = [(2, length, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    return [torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in shapes]


def saved_elements(compiled, function, arguments):
    """For each row of the input, beyond the arguments. It checks the gradients too."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        compiled(*arguments)
    roots = [
        result[0] if isinstance(result, tuple) else result for result in (compiled(*arguments), function(*arguments))
    ]
    torch.testing.assert_close(*(torch.autograd.grad(root.sin().sum(), arguments) for root in roots))
    rows, given = arguments[0].shape[:2].numel(), {argument.data_ptr() for argument in arguments}
    return sum(count // rows for address, count in saved.items() if address not in given and count % rows == 0)


@on_devices
@pytest.mark.parametrize(
    "function, tensors", [(gated, 2), (gated_by_halves, 2), (gelu, 1), (relu, 1), (returned_too, 2)]
)
def test_an_activation_saves_only_what_its_gradient_needs(target, function, tensors):
    with compilations():
        assert saved_elements(meshfuse.jit(function), function, operands(target)) == tensors * HIDDEN


@on_targets
def test_one_kernel_makes_both_gradients_and_the_activation_in_its_operands_memory(target):
    with generating_for(target), compilations() as made:
        saved_elements(meshfuse.jit(gated), gated, operands(device_of(target)))
    program = made[-1].backward.report().host_program
    assert program.count("fused_silu") + program.count("fused_mul_silu") == 1
    assert program.count("is_spare") == 2


@on_devices
def test_a_norm_saves_only_its_input_at_any_length(target):
    def normed(x, gate, up, down):
        x = x @ down @ gate
        return F.linear(x * x.square().mean(-1, keepdim=True).rsqrt() * gate[0], up)

    compiled = torch.compile(normed, backend=meshfuse.backend, dynamic=True)
    with compilations():
        for length in (35, 19):
            assert saved_elements(compiled, normed, operands(target, length)) == HIDDEN + WIDTH + 1

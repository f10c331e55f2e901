import functools

import pytest
import torch
from harness import on_devices

import meshfuse

COMPILERS = {
    "compile": functools.partial(torch.compile, backend=meshfuse.backend),
    "graphs": functools.partial(torch.compile, backend=meshfuse.backend, mode="reduce-overhead"),
    "jit": meshfuse.jit,
}


def head(x, weight):
    logits = x @ weight
    hidden = x @ weight.flip(0)  # a matmul reads this one's gradient, so it has to exist
    return logits.square().sum(), logits, hidden


@on_devices
@pytest.mark.parametrize("compiler", COMPILERS)
def test_any_results_may_go_unused(target, compiler):
    torch.compiler.reset()
    compiled = COMPILERS[compiler](head)
    operands = [torch.randint(-1, 2, shape, device=target).double().requires_grad_() for shape in ((512, 4), (4, 1024))]
    for used in [[0], [0], [0], [1], [0, 1, 2], [2], [0]]:
        actual, expected = (
            torch.autograd.grad(sum(function(*operands)[at].sum() for at in used), operands)
            for function in (compiled, head)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("compiler", ["compile", "jit"])
def test_no_zeros_are_made_for_an_unused_result(compiler):
    torch.compiler.reset()
    x = torch.randn(1024, 1024, requires_grad=True)
    loss, _ = COMPILERS[compiler](lambda x: ((x * 2).square().sum(), x * 2))(x)
    with torch.profiler.profile() as profile:
        loss.backward()
    assert "aten::zeros" not in {event.name for event in profile.events()}
    torch.testing.assert_close(x.grad, 8 * x)


@pytest.mark.gpu
def test_a_broadcast_mask_keeps_attention_fused():
    def attend(x, keep):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=keep.expand(1, 1, 64, 64))

    x, keep = torch.randn(1, 4, 64, 32, device="cuda").half(), torch.ones(64, 1, dtype=torch.bool, device="cuda")
    compiled = torch.compile(attend, backend=meshfuse.backend)
    torch.testing.assert_close(compiled(x, keep), attend(x, keep), rtol=0, atol=4e-3)
    with torch.profiler.profile() as profile:
        compiled(x, keep)
    assert "aten::bmm" not in {event.name for event in profile.events()}

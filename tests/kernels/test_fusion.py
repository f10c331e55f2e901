"""What ends up in one kernel, and what a kernel costs to keep."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_devices, on_targets

import meshfuse
from meshfuse import targets
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.nvrtc import compile_cubin
from meshfuse.targets.cuda.target import CudaTarget
from meshfuse.targets.launch import Launchers


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(x, cos, sin):
    left, right = x.chunk(2, -1)
    return x * cos + torch.cat((-right, left), -1) * sin


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def token_shift(x, gate, mix):
    gated = x * gate
    return gated + mix * F.pad(gated, (0, 0, 1, -1))


def differences(x, y):
    total = x + y
    return total[1:] - total[:-1]


def adamw(weight, gradient, mean, variance):
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.mul_(0.9999).addcdiv_(mean, variance.abs().sqrt() + 0.1, value=-1e-3)


HEADS, TABLE, ROWS, ROW = (2, 6, 4, 64), (6, 1, 64), (24, 256), (256,)
FUSIONS = {
    "bias + GELU": (lambda x, bias: F.gelu(x + bias), ROWS, ROW),
    "SwiGLU": (swiglu, ROWS),
    "residual + RMS norm": (lambda x, y, weight: (rms_norm(x + y, weight), x + y), ROWS, ROWS, ROW),
    "layer norm": (lambda x, weight, bias: F.layer_norm(x, ROW, weight, bias), ROWS, ROW, ROW),
    "masked softmax": (lambda x, mask: x.masked_fill(mask > 1, -torch.inf).softmax(-1), ROWS, ROW),
    "RoPE": (rope, HEADS, TABLE, TABLE),
    "QK norm + RoPE": (lambda x, weight, cos, sin: rope(rms_norm(x, weight), cos, sin), HEADS, (64,), TABLE, TABLE),
    "RMSNorm + SwiGLU": (lambda x, weight: swiglu(rms_norm(x, weight)), HEADS, (64,)),
    "gate + token shift": (token_shift, HEADS, HEADS, (64,)),
    "differences of a sum": (differences, ROWS, ROWS),
    "a sum, and its cat with a skip": (lambda x, y, z: (torch.cat((x + y, z), 1), F.silu(x + y)), HEADS, HEADS, HEADS),
    "AdamW": (adamw, ROWS, ROWS, ROWS, ROWS),
}


@on_targets
@pytest.mark.parametrize("name", FUSIONS)
def test_is_one_kernel(target, name):
    function, *shapes = FUSIONS[name]
    torch.manual_seed(0)
    assert len(check(target, function, *map(torch.randn, shapes)).kernels) == 1


@on_targets
def test_the_gradient_of_rope_joins_that_of_the_norm_after_it(target):
    torch.manual_seed(0)
    x, cos, sin = torch.randn(HEADS, requires_grad=True), torch.randn(TABLE), torch.randn(TABLE)
    report = check(target, lambda *inputs: F.normalize(rope(*inputs), dim=-1), x, cos, sin)
    assert len(report.kernels) == len(report.backward.kernels) == 1


def test_a_tensor_is_not_walked_in_two_orders_by_one_kernel():
    report = meshfuse.explain(lambda x: F.group_norm(x, 4).mT.contiguous(), torch.randn(8, 64, 784))
    assert [each.reason for each in report.kernels[1].boundaries] == ["their layouts disagree"]


def test_both_halves_of_a_gradient_come_from_one_read():
    (kernel,) = meshfuse.explain(swiglu, torch.randn(ROWS, requires_grad=True)).backward.kernels
    assert kernel.nbytes == 24 * (256 + 128 + 256) * 4


def test_a_dropout_mask_is_made_where_it_is_used():
    def function(x, weight):
        return F.layer_norm(F.dropout(x, 0.1), ROW, weight)

    assert len(meshfuse.explain(function, torch.randn(ROWS, requires_grad=True), torch.randn(ROW)).kernels) == 1


def test_a_gradient_that_two_kernels_need_is_computed_again_rather_than_stored():
    x, weight = (
        torch.randn(4, 8, 64, 64, dtype=torch.bfloat16, requires_grad=True),
        torch.randn(8, dtype=torch.bfloat16),
    )
    report = meshfuse.explain(lambda x, weight: F.silu(F.group_norm(x, 2, weight)), x, weight)
    assert sum(kernel.nbytes for kernel in report.backward.kernels) < 5.1 * x.nbytes


@pytest.mark.parametrize("architecture", [80, 90])
def test_nvrtc_compiles_every_kind_of_schedule(architecture):
    def function(short, odd, long, image, square, small):
        results = [x.softmax(-1) for x in (short, odd, long)] + [image.softmax(1), image.float().var((0, 2, 3))]
        results += [F.layer_norm(square, square.shape[1:], square[0]), odd.T.contiguous(), (square + square.T).sum()]
        return results, square.detach().to(torch.float8_e4m3fn), [x.detach().char() // -4 for x in small]

    shapes = (4096, 50), (515, 1001), (3, 100_000), (64, 21, 24, 24), (8192, 8192)
    operands = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    operands[-1].requires_grad_()
    with mock.patch.object(targets, "target_for", lambda device: CudaTarget(Gpu(architecture, 108))):
        report = meshfuse.explain(function, *operands, [torch.empty(length) for length in (5, 60, 700)])
    for kernel in report.kernels + report.backward.kernels:
        assert compile_cubin(kernel.source, architecture).startswith(b"\x7fELF")


@on_targets
def test_fifty_lengths_compile_few_variants(target):
    def function(x, weight):
        return rms_norm(x, weight).sum(0), (x @ x.T).softmax(-1)

    device = device_of(target)
    torch.compiler.reset()
    with (
        generating_for(target),
        mock.patch.object(Launchers, "_build", autospec=True, side_effect=Launchers._build) as build,
    ):
        compiled = torch.compile(function, backend=meshfuse.backend, dynamic=True, fullgraph=True)
        for length in range(2, 152, 3):
            x, weight = torch.randn(length, 64, device=device) / 8, torch.randn(64, device=device)
            torch.testing.assert_close(compiled(x, weight), function(x, weight), rtol=1e-4, atol=1e-4)
    kernels = {id(call.args[0]): call.args[0] for call in build.call_args_list}.values()
    assert 0 < max(len(kernel.variants) for kernel in kernels) <= 4


@on_devices
def test_threads_share_a_compiled_function(target):
    compiled = meshfuse.jit(lambda x: (x - x.amax(-1, keepdim=True), x.sum(0)))

    def call(seed):
        x = (
            torch.randint(-9, 9, (40 + seed % 5, 3000), generator=torch.Generator().manual_seed(seed))
            .float()
            .to(target)
        )
        torch.testing.assert_close(compiled(x), (x - x.amax(-1, keepdim=True), x.sum(0)), rtol=0, atol=0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(100)))


SIDES = (6, 35), (10, 21), (14, 15)
REARRANGEMENTS = {
    "transposes": lambda x: x.t(),
    "transposes and sums": lambda x: x.t() + 1,
    "flips": lambda x: x.flip(0),
    "rolls": lambda x: x.roll((1, 2), (0, 1)).t(),
    "pads and slices": lambda x: F.pad(x, (1, 0))[:, :-1].t(),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_no_kernel_grows_with_a_chain_of_reshapes(name):
    def length_of_code(steps):
        def chain(x):
            for step in range(steps):
                x = REARRANGEMENTS[name](x.reshape(SIDES[step % 3]))
            return x

        kernels = check("cpu", chain, torch.arange(210.0), exact=True).kernels
        return max(len(kernel.source) for kernel in kernels)

    assert length_of_code(13) < 2 * length_of_code(7)

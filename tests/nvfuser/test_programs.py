"""A definition compiles to what the same program does under `jit`."""

import pytest
import torch
import torch.nn.functional as F

import meshfuse as mf
from meshfuse.nvfuser import DataType, FusionDefinition, ParallelType


def assert_same_program(fd, function, *inputs):
    ours, jits = fd.explain(inputs), mf.explain(function, *inputs)
    assert [kernel.source for kernel in ours.kernels] == [kernel.source for kernel in jits.kernels]
    assert (ours.library_calls, ours.fallbacks, ours.collectives) == (jits.library_calls, [], [])
    torch.testing.assert_close(fd.execute(inputs), list(mf.jit(function)(*inputs)), rtol=0, atol=0)
    return ours


def layer_norm_backward(grad, x, mean, rstd, weight):
    grad = grad.float()
    scaled = grad * weight.float()
    normal = (x.float() - mean[:, None]) * rstd[:, None]
    correction = scaled.sum(1, keepdim=True) + normal * (scaled * normal).sum(1, keepdim=True)
    grad_x = (scaled - correction * (1 / x.size(1))) * rstd[:, None]
    return grad_x.bfloat16(), (grad * normal).sum(0).bfloat16(), grad.sum(0).bfloat16()


def test_layer_norm_backward(device):
    with FusionDefinition() as fd:
        ops = fd.ops
        grad, x = (fd.define_tensor([-1, -1], True, DataType.BFloat16) for _ in range(2))
        mean, rstd = (fd.define_tensor([-1], True) for _ in range(2))
        weight = fd.define_tensor([-1], True, DataType.BFloat16)
        grad = ops.cast(grad, DataType.Float)
        scaled = ops.mul(grad, weight)
        normal = ops.mul(ops.sub(x, ops.broadcast(mean, [False, True])), ops.broadcast(rstd, [False, True]))
        along = ops.mul(normal, ops.sum(ops.mul(scaled, normal), [1], keepdim=True))
        correction = ops.mul(ops.add(ops.sum(scaled, [1], keepdim=True), along), ops.reciprocal(x.size(1)))
        grad_x = ops.mul(ops.sub(scaled, correction), ops.broadcast(rstd, [False, True]))
        for output in (grad_x, ops.sum(ops.mul(grad, normal), [0]), ops.sum(grad, [0])):
            fd.add_output(ops.cast(output, DataType.BFloat16))

    grad, x = torch.randn(2, 96, 200, dtype=torch.bfloat16, device=device)
    weight = torch.randn(200, dtype=torch.bfloat16, device=device)
    exact = [each.double().requires_grad_() for each in (x, weight, weight)]
    result, mean, rstd = torch.native_layer_norm(exact[0], [200], exact[1], exact[2], 1e-5)
    inputs = [grad, x, mean.flatten().float(), rstd.flatten().float(), weight]
    assert_same_program(fd, layer_norm_backward, *inputs)
    expected = torch.autograd.grad(result, exact, grad.double())
    torch.testing.assert_close(fd.execute(inputs), [each.bfloat16() for each in expected])


def rope(x, cos, sin):
    straight = x.float() * cos.float()
    turned = torch.cat([(-x[..., 32:].float()).bfloat16(), x[..., :32]], -1)
    return [(straight + turned.float() * sin.float()).bfloat16()]


def test_rope(device):
    x = torch.randn(2, 24, 4, 64, dtype=torch.bfloat16, device=device).transpose(1, 2)
    cos, sin = torch.randn(2, 24, 64, dtype=torch.bfloat16, device=device)
    with FusionDefinition() as fd:
        ops = fd.ops
        data, cosines, sines = map(fd.from_pytorch, (x, cos, sin))
        cosines, sines = (ops.broadcast_in_dim(table, data.shape(), [2, 3]) for table in (cosines, sines))
        low = ops.slice(data, [0, 0, 0, 0], [*data.shape()[:3], 32])
        high = ops.slice(data, [0, 0, 0, 32], data.shape())
        turned = ops.cat([ops.cast(ops.neg(high), DataType.BFloat16), low], dim=-1)
        fd.add_output(ops.cast(ops.add(ops.mul(data, cosines), ops.mul(turned, sines)), DataType.BFloat16))
    assert len(assert_same_program(fd, rope, x, cos, sin).kernels) == 1
    torch.testing.assert_close(fd.execute([x, cos, sin]), rope(x, cos, sin), rtol=0, atol=0)


@pytest.mark.parametrize("options", [[], ["host_ir_lowering"]])
def test_a_streamed_matmul(device, options):
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, -1], True), fd.define_tensor([-1, -1], True)
        product = fd.ops.matmul(x, w)
        fd.add_output(fd.ops.silu(product))
        product.outer_split(1, 3)
        product.axis(1).parallelize(ParallelType.stream)
    inputs = [torch.randn(5, 7, device=device), torch.randn(7, 12, device=device)]
    assert_same_program(fd, lambda x, w: [F.silu(mf.stream(x @ w, 1, 3))], *inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        (result,) = fd.execute(inputs, _enable_options=options)
    torch.testing.assert_close(result, F.silu(inputs[0] @ inputs[1]))
    assert [event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"] == [[[5, 7], [7, 4]]] * 3


def test_a_stream_inside_another_split():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.exp(x))
        x.outer_split(0, 2).outer_split(1, 3).axis(1).parallelize(ParallelType.stream)
    data = torch.randn(24)
    assert_same_program(fd, lambda x: [mf.stream(x.view(2, 12), 1, 3).view(24).exp()], data)

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import DeviceType, ProfilerActivity, profile

import meshfuse

COMPILERS = {"jit": meshfuse.jit, "torch.compile": lambda function: torch.compile(function, backend=meshfuse.backend)}


def swiglu(gate, up):
    return F.silu(gate) * up


def fused_events(activities, step):
    with profile(activities=activities) as profiler:
        step()
    return [event for event in profiler.events() if event.name.startswith("fused_")]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_cpu_kernels_have_names(compiler):
    x, up = torch.randn(8, 32, requires_grad=True), torch.randn(8, 32)
    report = meshfuse.explain(swiglu, x, up)
    compiled = COMPILERS[compiler](swiglu)

    def step():
        torch.testing.assert_close(*(torch.autograd.grad(f(x, up), x, up) for f in (compiled, swiglu)))

    step()
    names = [event.name for event in fused_events([ProfilerActivity.CPU], step)]
    assert names == ["fused_silu_mul", report.backward.kernels[0].name]


def test_tracing_is_one_event():
    x = torch.randn(8, 32)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        meshfuse.jit(swiglu)(x, x)
    names = [event.name for event in profiler.events()]
    assert {"meshfuse: compiling", "fused_silu_mul"} <= set(names) and "aten::silu" not in names


@pytest.mark.gpu
def test_gpu_kernels_have_names():
    x = torch.randn(8, 32, device="cuda")
    compiled = meshfuse.jit(swiglu)
    compiled(x, x)
    events = fused_events([ProfilerActivity.CPU, ProfilerActivity.CUDA], lambda: compiled(x, x).cpu())
    assert {(event.name, event.device_type) for event in events} == {
        ("fused_silu_mul", DeviceType.CPU),
        ("fused_silu_mul", DeviceType.CUDA),
    }

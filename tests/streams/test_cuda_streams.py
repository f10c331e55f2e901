"""The worker streams of a loop on a GPU."""

import json

import pytest
import torch
import torch.nn.functional as F
from harness import compilations
from torch.profiler import ProfilerActivity, profile

import meshfuse
from meshfuse.runtime.workers import WORKERS
from meshfuse.streams import body

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 100_000_000  # about 50 ms


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    """Without collectives, which take a second GPU, a loop would have one."""
    monkeypatch.setattr(body, "overlaps", lambda loop: True)
    with compilations():
        yield


def mlp(x, up, down):
    return F.gelu(meshfuse.stream(x, 0, 4) @ up) @ down


def operands(rows=256):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(shape, generator=generator).double().cuda() for shape in ((rows, 64), (64, 128), (128, 64))]


def test_a_trace_shows_chunks_on_separate_streams(tmp_path):
    compiled, arguments = meshfuse.jit(mlp), operands()
    compiled(*arguments)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(2):
            compiled(*arguments).neg_()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    in_launch_order = sorted(kernels, key=lambda event: event["args"]["correlation"])
    chunks = [event["args"]["stream"] for event in in_launch_order if "fused_gelu" in event["name"]]
    callers = in_launch_order[-1]["args"]["stream"]
    assert len({callers, *chunks}) == 1 + WORKERS
    assert chunks == chunks[:WORKERS] * (8 // WORKERS)  # they take turns, and the second call has the same ones


def test_workers_fork_from_and_join_the_callers_stream():
    compiled, (x, up, down) = meshfuse.jit(mlp), operands()
    compiled(x, up, down)
    torch.cuda.synchronize()
    with torch.cuda.stream(callers := torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(SLOW_CYCLES)
        late.copy_(x)
        result = compiled(late, up, down).clone()
        assert torch.cuda.current_stream() == callers
    torch.cuda.synchronize()
    torch.testing.assert_close(result, mlp(x, up, down))


def test_freed_memory_is_not_reused_too_soon_and_does_not_pile_up():
    compiled, (x, up, down) = meshfuse.jit(mlp), operands(rows=8192)
    expected = mlp(x, up, down)

    def step():
        result = compiled(x.clone(), up.clone(), down.clone())
        for freed in (x, up, down):  # the allocator gives these the clones' memory
            torch.full_like(freed, torch.nan)
        return (result - expected).abs().max()

    errors = [step().item() for _ in range(3)]
    reserved = torch.cuda.memory_reserved()
    torch.cuda._sleep(SLOW_CYCLES)
    errors += torch.stack([step() for _ in range(20)]).tolist()
    assert all(error < 1e-9 for error in errors)
    assert torch.cuda.memory_reserved() < reserved + 10 * x.nbytes


def test_a_cuda_graph_replays_the_loop():
    compiled, (x, up, down) = meshfuse.jit(mlp, mode="reduce-overhead"), operands()
    for scale in range(1, 6):
        torch.testing.assert_close(compiled(x * scale, up, down), mlp(x * scale, up, down))


@pytest.mark.parametrize("dim", [0, 1])
def test_attention_and_its_gradient_can_be_cut(dim):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(meshfuse.stream(q, dim, 2), k, v, is_causal=True)

    compiled, tensors = meshfuse.jit(attend), torch.randn(3, 3, 4, 40, 64, device="cuda").unbind()
    assert "overlap_chunks" in meshfuse.explain(attend, *tensors).host_program
    torch.testing.assert_close(compiled(*tensors), attend(*tensors))
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    torch.testing.assert_close(*(torch.autograd.grad(each(*leaves), leaves, tensors[0]) for each in (compiled, attend)))

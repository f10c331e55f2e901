"""`PythonProfiler`, and what `torch.profiler` shows of an execution."""

import math
from types import SimpleNamespace

import pytest
import torch

from meshfuse import nvfuser
from meshfuse.nvfuser import PythonProfiler
from meshfuse.nvfuser.timeline import Timeline


def test_a_profile_has_times_and_bytes(define, device):
    x, weight = torch.randn(128, 32, device=device), torch.randn(32, 96, device=device)
    fd = define(lambda ops, x, weight: ops.sum(ops.matmul(x, weight), [1]), x, weight)
    profiles = []
    for _ in range(2):
        with PythonProfiler() as profiler:
            fd.execute([x, weight])
        profiles.append(profiler.profile)
    first, second = profiles
    assert first.compile_time_ms > 0 == second.compile_time_ms and nvfuser.get_fusion_profile() is second

    product, total = second.kernel_profiles
    assert (second.input_bytes, second.output_bytes) == (x.nbytes + weight.nbytes, 4 * 128)
    assert [(each.scheduler, each.input_bytes, each.output_bytes) for each in (product, total)] == [
        ("expr_eval", x.nbytes + weight.nbytes, 4 * 128 * 96),
        ("reduction", 4 * 128 * 96, 4 * 128),
    ]
    assert min(product.time_ms, total.time_ms) > 0 and second.kernel_time_ms < second.time_ms >= second.host_time_ms
    assert total.effective_bandwidth_gbs == pytest.approx(4 * 128 * 97 / total.time_ms / 1e6)
    if device.type == "cuda":
        assert total.registers > 0 and total.grid_str.count(",") == total.block_str.count(",") == 2
        assert 0 < total.percentage_peak_bandwidth < 100

    nvfuser.reset_profiler()
    with pytest.raises(ValueError, match="There is no profile"):
        nvfuser.get_fusion_profile()


def test_a_first_call_shows_only_the_ops_that_ran(define, device):
    x = torch.randn(96, 96, device=device)
    fd = define(lambda ops, x: ops.relu(ops.matmul(x, x)), x)
    with torch.profiler.profile(acc_events=True) as profile, PythonProfiler() as inner:
        fd.execute([x])
    names = [event.name for event in profile.events()]
    assert names.count("aten::mm") == 1 and "aten::relu" not in names and "meshfuse: compiling" in names
    assert inner.profile.time_ms > 0 and math.isnan(inner.profile.kernel_time_ms)  # torch allows one profiler


def test_a_gpu_kernel_counts_for_the_step_that_launched_it():
    def op(name, start, length, number):
        return {"cat": "cpu_op", "name": name, "tid": 1, "ts": start, "dur": length, "args": {"External id": number}}

    def kernel(length, number, grid):
        return {"cat": "kernel", "name": "any", "dur": length, "args": {"External id": number, "grid": grid}}

    ops = [op("region", 0, 90, 1), op("aten::mm", 10, 20, 2), op("aten::copy_", 12, 5, 3), op("fused", 40, 5, 4)]
    kernels = [kernel(1000, 3, [1]), kernel(3000, 2, [2]), kernel(500, 4, [3])]
    steps = [SimpleNamespace(name=name, chunks=None) for name in ("aten.mm.default", "fused")]
    timings = Timeline(0, 0, ops + kernels).timings_of(steps, on_gpu=True)
    assert [(timing.ms, timing.launch["grid"]) for timing in timings] == [(4, [2]), (0.5, [3])]

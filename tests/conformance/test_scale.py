import gc
import os
import sys

import pytest
import torch
from conformance.scale import calls_to_compile, chain, nested_cats, wide_cat
from harness import GPU, device_of, on_devices

import meshfuse

PAST_32_BITS = 2**31 + 4099
ON_REQUEST = pytest.mark.skipif("HUGE_TENSORS" not in os.environ, reason="takes 7 GB; set HUGE_TENSORS=1")


@pytest.mark.slow
@pytest.mark.parametrize(("program", "size"), [(chain, 1200), (wide_cat, 200), (nested_cats, 60)])
def test_twice_the_program_takes_twice_the_work(program, size):
    assert calls_to_compile(program, size) < 2.4 * calls_to_compile(program, size // 2)


def _memory_in_use(device):
    """Python's blocks, and bytes of tensors on a GPU or of the whole process on the CPU."""
    gc.collect()
    if device == "cuda":
        return sys.getallocatedblocks(), torch.cuda.memory_allocated()
    with open("/proc/self/statm") as pages:
        return sys.getallocatedblocks(), int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth(device, warm_up, work):
    warm_up()
    before = _memory_in_use(device)
    work()
    return [after - earlier for earlier, after in zip(before, _memory_in_use(device))]


@pytest.mark.slow
@on_devices
def test_a_hundred_thousand_calls_leak_nothing(target):
    compiled, x = meshfuse.jit(lambda x: (x.softmax(1) @ x).relu()), torch.rand(8, 8, device=target)

    def call(times):
        for _ in range(times):
            compiled(x)

    blocks, nbytes = _growth(target, lambda: call(1000), lambda: call(100_000))
    assert blocks < 1000 and nbytes < 1_000_000  # the smallest allocation, if lost in each call, would be 3 MB


@pytest.mark.slow
@on_devices
def test_shapes_without_end_leak_nothing(target):
    """Launch plans are remembered for a bounded number of shapes, so only growth past that many is a leak."""
    compiled = meshfuse.jit(lambda x: x.softmax(1) * 2)

    def call(rows):
        for count in rows:
            compiled(torch.rand(count, 8, device=target))

    blocks, nbytes = _growth(target, lambda: call(range(2, 3000)), lambda: call(range(2, 5000)))
    assert blocks < 1000 and nbytes < 1_000_000


@pytest.mark.parametrize("target", [pytest.param("cpu", marks=ON_REQUEST), GPU])
def test_tensors_past_32_bit_indices(target):
    x = torch.zeros(PAST_32_BITS, dtype=torch.int8, device=device_of(target))
    places = torch.tensor([5, 2**31 - 1, 2**31, PAST_32_BITS - 2], device=x.device)
    x[places] = torch.tensor([1, 2, 3, 4], dtype=torch.int8, device=x.device)

    def matrix(x):
        return x[3:].view(-1, 4096)

    reads = meshfuse.jit(lambda x, at: (x.sum(), x.argmax(), x[at], matrix(x).amax(1), matrix(x).amax(0)))
    total, peak, gathered, rows, columns = reads(x, places)
    assert (total.item(), peak.item(), gathered.tolist()) == (10, PAST_32_BITS - 2, [1, 2, 3, 4])
    assert torch.equal(rows, matrix(x).amax(1)) and torch.equal(columns, matrix(x).amax(0))

    shifted = meshfuse.jit(lambda x: torch.cat([x[1:], x[:1]]) + 1)(x)
    assert shifted[places - 1].tolist() == [2, 3, 4, 5]
    meshfuse.jit(lambda shifted, x: shifted[:-1].sub_(x[1:]))(shifted, x)
    assert [bound.item() for bound in shifted.aminmax()] == [1, 1]


@on_devices
def test_strides_past_32_bits(target):
    """Few elements, far apart. Memory that is never touched costs the CPU nothing."""
    x = torch.empty(2**32 + 64, dtype=torch.int8, device=target).as_strided((3, 64), (2**31, 1))
    x.copy_(torch.arange(192).view(3, 64) - 96)
    doubled, sums = meshfuse.jit(lambda x: (x * 2, x.sum(0)))(x)
    assert torch.equal(doubled, x * 2) and torch.equal(sums, x.sum(0))

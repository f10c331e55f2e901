"""No CUDA plan asks for more than a device has."""

import functools
import itertools
from dataclasses import dataclass

import pytest
import torch
from harness import check, on_targets

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import ARGMAX, MAX, SUM
from meshfuse.graph.ir import Input, Output, TensorType, position
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.symbolic import Symbol
from meshfuse.kernel.specialize import with_sizes
from meshfuse.pipeline import compile_graph
from meshfuse.targets import installed_target, planning
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.source import header
from meshfuse.targets.cuda.target import CudaTarget
from meshfuse.targets.launch import Launchers


@dataclass(frozen=True)
class Limits:
    multiprocessors: int
    shared_kib: int  # in a block
    resident_threads: int  # in a multiprocessor
    resident_blocks: int
    cluster: int


# From `cuda::arch_traits` in NVIDIA's CCCL. Eight blocks are the largest cluster that is portable.
DEVICES = {
    80: Limits(108, 163, 2048, 32, 1),
    86: Limits(82, 99, 1536, 16, 1),
    89: Limits(128, 99, 1536, 24, 1),
    90: Limits(132, 227, 2048, 32, 8),
    100: Limits(148, 227, 2048, 32, 8),
    120: Limits(170, 99, 1536, 24, 8),
}
ROWS, LENGTH = Symbol("rows", 2), Symbol("length", 2)
# Every other one is misaligned.
LENGTHS = [8 * round(1.2**power) + power % 2 for power in range(66)]


def centred(dim, *xs):
    """Every operand waits on chip for the second pass."""
    return [x.widened() - x.widened().reduce(SUM, [dim]) for x in xs]


def peaks(dim, *xs):
    """Their states are wide."""
    places = xs[0].builder.iota(position(dim, xs[0].shape), xs[0].shape, xs[0].device)
    return [x.widened() - x.widened().reduce(ARGMAX, [dim], places) for x in xs]


KINDS = {
    "rows": functools.partial(centred, 1),
    "columns": functools.partial(peaks, 0),
    "rows and columns": lambda *xs: [(x.widened() - x.widened().reduce(MAX, [1])).reduce(SUM, [0]) for x in xs],
    "transposes": lambda *xs: [x.permute([1, 0]) for x in xs],
}
OPERANDS = {
    "one half": [torch.bfloat16],
    "a float and a byte": [torch.float32, torch.int8],
    "seven doubles": [torch.float64] * 7,
}


def largest_kernel(kind, dtypes):
    """Its operands all depend on the first, so that they share a kernel."""
    builder = Builder()
    types = [TensorType((ROWS, LENGTH), dtype, torch.device("cpu")) for dtype in dtypes]
    first, *others = (
        Tensor(builder, builder.add(Input(dense_strides(type.shape), number), [], type))
        for number, type in enumerate(types)
    )
    results = KINDS[kind](first, *(x + first.to(x.dtype) for x in others))
    graph = builder.finish([Output(result.stored(distinct=True).node) for result in results])
    return max(
        (named.kernel for named in compile_graph(graph, installed_target, build=False).host.kernels),
        key=lambda k: len(k.scalars),
    )


def assert_fits(entry, plan, limits):
    geometry = entry.geometry
    blocks, cluster, threads = map(plan.size, (geometry.blocks, geometry.cluster, geometry.x * geometry.y))
    bound = threads if isinstance(geometry.x * geometry.y, int) else geometry.most_threads
    assert plan.size(entry.shared_bytes) <= limits.shared_kib * 1024
    assert 0 < threads <= bound <= 1024
    assert bound * geometry.blocks_per_sm <= limits.resident_threads
    assert geometry.blocks_per_sm <= limits.resident_blocks
    assert 0 < blocks < 2**31
    assert cluster <= limits.cluster and blocks % cluster == 0


def check_plans(kernel, all_sizes):
    sources = {}  # a variant takes the same memory and threads on every device
    for (architecture, limits), sizes in itertools.product(DEVICES.items(), all_sizes):
        target = CudaTarget(Gpu(architecture, limits.multiprocessors, limits.shared_kib * 1024))
        variant, plan = Launchers("kernel", kernel, target)._plan(sizes, frozenset())
        if variant not in sources:
            sources[variant] = target.emit("kernel", variant)
            assert "__shared__" not in sources[variant].text  # it is all dynamic, and so all counted
        for entry in sources[variant].details:
            assert_fits(entry, plan, limits)


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("kind", KINDS)
def test_plans_for_sizes_that_vary(kind, operands):
    kernel = largest_kernel(kind, OPERANDS[operands])
    check_plans(kernel, itertools.product((3, 5000), LENGTHS))


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize(
    "kind, rows, length",
    [("rows", 5000, 255), ("columns", 30, 4096), ("rows and columns", 5000, 1001), ("transposes", 1001, 1001)],
)
def test_plans_that_only_fixed_sizes_get(kind, rows, length, operands):
    kernel = largest_kernel(kind, OPERANDS[operands])
    check_plans(kernel.rewritten(with_sizes(kernel, dict(zip(kernel.symbols, (rows, length))))), [()])


def test_the_headers_take_no_shared_memory_of_their_own():
    lines = (header("hardware.cuh") + header("prelude.cuh")).splitlines()
    assert all(line.startswith("extern") for line in lines if "__shared__" in line)


def test_a_cat_of_many_tensors_fits_the_arguments_of_a_launch():
    builder, type = Builder(), TensorType((3,), torch.float32, torch.device("cpu"))
    pieces = [Tensor(builder, builder.add(Input((1,), number), [], type)) for number in range(600)]
    program = compile_graph(
        builder.finish([Output(builder.cat(pieces, 0).stored(distinct=True).node)]), installed_target
    )
    assert all(8 * len(named.kernel.buffers) < 4096 for named in program.host.kernels)
    assert torch.equal(program.run(list(torch.arange(1800.0).split(3)))[0], torch.arange(1800.0))


@on_targets
def test_a_row_that_rounds_up_past_99_kib(target):
    def centre(x, mask):
        return (x - (x * mask).sum(-1, keepdim=True)) * mask

    x = torch.randint(-4, 5, (2, 140_000), generator=torch.Generator().manual_seed(0)).float()
    check(target, centre, x, x > -2, exact=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_variations_that_follow_a_guess_fit_too(kind, monkeypatch):
    kernel = largest_kernel(kind, OPERANDS["a float and a byte"])
    kernel = kernel.rewritten(with_sizes(kernel, dict(zip(kernel.symbols, (3000, 4096)))))
    limits, listed = DEVICES[86], []
    target = CudaTarget(Gpu(86, limits.multiprocessors, limits.shared_kib * 1024))
    launchers = Launchers("kernel", kernel, target)
    monkeypatch.setattr(planning, "choose", lambda plans: listed.extend(planning.distinct(plans)) or listed[0])
    launchers._plan((), frozenset())
    assert len(listed) > 8
    for plan in listed:
        monkeypatch.setattr(planning, "choose", lambda _, plan=plan: plan)
        for entry in target.emit("kernel", launchers._plan((), frozenset())[0]).details:
            assert_fits(entry, plan, limits)

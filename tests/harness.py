"""Compiles a function for one of the targets, runs it, and compares it with eager."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from shim import ShimTarget
from torch.utils._pytree import tree_leaves, tree_map_only
from traces import trace_of

from meshfuse import targets
from meshfuse.frontend.calling import warm_start
from meshfuse.frontend.calling.compiler import Compiler
from meshfuse.frontend.jit import graphs
from meshfuse.frontend.jit.kept import store
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Processor, host_processor
from meshfuse.targets.cpu.planning import measures
from meshfuse.targets.cpu.target import CpuTarget
from meshfuse.targets.cuda.machine import HOPPER_SHARED_BYTES, Gpu

_AVX2 = Processor("haswell", "+avx,+avx2,+fma,+f16c")
_PORTABLE = Processor("generic", "")
_STAND_INS = {
    "shim": ShimTarget(),
    "shim-sm80": ShimTarget(Gpu(architecture=80, multiprocessors=4)),
    "shim-hopper": ShimTarget(Gpu(architecture=90, multiprocessors=4, shared_bytes=HOPPER_SHARED_BYTES)),
    "avx2": CpuTarget(_AVX2),
    "portable": CpuTarget(_PORTABLE),
    "non-temporal": CpuTarget(replace(host_processor(), last_cache_bytes=0)),
}

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
AVX2 = pytest.param("avx2", marks=pytest.mark.skipif(not host_processor().has("avx2"), reason="needs AVX2"))
on_devices = pytest.mark.parametrize("target", ["cpu", GPU])
on_targets = pytest.mark.parametrize("target", ["cpu", "shim", GPU])
on_every_processor = pytest.mark.parametrize("target", ["cpu", AVX2, "portable", "shim", GPU])


def device_of(target):
    return "cuda" if target == "cuda" else "cpu"


@contextlib.contextmanager
def generating_for(target):
    """Within this, CPU tensors are computed by the named target."""
    with contextlib.ExitStack() as stack:
        if target in _STAND_INS:
            stack.enter_context(mock.patch.object(targets, "target_for", lambda device: _STAND_INS[target]))
        if target == "non-temporal":  # short rows too are peeled
            stack.enter_context(mock.patch.object(measures, "PEELED_ROW", WIDEST_VECTOR))
        yield


def copy_to(device, tensor):
    """With the same strides and offset."""
    storage = tensor.untyped_storage()
    whole = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0).to(device, copy=True)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def compilations():
    """A list of what is compiled within this, on one device or a mesh. No graph or trace comes from the cache."""
    made = []

    def keeping(function):
        def call(*args):
            made.append(function(*args))
            return made[-1]

        return call

    with (
        mock.patch.object(warm_start, "graph_key", lambda *_: None),
        mock.patch.object(store, "frame_key", lambda *_: None),
        mock.patch.object(Compiler, "compile", keeping(Compiler.compile)),
        mock.patch.object(graphs, "compile_on_mesh", keeping(graphs.compile_on_mesh)),
    ):
        yield made


def report_and_result(run, *arguments):
    """`run` makes the first call of a jitted function, which must be one graph. `explain` would trace it again."""
    with compilations() as made:
        result = run(*arguments)
    (compilation,) = made
    return graphs.report_of(compilation), result


def report_and_shared_result(run, function, args, device):
    """`run` calls the jitted function once, on arguments like `args`. Its trace is shared among targets."""
    with trace_of(function, args, device) as trace, compilations() as made:
        result = run(trace.jitted)
        (trace.compilation,) = made or [trace.compilation]
        return graphs.report_of(trace.compilation), result


def _run(function, args, device):
    args = tree_map_only(torch.Tensor, lambda tensor: copy_to(device, tensor), args)
    results = tree_leaves(function(*args))
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    roots = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    gradients = torch.autograd.grad(roots, [x for x in inputs if x.requires_grad], seeds) if roots else ()
    return results, inputs, gradients


def _widened(function):
    def run(*args):
        results = function(*tree_map_only(torch.Tensor, torch.Tensor.double, args))
        return tree_map_only(torch.Tensor, lambda result: result.to(args[0].dtype), results)

    return run


def check(target, function, *args, exact=False, fallbacks=(), in_float64=False, eager_on=None, **tolerances):
    """Compare results, strides, updated arguments and gradients with eager's, and return the report.

    With `in_float64`, eager computes in float64 and rounds its results to the first argument's dtype. `eager_on` names
    another device for eager than the target's.
    """
    device = device_of(target)
    with generating_for(target):
        report, actual = report_and_shared_result(lambda jitted: _run(jitted, args, device), function, args, device)
    expected = _run(_widened(function) if in_float64 else function, args, eager_on or device)
    tolerances = {"rtol": 0, "atol": 0} if exact else tolerances
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=eager_on is None, **tolerances)
    for ours, eagers in zip(actual[0], expected[0]):
        if isinstance(eagers, torch.Tensor) and eagers.numel():
            dims = [dim for dim, extent in enumerate(eagers.shape) if extent > 1]
            assert [ours.stride(dim) for dim in dims] == [eagers.stride(dim) for dim in dims]
    assert report.fallbacks + (report.backward.fallbacks if report.backward else []) == list(fallbacks)
    return report

"""Runs one entry of PyTorch's OpInfo database through the compiler, and compares it with eager."""

import contextlib
import random
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from conformance.compare import (
    has_strides_of,
    in_float64,
    is_as_accurate,
    is_close,
    significant_strides,
    traced_results,
)
from torch.testing._internal import common_methods_invocations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import meshfuse
from meshfuse.frontend.calling.compiled_graph import CompiledGraph

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}

# These return whatever was in memory.
_UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")
# These may give the index of any of several equal elements.
_FREE_AMONG_TIES = ("topk", "sort", "kthvalue", "median")


@dataclass(frozen=True)
class Variant:
    name: str
    dtype: torch.dtype
    noncontiguous: bool = False
    gradients: bool = False


VARIANTS = (
    Variant("float32", torch.float32),
    Variant("bfloat16", torch.bfloat16),
    Variant("int64", torch.int64),
    Variant("bool", torch.bool),
    Variant("noncontiguous", torch.float32, noncontiguous=True),
    Variant("gradients", torch.float32, gradients=True),
)


@dataclass
class Outcome:
    """Each sample is counted as passed, failed, untraceable, or rejected by eager."""

    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    fallbacks: set = field(default_factory=set)
    library_calls: set = field(default_factory=set)
    introduced: set = field(default_factory=set)  # fallbacks that eager does not call: parts of a decomposed op


class Untraceable(Exception):
    """PyTorch's front end gave up before the compiler saw a graph."""


class _Calls(TorchDispatchMode):
    """Collects the names of the ops that eager calls."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(_plain_name(str(op)))
        return op(*args, **kwargs or {})


def _plain_name(op):
    """The same for its overloads, and in place."""
    return ".".join(op.split(".")[:2]).rstrip("_")


def check_entry(name, device="cpu", samples=None, seed=0):
    """`samples` is how many to draw at random for each variant. None means all."""
    entry, outcome = ENTRIES[name], Outcome()
    for variant in VARIANTS:
        for number, sample in _samples(entry, variant, device, samples, seed):
            try:
                with warnings.catch_warnings(action="ignore"), _without_fixed_seeds():
                    verdict = _check_sample(entry, variant, sample, outcome)
            except Untraceable:
                verdict = "untraceable"
            except Exception as error:
                verdict = "failed"
                outcome.failures.append(f"{variant.name} sample {number}: {type(error).__name__}: {error}"[:600])
            outcome.counts[verdict] += 1
    return outcome


def _samples(entry, variant, device, count, seed):
    supported = entry.supported_backward_dtypes if variant.gradients else entry.supported_dtypes
    if variant.dtype not in supported(device) or (variant.gradients and not entry.supports_autograd):
        return []
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        numbered = list(enumerate(entry.sample_inputs(device, variant.dtype, requires_grad=variant.gradients)))
    if count is not None and count < len(numbered):
        numbered = random.Random(f"{entry.full_name} {variant.name} {seed}").sample(numbered, count)
    if variant.noncontiguous:
        return [(number, sample.noncontiguous()) for number, sample in numbered if _is_dense(sample)]
    return numbered


def _is_dense(sample):
    tensors = [leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor)]
    return all(tensor.layout == torch.strided for tensor in tensors)


def _without_fixed_seeds():
    """The database wraps random ops in code that saves the generator's state, which cannot be traced."""
    return mock.patch.object(common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))


def _check_sample(entry, variant, sample, outcome):
    arguments = ((sample.input, *sample.args), sample.kwargs)

    def function(args, kwargs):
        return entry.op(*args, **kwargs)

    def run(callable, arguments):
        return _results_and_gradients(callable, arguments, sample.output_process_fn_grad, variant.gradients)

    state = _generator_state(sample)
    try:
        expected = run(function, arguments)
    except Exception:
        return "rejected by eager"
    has_arbitrary_values = entry.name.startswith(_UNINITIALISED) or state != _generator_state(sample)

    with _compiled_graphs() as graphs:
        actual = run(meshfuse.jit(function), arguments)
    for report in (graph.report() for graph in graphs):
        outcome.fallbacks.update(report.fallbacks)
        outcome.library_calls.update(report.library_calls)
    fallbacks = {_plain_name(name) for graph in graphs for name in graph.report().fallbacks}
    if fallbacks and all(leaf.numel() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)):
        with _Calls() as calls, contextlib.suppress(RuntimeError):  # a few ops of eager's fail under any mode
            run(function, arguments)
        outcome.introduced.update(fallbacks - calls.names)

    for part in ("results", "gradients"):
        assert len(actual[part]) == len(expected[part]), f"{len(actual[part])} {part}, not {len(expected[part])}"
        for number, (ours, eagers) in enumerate(zip(actual[part], expected[part])):
            if not isinstance(eagers, torch.Tensor):
                torch.testing.assert_close(ours, eagers, equal_nan=True)
            elif has_arbitrary_values:
                assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
            elif entry.name in _FREE_AMONG_TIES and not is_close(ours, eagers) and _has_ties(sample.input):
                assert (part, number) != ("results", 0), "the values differ"
                _assert_picks(sample.input, *actual["results"])
            elif not is_close(ours, eagers):
                precise = run(function, in_float64(arguments))[part][number]
                if not is_as_accurate(ours, eagers, precise):
                    torch.testing.assert_close(ours, eagers, equal_nan=True, msg=lambda text, at=part: f"{at}: {text}")
    for number, (ours, eagers) in enumerate(zip(actual["results"], expected["results"])):
        if isinstance(eagers, torch.Tensor) and significant_strides(ours) != significant_strides(eagers):
            traced = traced_results(function, *arguments)[number]
            assert has_strides_of(ours, traced), f"strides {ours.stride()}, not {eagers.stride()}"
            return "passed with the strides that tracing predicts"
    return "passed"


def _has_ties(x):
    return x.unique().numel() < x.numel()


def _assert_picks(x, values, indices):
    """The indices lead to the values, along some dim."""

    def picks(dim):
        at = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
        fits = all(at.shape[other] == x.shape[other] for other in range(x.dim()) if other != dim)
        return fits and at.max() < x.shape[dim] and torch.equal(x.gather(dim, at).view_as(values), values)

    assert any(picks(dim) for dim in range(x.dim())), "the indices do not lead to the values"


def _generator_state(sample):
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]


def _own_copy(tensor):
    """With the same strides and offset, since some entries write to their arguments or read around them."""
    if tensor.layout != torch.strided:
        return tensor
    copy = tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(tensor.requires_grad)


def _results_and_gradients(function, arguments, differentiable_part, with_gradients):
    arguments = tree_map_only(torch.Tensor, _own_copy, arguments)
    result = function(*arguments)
    inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    gradients = _gradients(differentiable_part(result), inputs) if with_gradients else []
    return {"results": tree_leaves(result), "gradients": gradients}


def _gradients(result, inputs):
    roots = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not roots or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(root.shape, generator=generator).to(root.device, root.dtype) for root in roots]
    gradients = torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, gradients)]


@contextlib.contextmanager
def _compiled_graphs():
    """Collects the graphs compiled within it, and tells PyTorch's failures to trace from ours."""
    graphs, original = [], CompiledGraph.__init__

    def recording(self, *args, **kwargs):
        graphs.append(self)
        original(self, *args, **kwargs)

    try:
        with mock.patch.object(CompiledGraph, "__init__", recording):
            yield graphs
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if graphs or any(file.endswith("meshfuse/frontend/decompositions.py") for file in files):
            raise
        raise Untraceable from error

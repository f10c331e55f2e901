"""Compiles a function with `torch.compile`, and compares all that a caller can see with eager."""

import contextlib
from unittest import mock

import torch
from harness import copy_to
from torch.utils._pytree import tree_leaves, tree_map_only

import meshfuse
from meshfuse.frontend.calling.compiled_graph import CompiledGraph


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=meshfuse.backend, **({"fullgraph": True} | options))


@contextlib.contextmanager
def reports():
    """A list that, on leaving, holds the report of each graph that was compiled meanwhile."""
    found = []
    with (
        mock.patch.object(CompiledGraph, "__init__", autospec=True, side_effect=CompiledGraph.__init__) as constructor,
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found
    found += [call.args[0].report() for call in constructor.call_args_list]


def _all_of_the_storage(tensor):
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _observe(function, args, device):
    args = tree_map_only(torch.Tensor, lambda tensor: copy_to(device, tensor), args)
    results = tree_leaves(function(*args))
    inputs, outputs = ([x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in (args, results))
    roots, leaves = ([x for x in tensors if x.requires_grad] for tensors in (outputs, inputs))
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    return {
        "results": results,
        "strides": [
            [stride for stride, extent in zip(x.stride(), x.shape) if extent > 1] for x in outputs if x.numel()
        ],
        "arguments": [_all_of_the_storage(x) for x in inputs],
        "gradients": torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else (),
    }


def check_calls(device, function, *calls, **options):
    """Each of `calls` is a tuple of arguments. Returns the fallbacks of all the graphs."""
    ours = compiled(function, **options)
    with reports() as found:
        actual = [_observe(ours, args, device) for args in calls]
    torch.testing.assert_close(actual, [_observe(function, args, device) for args in calls], equal_nan=True)
    assert found
    return [op for report in found for op in report.fallbacks]

"""Runs a random program compiled and in eager, and compares everything that a caller can see."""

import random
import warnings
from dataclasses import replace

import torch
from conformance.compare import has_strides_of, significant_strides, traced_results
from conformance.guarded import GuardedMemory
from conformance.steps import placements_along
from harness import copy_to, device_of, generating_for
from on_mesh import place, whole
from torch.utils._pytree import tree_leaves, tree_map

import meshfuse

_LARGEST_EXACT_SUM = 2**24
_MOST_ELEMENTS = 2**24  # a lookup can multiply two long axes
_EXACT, _ROUNDED = {"rtol": 0, "atol": 0}, {"rtol": 1e-4, "atol": 1e-5}
_SUMMED = {"rtol": 1e-3, "atol": 1e-3}  # a broadcast argument's gradient adds up many float32 terms


def _through_dynamo(function):
    torch.compiler.reset()
    return torch.compile(function, backend=meshfuse.backend)


COMPILERS = {"jit": meshfuse.jit, "torch.compile": _through_dynamo}


def check_program(program, target, compiler="jit"):
    """Returns how many of its calls were compared. Eager rejects some, and the sums of others are not exact."""
    device, memory = device_of(target), GuardedMemory(program.placement)
    compared = 0
    with warnings.catch_warnings(action="ignore"), generating_for(target), memory.serving_programs():
        function = program.function()
        compiled = COMPILERS[compiler](function)
        for extents in program.calls:
            if not _is_exact_in_eager(program, extents):
                continue
            inputs = program.inputs(extents)
            eagers = [copy_to(device, x).detach() for x in inputs]
            ours = [memory.copy_of(x) if device == "cpu" else copy_to(device, x).detach() for x in inputs]
            _compare(program, compiled(*ours), ours, function(*eagers), eagers)
            memory.assert_intact()
            memory.release()
            compared += 1
    return compared


def check_gradients(program, target, compiler="jit"):
    """In float64, with each argument copied first, since a leaf cannot be updated in place."""
    program = replace(program, arguments=tuple(replace(x, dtype=torch.float64) for x in program.arguments))
    device, of_copies = device_of(target), program.function()

    def function(*args):
        return of_copies(*(x.clone() for x in args))

    compared = 0
    with warnings.catch_warnings(action="ignore"), generating_for(target):
        compiled = COMPILERS[compiler](function)
        for extents in program.calls:
            inputs = [copy_to(device, x).detach().requires_grad_() for x in program.inputs(extents)]
            if _is_exact_in_eager(program, extents) and (expected := _eagers_gradients(function, inputs)):
                torch.testing.assert_close(_gradients(compiled, inputs), expected, equal_nan=True, **_SUMMED)
                compared += 1
    return compared


def _gradients(function, inputs):
    results = [x for x in tree_leaves(function(*inputs)) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randint(-2, 3, x.shape, generator=generator).to(x) for x in results]
    return torch.autograd.grad(results, inputs, tangents, materialize_grads=True) if results else ()


def _eagers_gradients(function, inputs):
    try:
        return _gradients(function, inputs)
    except RuntimeError:  # an op has no derivative, or an update overwrote what its backward needs
        return ()


def check_program_on_mesh(program, mesh, seed):
    """Each argument is cut along a random dim, or replicated. Only values are compared, since DTensors are dense."""
    extents, choose = program.calls[0], random.Random(seed).choice
    if not _is_exact_in_eager(program, extents):
        return 0
    eagers = [x.clone(memory_format=torch.contiguous_format) for x in program.inputs(extents)]
    ours = [place(x, mesh, placements_along(choose([*range(x.dim()), None]))) for x in eagers]
    with warnings.catch_warnings(action="ignore"):
        function = program.function(mesh=mesh)
        actual, expected = tree_map(whole, (*meshfuse.jit(function)(*ours), ours)), (*function(*eagers), eagers)
    for our_values, eagers_values, tolerances in zip(actual, expected, (_EXACT, _ROUNDED, _EXACT)):
        torch.testing.assert_close(our_values, eagers_values, equal_nan=True, **tolerances)
    return 1


def _is_exact_in_eager(program, extents):
    try:
        values = program.function(returning="locals()")(*program.inputs(extents))
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return False
    if any(value.numel() > _MOST_ELEMENTS for value in values.values()):
        return False
    floats = [value for value in values.values() if value.is_floating_point()]
    return all(value.double().abs().nansum() < _LARGEST_EXACT_SUM for value in floats)


def _compare(program, actual, our_inputs, expected, eagers_inputs):
    for names, our_results, eagers_results, tolerances in zip(
        (program.exact_results, program.rounded_results), actual, expected, (_EXACT, _ROUNDED)
    ):
        for name, ours, eagers in zip(names, our_results, eagers_results, strict=True):
            torch.testing.assert_close(ours, eagers, equal_nan=True, msg=f"{name}: {{}}".format, **tolerances)
            if significant_strides(ours) != significant_strides(eagers):
                (traced,) = traced_results(program.function(returning=name), *eagers_inputs)
                assert has_strides_of(ours, traced), f"{name} has other strides"
    for number, (ours, eagers) in enumerate(zip(our_inputs, eagers_inputs)):
        assert torch.equal(_whole_storage(ours), _whole_storage(eagers)), f"x{number} is left with other values"
    assert _sharing([*our_inputs, *actual[0]]) == _sharing([*eagers_inputs, *expected[0]]), "other tensors are aliased"


def _whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _sharing(tensors):
    """For each tensor, the first one that has the same storage."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    return [addresses.index(address) for address in addresses]

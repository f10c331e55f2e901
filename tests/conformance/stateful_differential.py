"""Runs a stateful program compiled and in eager, and after each call compares results, gradients and Python state."""

import contextlib
import sys
import types
import warnings

import torch
from conformance.differential import COMPILERS
from torch._dynamo.symbolic_convert import _import_module
from torch.utils._pytree import tree_flatten

_TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.float64: {"rtol": 1e-9, "atol": 1e-9}}


class Difference(AssertionError):
    """A call returned, with another outcome than eager's."""


def check_stateful_program(program, compiler):
    """Returns how many of its calls were compared, or 0 if a part was left to Python or PyTorch cannot trace it."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            compared = _check_runs(program, COMPILERS[compiler])
        except Exception as failure:
            if compiler == "jit" or not _is_raised_by_tracing_alone(failure, program):
                raise
            return 0
    return 0 if any("without fusion" in str(warning.message) for warning in caught) else compared


def _is_raised_by_tracing_alone(failure, program):
    """Whether `torch.compile` refuses the program in the same way with a backend that compiles nothing."""
    try:
        _check_runs(program, torch.compile(backend="aot_eager"))
    except Exception as theirs:
        return type(theirs) is type(failure) and not isinstance(theirs, Difference)
    return False


def _check_runs(program, compiler):
    return sum(_check_run(program, number, compiler) for number in range(len(program.runs)))


def _check_run(program, run, compiler):
    torch.compiler.reset()
    _import_module.cache_clear()  # every program has the same name, so that `jit` looks at the others' kept traces
    with _loaded(program, compiler, "ours") as ours, _loaded(program, lambda function: function, "eagers") as eagers:
        for number, call in enumerate(program.runs[run]):
            try:
                expected = _outcome(program, call, eagers)
            except RuntimeError:  # a write has overwritten what the backward needs
                return number
            actual = _outcome(program, call, ours)
            for name in expected:
                try:
                    _assert_same(actual[name], expected[name], name)
                except AssertionError as difference:
                    raise Difference(f"after call {number} of run {run}, {difference}") from None
    return len(program.runs[run])


@contextlib.contextmanager
def _loaded(program, compiler, whose):
    """As a module that can be imported, which is how Dynamo reaches a function's globals."""
    name = f"stateful_program_{whose}"
    module = sys.modules[name] = types.ModuleType(name)
    module.compiler = compiler
    try:
        exec(program.source, vars(module))
        yield module
    finally:
        del sys.modules[name]


def _outcome(program, call, module):
    """All that the caller can see after the call, by name."""
    names = vars(module)
    exec("\n".join(call.changes), names)
    results = eval(call.expression, names)
    state = {expression: eval(expression, names) for expression in program.state}
    if roots := [result for result in results if result.requires_grad]:
        torch.autograd.backward(roots, [module.matrix(len(root)).detach() for root in roots])
    leaves = {"x": module.x} | {name: value for name, value in state.items() if isinstance(value, torch.nn.Parameter)}
    return {"the results": results} | state | {f"the gradient of {name}": leaf.grad for name, leaf in leaves.items()}


def _assert_same(actual, expected, name):
    (our_leaves, our_structure), (eagers_leaves, eagers_structure) = tree_flatten(actual), tree_flatten(expected)
    assert our_structure == eagers_structure, f"{name}: {actual}, where eager has {expected}"
    for ours, eagers in zip(our_leaves, eagers_leaves):
        assert type(ours) is type(eagers), f"{name}: {ours!r}, where eager has {eagers!r}"
        if isinstance(eagers, torch.Tensor):
            assert ours.requires_grad == eagers.requires_grad, f"{name}: requires_grad is {ours.requires_grad}"
            torch.testing.assert_close(ours, eagers, msg=f"{name}: {{}}".format, **_TOLERANCES[eagers.dtype])
        elif not callable(eagers):
            assert ours == eagers, f"{name}: {ours!r}, where eager has {eagers!r}"

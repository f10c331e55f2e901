"""Calling compiled graphs directly, where AOTAutograd's wrappers would take microseconds to do nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from meshfuse.frontend.calling.compiled_graph import CompiledBackward
from meshfuse.frontend.calling.compiler import Compilation
from meshfuse.frontend.torch_internals import (
    autocast_disabled,
    autograd_step,
    is_any_autocast_enabled,
    native_apply,
    next_autograd_step,
    set_grad_enabled,
    view_base,
)
from meshfuse.frontend.tracing.convention import Convention, Runner
from meshfuse.frontend.tracing.dynamo import untraced


def can_run(compilation: Compilation, inputs: Sequence[Any]) -> bool:
    """Whether the graphs can be called without AOTAutograd's wrappers."""
    convention, backward = compilation.convention, compilation.backward
    if convention.needs_wrappers or convention.has_effects or convention.inputs != len(inputs):
        return False
    return backward is None or backward.knows_tangent_layouts


def fastest_runner(compilation: Compilation, inputs: Sequence[Any]) -> Runner:
    """For calls with the present grad mode and autocast state, and plain tensors like `inputs`.

    Dynamo's guards see to that, so each layer is chosen here, once, and most calls need none.
    """
    convention, backward = compilation.convention, compilation.backward
    if not can_run(compilation, inputs):
        assert compilation.general is not None
        return _accepting_absent_gradients(compilation.general) if backward else compilation.general

    run = compilation.forward.run
    requires_grad = [isinstance(value, torch.Tensor) and value.requires_grad for value in inputs]
    if is_any_autocast_enabled():
        run = without_autocast(run)
    if backward:
        run = _with_autograd(run, backward, convention, requires_grad)
    elif torch.is_grad_enabled() and any(requires_grad):
        run = without_grad(run)
    if convention.versioned_inputs:
        run = counting_writes(run, convention.versioned_inputs)
    return run


def _accepting_absent_gradients(general: Runner) -> Runner:
    """AOTAutograd's runner, with autograd told not to fill in zeros for a result that gets no gradient."""

    def call(args: list[Any]) -> list[Any]:
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        first_step = next_autograd_step()
        results = general(args)
        # A result that is a view, and an argument that is written, are a few steps past the function.
        steps = [x.grad_fn for x in (*results, *tensors) if isinstance(x, torch.Tensor)]
        for step in steps:
            if step is None or autograd_step(step) < first_step:
                continue
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                step.set_materialize_grads(False)
                break
            steps.extend(earlier for earlier, _ in step.next_functions)
        return results

    return call


def without_autocast(run: Runner) -> Runner:
    def call(args: list[Any]) -> list[Any]:
        with autocast_disabled():  # its casts are in the graph
            return run(args)

    return call


def without_grad(run: Runner) -> Runner:
    def call(args: list[Any]) -> list[Any]:
        set_grad_enabled(False)
        try:
            return run(args)
        finally:
            set_grad_enabled(True)

    return call


def counting_writes(run: Runner, written: Sequence[int]) -> Runner:
    def call(args: list[Any]) -> list[Any]:
        torch.autograd.graph.increment_version([args[position] for position in written])
        return run(args)

    return call


def _with_autograd(
    forward: Runner, backward: CompiledBackward, convention: Convention, requires_grad: list[bool]
) -> Runner:
    differentiable, count = convention.differentiable, convention.results
    constant = [position for position in range(count) if position not in differentiable]
    # Autograd would otherwise walk into the history of an argument that gets no gradient, which may be freed.
    detached = [position for position in backward.inputs_without_gradient if requires_grad[position]]

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *args: Any) -> tuple[Any, ...]:
            outputs = forward([*args])
            sizes_start = len(outputs) - convention.saved_sizes
            context.sizes = outputs[sizes_start:]
            context.save_for_backward(*map(_not_a_view, outputs[count:sizes_start]))
            context.set_materialize_grads(False)
            results = outputs[:count]
            for position in differentiable:
                results[position] = _not_a_view(results[position])
            if constant:
                tensors = [results[position] for position in constant if isinstance(results[position], torch.Tensor)]
                context.mark_non_differentiable(*tensors)
            return tuple(results)

        @staticmethod
        @untraced  # `loss.backward()` may be called where Dynamo is watching
        def backward(context: Any, *tangents: Any) -> tuple[Any, ...]:
            args = [*context.sizes, *context.saved_tensors, *[tangents[position] for position in differentiable]]
            context.maybe_clear_saved_tensors()  # so that the program frees each after its last use
            return tuple(backward.run(args))

    return applying(Fused, detached)


def applying(function: type[torch.autograd.Function], detached: Sequence[int]) -> Runner:
    """Calls an autograd function, with the arguments at those positions detached."""
    apply = native_apply(function)

    def call(args: list[Any]) -> list[Any]:
        for position in detached:
            args[position] = args[position].detach()
        return apply(*args)

    return call


def _not_a_view(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd forbids writing to a view that a Function made, and a saved view would keep its base in a cycle."""
    return tensor if view_base(tensor) is None else tensor.detach()

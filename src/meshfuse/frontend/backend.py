"""The `torch.compile` backend, which `jit` also uses for graphs on one device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from meshfuse.frontend.calling import direct, warm_start
from meshfuse.frontend.calling.compiler import Compilation, Compiler, Settings
from meshfuse.frontend.calling.overlap import check_of_overlap
from meshfuse.frontend.modes import wants_autotuning, wants_cuda_graphs
from meshfuse.frontend.repairs.dynamo_graph import repair
from meshfuse.frontend.repairs.scalar_indices import defer_returned_slices
from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.torch_internals import (
    FakeTensor,
    TracingContext,
    flatten_graph_inputs,
    has_no_data,
    pytree,
    uses_compiled_autograd,
    with_held_tensors,
)
from meshfuse.frontend.tracing.convention import Runner
from meshfuse.frontend.tracing.guards import recompile_unless, tighten_guards

_CUDA_GRAPHS_OPTION = "triton.cudagraphs"
_AUTOTUNE_OPTION = "max_autotune"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured: `torch.compile(model, backend="meshfuse")`."""
    settings = _settings(mode, options or {})
    if is_disabled():
        recompile_unless(is_disabled)
        return module.forward
    return compile_captured(module, example_inputs, settings)


def compile_captured(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    """A function that stands for `module`, and calls the module itself when the compiled program does not apply."""
    tighten_guards(module)
    if any(map(has_no_data, inputs)):
        return module.forward
    if any(isinstance(value, (list, tuple, dict)) for value in inputs):
        run = _compile_nested(module, inputs, settings)
        return lambda *args: module.forward(*args) if is_disabled() else run([*args])

    if take_slices := defer_returned_slices(module):
        compiled = _compile_flat(module, inputs, settings)
        return lambda *args: take_slices(compiled(*args))
    return _compile_flat(module, inputs, settings)


def _compile_flat(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    repair(module)
    all_inputs = with_held_tensors(module, inputs)
    holds_tensors = len(all_inputs) > len(inputs)
    compilation, run = _compile(module, all_inputs, settings)
    overlaps_as_traced = check_of_overlap(compilation.convention, all_inputs)

    def call(*args: Any) -> Any:
        arguments = with_held_tensors(module, args) if holds_tensors else [*args]
        if is_disabled() or (overlaps_as_traced and not overlaps_as_traced(arguments)):
            return module.forward(*args)
        return run(arguments)

    return call


def _compile(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> tuple[Compilation, Runner]:
    is_plain = _has_plain_interface(module)
    # Compiled autograd looks inside AOTAutograd's own autograd.Function.
    if is_plain and not uses_compiled_autograd():
        compilation = warm_start.load_or_compile(module, inputs, settings)
        return compilation, direct.fastest_runner(compilation, inputs)
    compilation = Compiler(settings).compile(module, inputs)
    assert compilation.general is not None
    return compilation, compilation.general


def _compile_nested(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Runner:
    """Compiled autograd passes its tensors in a list."""

    def compile_flattened(flattened: nn.Module, flat_inputs: Sequence[Any]) -> Runner:
        run = Compiler(settings).compile(flattened, flat_inputs).general
        assert run is not None
        return lambda flat_args: run([flat_args])

    compiled = flatten_graph_inputs(module, inputs, compile_flattened)
    return lambda args: compiled(*args)


def _settings(mode: str | None, options: dict[str, Any]) -> Settings:
    """The options that we do not know are Inductor's, left over from changing only `backend=`."""
    if ignored := sorted(options.keys() - {_CUDA_GRAPHS_OPTION, _AUTOTUNE_OPTION}):
        warnings.warn(f"meshfuse ignores these options of torch.compile: {', '.join(ignored)}", stacklevel=2)
    return Settings(
        cuda_graphs=wants_cuda_graphs(mode) or bool(options.get(_CUDA_GRAPHS_OPTION)),
        autotune=wants_autotuning(mode) or bool(options.get(_AUTOTUNE_OPTION)),
    )


def _has_plain_interface(module: fx.GraphModule) -> bool:
    """Whether AOTAutograd passes arguments and results through as they are, with nothing added or unwrapped."""
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call:
        return False
    interface = [*module.graph.find_nodes(op="placeholder"), *module.graph.output_node().all_input_nodes]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in interface])
    return all(type(value) in (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool) for value in values) and all(
        type(held) in (torch.Tensor, nn.Parameter) for held in with_held_tensors(module, ())
    )

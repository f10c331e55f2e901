"""The `torch.compile` backend."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from meshfuse.frontend import aot, direct, warm_start
from meshfuse.frontend.compiled_graph import Runner
from meshfuse.frontend.modes import wants_cuda_graphs
from meshfuse.frontend.repairs import repair
from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.torch_internals import (
    FakeTensor,
    TracingContext,
    flatten_graph_inputs,
    pytree,
    recompile_unless,
)

_CUDA_GRAPHS_OPTION = "triton.cudagraphs"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured: `torch.compile(model, backend="meshfuse")`."""
    settings = aot.Settings(cuda_graphs=wants_cuda_graphs(mode) or _read_options(options or {}))
    if is_disabled():
        recompile_unless(is_disabled)
        return module.forward

    if any(isinstance(value, (list, tuple, dict)) for value in example_inputs):
        run = _compile_nested(module, example_inputs, settings)
    else:
        run = _compile(module, example_inputs, settings)

    def call(*args: Any) -> Any:
        if is_disabled():
            return module.forward(*args)
        return run([*args])

    return call


def _compile(module: fx.GraphModule, inputs: Sequence[Any], settings: aot.Settings) -> Runner:
    repair(module)
    compilation = warm_start.load_or_compile(module, inputs, settings)
    if not _has_plain_interface(module):
        return compilation.run
    # Training stays with AOTAutograd's own autograd.Function, which compiled autograd and DDP look inside.
    return (
        direct.accepting_absent_gradients(compilation)
        if compilation.backward
        else direct.fastest_runner(compilation, inputs)
    )


def _compile_nested(module: fx.GraphModule, inputs: Sequence[Any], settings: aot.Settings) -> Runner:
    """Compiled autograd passes its tensors in a list."""

    def compile_flat(flattened: nn.Module, flat_inputs: Sequence[Any]) -> Runner:
        run = aot.Compiler(settings).compile(flattened, flat_inputs).run
        return lambda flat_args: run([flat_args])

    compiled = flatten_graph_inputs(module, inputs, compile_flat)
    return lambda args: compiled(*args)


def _read_options(options: dict[str, Any]) -> bool:
    """Whether they ask for CUDA graphs. The rest are Inductor's, left over from changing only `backend=`."""
    if ignored := sorted(options.keys() - {_CUDA_GRAPHS_OPTION}):
        warnings.warn(f"meshfuse ignores these options of torch.compile: {', '.join(ignored)}", stacklevel=2)
    return bool(options.get(_CUDA_GRAPHS_OPTION))


def _has_plain_interface(module: fx.GraphModule) -> bool:
    """Whether AOTAutograd passed arguments and results through as they are, with nothing added or unwrapped."""
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call or [*module.parameters(), *module.buffers()]:
        return False
    interface = [*module.graph.find_nodes(op="placeholder"), *module.graph.output_node().all_input_nodes]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in interface])
    return all(type(value) in (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool) for value in values)

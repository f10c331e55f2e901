"""The `torch.compile` backend."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from meshfuse.frontend import aot, direct, warm_start
from meshfuse.frontend.modes import wants_cuda_graphs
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
    if any(isinstance(value, (list, tuple, dict)) for value in example_inputs):  # as compiled autograd sends
        return flatten_graph_inputs(module, example_inputs, functools.partial(backend, mode=mode, options=options))

    settings = aot.Settings(cuda_graphs=wants_cuda_graphs(mode) or _read_options(options or {}))
    if is_disabled():
        recompile_unless(is_disabled)
        return module.forward

    compilation = warm_start.load_or_compile(module, example_inputs, settings)
    run = compilation.run
    # Training stays with AOTAutograd's own autograd.Function, which compiled autograd and DDP look inside.
    if compilation.backward is None and _has_plain_interface(module):
        run = direct.fastest_runner(compilation, example_inputs)

    def call(*args: Any) -> Any:
        if is_disabled():
            return module.forward(*args)
        return run([*args])

    return call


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

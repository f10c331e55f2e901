"""AOTAutograd, which turns a module into ATen graphs: one for inference, or a forward and a backward."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from meshfuse.frontend.torch_internals import (
    TracingContext,
    aot_config,
    aot_module_simplified,
    tracing,
    with_held_tensors,
)
from meshfuse.frontend.tracing.backward import backward_calls
from meshfuse.frontend.tracing.constant_masks import drop_constant_masks
from meshfuse.frontend.tracing.convention import Convention, Runner
from meshfuse.frontend.tracing.decompositions import decomposition_table
from meshfuse.frontend.tracing.effects import remove_effect_tokens
from meshfuse.frontend.tracing.partition import leave_whole, partition
from meshfuse.frontend.tracing.patches import aot_autograd_patches
from meshfuse.support import progress

_CONFIG = {
    # Eager's backward runs outside autocast. Tracing it inside would lower ops that the user kept in float32.
    "backward_pass_autocast": "off",
    # We keep our own cache, and one that is turned on for Inductor must not take our programs.
    "enable_autograd_cache": False,
    # The backward's kernels then build while the forward runs, and both are there when the cache entry is written.
    "force_non_lazy_backward_lowering": True,
}


@dataclass(frozen=True)
class AtenGraphs:
    forward: fx.GraphModule
    backward: fx.GraphModule | None
    convention: Convention

    @property
    def inputs_with_gradient(self) -> frozenset[int]:
        gradients: Any = self.backward.graph.output_node().args[0] if self.backward else ()
        return frozenset(position for position, node in enumerate(gradients) if node is not None)


def trace_to_aten(module: nn.Module, inputs: Sequence[Any]) -> AtenGraphs:
    """Compiles nothing: on a mesh, neither graph can be compiled before both are known."""
    graphs: list[fx.GraphModule] = []
    conventions: list[Convention] = []

    def keep(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Runner:
        remove_effect_tokens(graph)
        if not graphs:
            conventions.append(Convention.read(TracingContext.get().fw_metadata, graph))  # type: ignore[arg-type]
        graphs.append(graph)
        return boxed(lambda args: args)  # never called

    run_aot_autograd(module, inputs, keep, keep, keep)
    return AtenGraphs(graphs[0], graphs[1] if len(graphs) > 1 else None, conventions[0])


def run_aot_autograd(module: nn.Module, inputs: Sequence[Any], inference: Any, forward: Any, backward: Any) -> Runner:
    """`inputs` starts with the tensors that the module holds, and so does the list that the result takes."""
    held = len(with_held_tensors(module, ()))

    def compile_inference(graph: fx.GraphModule, examples: Sequence[Any]) -> Runner:
        drop_constant_masks(graph)
        if isinstance(module, fx.GraphModule) and backward_calls(module.graph):
            leave_whole(graph)
        return inference(graph, examples)

    # The context is where AOTAutograd publishes what it learnt. Only Dynamo brings its own.
    context = contextlib.nullcontext() if TracingContext.try_get() else tracing(TracingContext(None))
    with progress.step("tracing"), context, aot_config.patch(_CONFIG), aot_autograd_patches():
        general = aot_module_simplified(
            module,  # type: ignore[arg-type]
            inputs[held:],
            inference_compiler=compile_inference,  # type: ignore[arg-type]
            fw_compiler=forward,
            bw_compiler=backward,
            partition_fn=partition,
            decompositions=decomposition_table(),
            keep_inference_input_mutations=True,
        )
    return lambda args: general(*args[held:])


def boxed(run: Runner) -> Runner:
    """Tell AOTAutograd that `run` takes one list, which it may empty to free tensors early."""

    def call(args: list[Any]) -> list[Any]:
        return run(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call

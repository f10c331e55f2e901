"""AOTAutograd, which turns a module into ATen graphs: one for inference, or a forward and a backward."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from meshfuse import progress
from meshfuse.frontend.compiled_graph import CompiledBackward, CompiledGraph, Runner
from meshfuse.frontend.convention import Convention, is_tangent
from meshfuse.frontend.cuda_graphs.plan import plan_replay
from meshfuse.frontend.decompositions import decomposition_table
from meshfuse.frontend.dynamo import untraced
from meshfuse.frontend.effects import remove_effect_tokens
from meshfuse.frontend.partition import partition
from meshfuse.frontend.patches import aot_autograd_patches
from meshfuse.frontend.torch_internals import (
    TracingContext,
    aot_config,
    aot_module_simplified,
    tracing,
    with_held_tensors,
)

_CONFIG = {
    # Eager's backward runs outside autocast. Tracing it inside would lower ops that the user kept in float32.
    "backward_pass_autocast": "off",
    # We keep our own cache, and one that is turned on for Inductor must not take our programs.
    "enable_autograd_cache": False,
    # The backward's kernels then build while the forward runs, and both are there when the cache entry is written.
    "force_non_lazy_backward_lowering": True,
}


@dataclass(frozen=True)
class Settings:
    cuda_graphs: bool = False
    build: bool = True
    reject_double_backward: bool = False
    interpret: bool = False  # the off switch of a sharded function


@dataclass(frozen=True)
class Compilation:
    forward: CompiledGraph
    backward: CompiledBackward | None
    convention: Convention
    general: Runner | None  # through AOTAutograd's wrappers, which cover every case; None if it was loaded from disk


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
        return _boxed(lambda args: args)  # never called

    _run_aot_autograd(module, inputs, keep, keep, keep)
    return AtenGraphs(graphs[0], graphs[1] if len(graphs) > 1 else None, conventions[0])


def _run_aot_autograd(module: nn.Module, inputs: Sequence[Any], inference: Any, forward: Any, backward: Any) -> Runner:
    """`inputs` starts with the tensors that the module holds, and so does the list that the result takes."""
    held = len(with_held_tensors(module, ()))
    # The context is where AOTAutograd publishes what it learnt. Only Dynamo brings its own.
    context = contextlib.nullcontext() if TracingContext.try_get() else tracing(TracingContext(None))
    with progress.step("tracing"), context, aot_config.patch(_CONFIG), aot_autograd_patches():
        general = aot_module_simplified(
            module,  # type: ignore[arg-type]
            inputs[held:],
            inference_compiler=inference,
            fw_compiler=forward,
            bw_compiler=backward,
            partition_fn=partition,
            decompositions=decomposition_table(),
            keep_inference_input_mutations=True,
        )
    return lambda args: general(*args[held:])


class Compiler:
    """Compiles the graphs that AOTAutograd makes of one module, and keeps them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.forward: CompiledGraph | None = None
        self.backward: CompiledBackward | None = None
        self.convention: Convention | None = None

    def compile(self, module: nn.Module, inputs: Sequence[Any]) -> Compilation:
        general = _run_aot_autograd(module, inputs, self._inference, self._forward, self._backward)
        assert self.forward is not None and self.convention is not None
        if self.settings.build:
            self.forward.wait()
        return Compilation(self.forward, self.backward, self.convention, general)

    def _inference(self, module: fx.GraphModule, _inputs: Sequence[Any]) -> Runner:
        return self._compile_forward(module, "inference")

    def _forward(self, module: fx.GraphModule, _inputs: Sequence[Any]) -> Runner:
        return self._compile_forward(module, "forward")

    def _compile_forward(self, module: fx.GraphModule, role: str) -> Runner:
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        if metadata.bw_donated_idxs:
            # We never overwrite a saved tensor, and while any is on offer AOTAutograd refuses retain_graph=True.
            metadata.bw_donated_idxs.clear()
        self.convention = Convention.read(metadata, module)
        replay = None
        if self.settings.cuda_graphs:
            replay = plan_replay(module, metadata.static_input_indices, results=metadata.num_forward_returns)
        self.forward = CompiledGraph(module, role, replay, self.settings.build)
        return _boxed(self.forward.run)

    def _backward(self, module: fx.GraphModule, _inputs: Sequence[Any]) -> Runner:
        assert self.forward is not None
        replay = None
        if self.forward.is_replayed:  # only then do the saved tensors stay at the same addresses
            placeholders = module.graph.find_nodes(op="placeholder")
            saved = [position for position, node in enumerate(placeholders) if not is_tangent(node)]
            replay = plan_replay(module, saved, results=len(module.graph.output_node().args[0]))  # type: ignore[arg-type]
        self.backward = CompiledBackward(module, replay, self.settings.build, self.settings.reject_double_backward)
        return backward_entry(self.backward)


def backward_entry(backward: CompiledBackward) -> Runner:
    """`loss.backward()` may be called where Dynamo is watching, and it must not trace our generated code."""
    return _boxed(untraced(backward.run))


def _boxed(run: Runner) -> Runner:
    """Tell AOTAutograd that `run` takes one list, which it may empty to free tensors early."""

    def boxed(args: list[Any]) -> list[Any]:
        return run(args)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed

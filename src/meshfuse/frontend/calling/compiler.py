"""Compiles the graphs that AOTAutograd makes of a module on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from meshfuse.frontend.calling.compiled_graph import CompiledBackward, CompiledGraph
from meshfuse.frontend.calling.cuda_graphs.plan import plan_replay
from meshfuse.frontend.torch_internals import (
    TracingContext,
)
from meshfuse.frontend.tracing.aot import boxed, run_aot_autograd
from meshfuse.frontend.tracing.convention import Convention, Runner, is_tangent
from meshfuse.frontend.tracing.dynamo import untraced


@dataclass(frozen=True)
class Settings:
    cuda_graphs: bool = False
    autotune: bool = False
    build: bool = True
    interpret: bool = False  # the off switch of a sharded function


@dataclass(frozen=True)
class Compilation:
    forward: CompiledGraph
    backward: CompiledBackward | None
    convention: Convention
    general: Runner | None  # through AOTAutograd's wrappers, which cover every case; None if it was loaded from disk


class Compiler:
    """Compiles the graphs that AOTAutograd makes of one module, and keeps them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.forward: CompiledGraph | None = None
        self.backward: CompiledBackward | None = None
        self.convention: Convention | None = None
        self.donated: list[int] = []  # the backward's inputs that no caller ever sees

    def compile(self, module: nn.Module, inputs: Sequence[Any]) -> Compilation:
        general = run_aot_autograd(module, inputs, self._inference, self._forward, self._backward)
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
            self.donated = list(metadata.bw_donated_idxs)
            # While any is on offer AOTAutograd refuses retain_graph=True. We check for that in each call instead.
            metadata.bw_donated_idxs.clear()
        self.convention = Convention.read(metadata, module)
        replay = None
        if self.settings.cuda_graphs:
            replay = plan_replay(module, metadata.static_input_indices, results=metadata.num_forward_returns)
        self.forward = CompiledGraph(module, role, replay, self.settings.build, autotune=self.settings.autotune)
        return boxed(self.forward.run)

    def _backward(self, module: fx.GraphModule, _inputs: Sequence[Any]) -> Runner:
        assert self.forward is not None
        replay, placeholders = None, module.graph.find_nodes(op="placeholder")
        if self.forward.is_replayed:  # only then do the saved tensors stay at the same addresses
            saved = [position for position, node in enumerate(placeholders) if not is_tangent(node)]
            replay = plan_replay(module, saved, results=len(module.graph.output_node().args[0]))  # type: ignore[arg-type]
        else:
            for position in self.donated:
                placeholders[position].meta["is_donated"] = True
        settings = self.settings
        self.backward = CompiledBackward(module, replay, settings.build, settings.autotune)
        # `loss.backward()` may be called where Dynamo is watching, and it must not trace our generated code.
        return boxed(untraced(self.backward.run))

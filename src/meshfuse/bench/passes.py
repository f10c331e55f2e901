"""The time of meshfuse's own passes: from a training step's two ATen graphs to the source of every kernel."""

import gc
import time
from typing import Any

import torch
from torch import Tensor, fx, nn

from meshfuse.bench.steps import MODELS, Instance
from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.torch_internals import aot_config, aot_module_simplified, min_cut_rematerialization_partition
from meshfuse.frontend.tracing.decompositions import decomposition_table
from meshfuse.pipeline import compile_graph
from meshfuse.targets import installed_target


class _ReturningTuple(nn.Sequential):
    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (super().forward(tokens),)


def time_passes(device: torch.device, layers: int) -> dict[str, float]:
    figures = {"layers": layers, "aten_nodes": 0, "seconds": 0.0}

    def compile_and_time(module: fx.GraphModule, _inputs: Any) -> Any:
        gc.collect()  # tracing's garbage is not ours
        start = time.perf_counter()
        program = compile_graph(to_graph(module), installed_target, build=False)
        for kernel in program.launchers:
            kernel.target.emit(kernel.name, kernel.typical)
        figures["seconds"] += time.perf_counter() - start
        figures["aten_nodes"] += len(module.graph.nodes)
        return module.forward

    instance = Instance(MODELS["llama_train"], device, layers)
    with aot_config.patch(force_non_lazy_backward_lowering=True):
        aot_module_simplified(
            _ReturningTuple(instance.network),  # type: ignore[arg-type]
            instance.inputs,
            compile_and_time,  # type: ignore[arg-type]
            partition_fn=min_cut_rematerialization_partition,
            decompositions=decomposition_table(),
        )
    return figures

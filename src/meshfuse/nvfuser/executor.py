"""`FusionExecutorCache`, which runs a definition by the compiler's own schedules."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshfuse.nvfuser import options, profiler
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.runner import Device, Runner
from meshfuse.report import Report


class FusionExecutorCache(Runner):
    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        super().__init__(fusion)
        self.fusion_id = fusion_id
        fusion.is_closed = True

    def execute(
        self,
        inputs: Iterable[Any],
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        if _enable_options or _disable_options:
            options.require_known(_enable_options, _disable_options)
        if (watcher := profiler.active.get()) is not None:
            return watcher.measure(self.run, self.explain, list(inputs), device, self.fusion_id)
        return self.run(inputs, device)

    def explain_last(self) -> Report:
        return self.explain(*self.last_compiled())

    def get_cuda_kernel(self, inputs: Iterable[Any], device: Device = None) -> str:
        return kernel_sources(self.explain(inputs, device))

    def get_scheduled_ir(self, inputs: Iterable[Any], tensor_transforms: bool = False, device: Device = None) -> str:
        return str(self.explain(inputs, device))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        return str(self.explain_last())


def kernel_sources(report: Report) -> str:
    return "\n".join(kernel.source for kernel in report.kernels)

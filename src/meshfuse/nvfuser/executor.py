"""Running a definition: `jit` over the interpreter, and the little that must happen around each call."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import meshfuse
from meshfuse.frontend.torch_internals import set_grad_enabled
from meshfuse.nvfuser import options, profiler, shards
from meshfuse.nvfuser.binding import Binding
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.interpreter import Interpreter, Observer
from meshfuse.nvfuser.placement import layouts_of
from meshfuse.nvfuser.repro import Example, example_of, made_from
from meshfuse.nvfuser.values import TensorView
from meshfuse.report import Report

Device = torch.device | str | int | None


@dataclass(frozen=True)
class _Program:
    interpreter: Interpreter
    run: Callable[..., tuple[Any, ...]]
    meshes: dict[Any, Any]
    wrappers: list[tuple[int, shards.Wrapper]]  # by the position of their input
    group: Any  # the default process group that the meshes belong to


class FusionExecutorCache:
    def __init__(self, fusion: Fusion, fusion_id: int = 0, observer: Observer | None = None) -> None:
        self.fusion_id = fusion_id
        self.layouts = layouts_of(fusion)
        self._fusion = fusion
        self._observer = observer
        self._binding = Binding(fusion)
        self._programs: dict[str | None, _Program] = {}  # by the device type of their meshes
        self._result_layouts = [self.layouts.get(fusion.returned_as(output)) for output in fusion.returned()]
        self._result_specs: list[tuple[Any, Any]] = []  # the meshes and placements of the last results
        self._last_compiled: tuple[list[Example], torch.device | None] | None = None
        fusion.is_closed = True

    def fusion(self) -> Fusion:
        return self._fusion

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
            return self._execute_profiled(watcher, list(inputs), device)
        return self._execute(inputs, device)

    def _execute(self, inputs: Iterable[Any], device: Device) -> list[torch.Tensor]:
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)  # nvFuser knows nothing of autograd
        try:
            program, chosen, packed = self._prepare(inputs, device)
            passes = program.interpreter.passes
            results = program.run(chosen, *packed)
            if program.interpreter.passes != passes:
                self._last_compiled = [*map(example_of, inputs)], chosen
            return self._to_local(results) if self.layouts else list(results)
        finally:
            set_grad_enabled(was_enabled)

    def _prepare(self, inputs: Iterable[Any], device: Device) -> tuple[_Program, torch.device | None, list[Any]]:
        packed = self._binding.pack(inputs)
        chosen = self._binding.default_device() if device is None else _as_device(device)
        if not self.layouts:
            return self._programs.get(None) or self._new_program(None), chosen, packed

        device_type = self._binding.device_type(packed) if chosen is None else chosen.type
        program = self._programs.get(device_type)
        if program is None or program.group is not dist.group.WORLD:
            program = self._new_program(device_type)
        for place, wrapper in program.wrappers:
            packed[place] = wrapper.wrap(packed[place])
        return program, chosen, packed

    def _new_program(self, device_type: str | None) -> _Program:
        meshes, group = {}, None
        if device_type is not None:
            meshes = shards.torch_meshes.of((layout.mesh for layout in self.layouts.values()), device_type)
            group = dist.group.WORLD
        wrappers = [
            (place, shards.Wrapper(layout, meshes[layout.mesh], functools.partial(self._binding.require_tensor, x)))
            for place, x in enumerate(self._binding.parameters)
            if isinstance(x, TensorView) and (layout := self.layouts.get(x))
        ]
        interpreter = Interpreter(self._fusion, self._binding, self.layouts, meshes, self._observer)
        run = meshfuse.jit(interpreter.as_one_op())
        self._programs[device_type] = _Program(interpreter, run, meshes, wrappers, group)
        return self._programs[device_type]

    def _to_local(self, results: Sequence[Any]) -> list[torch.Tensor]:
        self._result_specs = [(result.device_mesh, result.placements) for result in results]
        return [*map(shards.to_local, results, self._result_layouts)]

    def _execute_profiled(self, watcher: profiler.PythonProfiler, inputs: list[Any], device: Device) -> list[Any]:
        report = self.explain(inputs, device)
        _synchronize()
        start = time.perf_counter()
        results = self._execute(inputs, device)
        _synchronize()
        watcher.latest = profiler.profile_of(self.fusion_id, time.perf_counter() - start, report)
        return results

    def get_output_shardings(self) -> list[shards.Sharding]:
        """Those of the last execution. A definition with no mesh has none."""
        return [shards.Sharding(*spec, layout) for spec, layout in zip(self._result_specs, self._result_layouts)]

    def explain(self, inputs: Iterable[Any], device: Device = None) -> Report:
        with torch.no_grad():
            program, chosen, packed = self._prepare(inputs, device)
            fresh = Interpreter(self._fusion, self._binding, self.layouts, program.meshes)
            return meshfuse.explain(fresh.as_one_op(), chosen, *packed)

    def explain_last(self) -> Report:
        """For the last inputs that needed compiling."""
        if self._last_compiled is None:
            raise RuntimeError("Fusion has not been executed!")
        examples, device = self._last_compiled
        return self.explain([*map(made_from, examples)], device)

    def is_compiled(self, inputs: Iterable[Any], device: Device = None) -> bool:
        """Whether the definition has run on these inputs' device."""
        chosen = self._binding.default_device() if device is None else _as_device(device)
        wanted = self._binding.device_of(self._binding.pack(inputs), chosen)
        return any(wanted in program.interpreter.devices_seen for program in self._programs.values())

    def get_cuda_kernel(self, inputs: Iterable[Any], device: Device = None) -> str:
        return kernel_sources(self.explain(inputs, device))

    def get_scheduled_ir(self, inputs: Iterable[Any], tensor_transforms: bool = False, device: Device = None) -> str:
        return str(self.explain(inputs, device))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        return str(self.explain_last())


def kernel_sources(report: Report) -> str:
    return "\n".join(kernel.source for kernel in report.kernels)


def _as_device(device: torch.device | str | int) -> torch.device:
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

"""`FusionDefinition`, with the methods of both `nvfuser_direct` and the older `nvfuser`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import torch

from meshfuse.nvfuser import printing, repro, schedule, validation
from meshfuse.nvfuser.cache import FusionCache
from meshfuse.nvfuser.executor import Device, FusionExecutorCache, kernel_sources
from meshfuse.nvfuser.fusion import Fusion, being_defined
from meshfuse.nvfuser.left_out import schedules_by_hand
from meshfuse.nvfuser.profiler import FusionProfile, PythonProfiler
from meshfuse.nvfuser.recorder import Recorder
from meshfuse.report import Report


class FusionDefinition(Recorder):
    """Define a fusion in a `with` block, or in the `definition` method of a subclass, and then `execute` it."""

    fec: FusionExecutorCache  # from the first execution on, or set by a cache
    sched = schedule

    _saved_inputs: list[repro.Example] | None = None
    _profiler = PythonProfiler()
    _debug_output: str | None = None

    def __init__(
        self,
        id: int | None = None,
        max_length: int = 9999,
        use_multidevice_executor: bool = False,
        backend_type: Any = None,
    ) -> None:
        if id is not None:
            self.fec = FusionCache.get().executor_with_id(id)

    def __enter__(self) -> Self:
        vars(self).pop("fec", None)
        return super().__enter__()

    def __repr__(self) -> str:
        return printing.source(self.fusion if self._fusion or hasattr(self, "fec") else Fusion())

    @property
    def fusion(self) -> Fusion:
        if self._fusion is None and hasattr(self, "fec"):
            return self.fec.fusion()
        return super().fusion

    def inputs(self) -> list[int]:
        return [value.index for value in self.fusion.inputs()]

    def outputs(self) -> list[int]:
        return [value.index for value in self.fusion.outputs()]

    # Running

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
        **older: bool,
    ) -> Any:
        """Returns the list of outputs, and with them their shardings if there is a `multidevice_schedule` method."""
        if save_repro_inputs:
            self._saved_inputs = repro.example_of(inputs)
        if older or hasattr(self, "schedule"):
            with self._older_options(inputs, device, **older):
                results = self.executor().execute(inputs, device, _enable_options, _disable_options)
        else:
            results = self.executor().execute(inputs, device, _enable_options, _disable_options)
        return (results, self.fec.get_output_shardings()) if hasattr(self, "multidevice_schedule") else results

    @contextlib.contextmanager
    def _older_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        profile: bool = False,
        print_repro: bool = False,
        capture_debug_output: bool = False,
        override_user_schedule: bool = False,
        auto_schedule: bool = True,
    ) -> Iterator[None]:
        if not auto_schedule or (hasattr(self, "schedule") and not override_user_schedule):
            raise schedules_by_hand(f"{type(self).__name__}.schedule (or pass override_user_schedule=True)")
        executor = self.executor()
        if print_repro:
            print(self.repro_script_for(inputs))
        self._debug_output = str(executor.explain(inputs, device)) if capture_debug_output else None
        self._profiler = PythonProfiler()
        with self._profiler if profile else contextlib.nullcontext():
            yield

    def executor(self) -> FusionExecutorCache:
        """Finishes the definition, if that has not been done."""
        if hasattr(self, "fec"):
            return self.fec
        if self._fusion is None and hasattr(self, "definition"):
            with self:
                self.definition()
        if not self.fusion.results:
            raise NotImplementedError("Fusion is empty! Give it an output with `fd.add_output`.")
        if hasattr(self, "multidevice_schedule"):
            token = being_defined.set(self.fusion)
            try:
                self.multidevice_schedule()
            finally:
                being_defined.reset(token)
        self.fec = FusionCache.get().cache_compile(self.fusion)
        return self.fec

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises an AssertionError unless the results match the references, or else PyTorch's."""

        def execute(inputs: list[Any]) -> list[torch.Tensor]:
            results = self.execute(inputs, device=device, **kwargs)
            return results[0] if isinstance(results, tuple) else results

        return validation.validate(self.executor().fusion(), execute, inputs, reference_outputs, device)

    def manual_execute(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise schedules_by_hand("manual_execute()")

    def manual_validate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise schedules_by_hand("manual_validate()")

    def segment(self, inputs: Sequence[Any]) -> int:
        """The number of kernels and calls that these inputs take."""
        report = self.explain(inputs)
        return len(report.kernels) + len(report.library_calls) + len(report.fallbacks) + len(report.collectives)

    # Looking inside

    def explain(self, inputs: Sequence[Any], *, device: Device = None) -> Report:
        """What `execute` would run, as `meshfuse.explain` reports it. nvFuser has no such method."""
        return self.executor().explain(inputs, device)

    def id(self) -> int:
        return self.executor().fusion_id

    def fusion_ir(self) -> str:
        return self.fusion.print_math()

    def cuda_code_for(self, inputs: Sequence[Any], intrinsic_code: bool = False, **_: Any) -> str:
        return kernel_sources(self.explain(inputs))

    def last_cuda_code(self, intrinsic_code: bool = False, **_: Any) -> str:
        return kernel_sources(self.executor().explain_last())

    def scheduled_fusion_ir_for(self, inputs: Sequence[Any], tensor_transforms: bool = False, **_: Any) -> str:
        return str(self.explain(inputs))

    def last_scheduled_fusion_ir(self, tensor_transforms: bool = False, **_: Any) -> str:
        return str(self.executor().explain_last())

    def debug_output(self) -> str | None:
        return self._debug_output

    def profile(self) -> FusionProfile:
        return self._profiler.profile

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        return repro.script(self.fusion, None if inputs is None else repro.example_of(inputs))

    def last_repro_script(self) -> str:
        if self._saved_inputs is None:
            raise AssertionError(
                "fd.last_repro_script() cannot provide a repro because "
                "fd.execute(inputs, save_repro_inputs=True) was not executed!"
            )
        return repro.script(self.fusion, self._saved_inputs)

"""`FusionDefinition`, with the methods of both `nvfuser_direct` and the older `nvfuser`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from meshfuse.nvfuser import options, printing, repro, schedule, validation
from meshfuse.nvfuser.cache import FusionCache
from meshfuse.nvfuser.executor import FusionExecutorCache, kernel_sources
from meshfuse.nvfuser.fusion import Fusion, being_defined
from meshfuse.nvfuser.profiler import FusionProfile, PythonProfiler
from meshfuse.nvfuser.recorder import UNDEFINED, Recorder, defined_by
from meshfuse.nvfuser.runner import Device
from meshfuse.nvfuser.scheduling.kernel_executor import KernelExecutor
from meshfuse.nvfuser.scheduling.params import HeuristicParams
from meshfuse.nvfuser.values import Scalar, TensorView
from meshfuse.report import Report

_EMPTY = "Fusion is empty! Give it an output with `fd.add_output`."


class FusionDefinition(Recorder):
    """Define a fusion in a `with` block, or in the `definition` method of a subclass, and then `execute` it."""

    fec: FusionExecutorCache  # from the first execution on, or set by a cache
    ke: KernelExecutor  # the same, for a definition that runs with its schedule
    sched = schedule

    _saved_inputs: list[repro.Example] | None = None
    _placed: Fusion | None = None  # the last that `multidevice_schedule` was run on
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
        self._start_from(None)
        return super().__enter__()

    def _start_from(self, fusion: Fusion | None) -> None:
        self._fusion = fusion
        vars(self).pop("fec", None)
        vars(self).pop("ke", None)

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

    def extents(self) -> list[Scalar]:
        """Those of the tensor inputs, axis by axis."""
        return [extent for x in self.fusion.inputs() if isinstance(x, TensorView) for extent in x.shape()]

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether there is something to execute, and if not, why."""
        if self._fusion is None and not hasattr(self, "fec"):
            return False, UNDEFINED
        return (True, None) if self.fusion.results else (False, _EMPTY)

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
        if older:
            return self._execute_with_older_options(inputs, device, _enable_options, _disable_options, **older)
        return self._execute(self._executor_for(inputs), inputs, device, _enable_options, _disable_options)

    def _execute(
        self,
        executor: FusionExecutorCache | KernelExecutor,
        inputs: Sequence[Any],
        device: Device,
        enabled: Sequence[str],
        disabled: Sequence[str],
    ) -> Any:
        if isinstance(executor, KernelExecutor):
            options.require_known(enabled or (), disabled or ())
            results = executor.run(inputs, device=device)
        else:
            results = executor.execute(inputs, device, enabled, disabled)
        return (results, executor.get_output_shardings()) if hasattr(self, "multidevice_schedule") else results

    def _execute_with_older_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        enabled: Sequence[str],
        disabled: Sequence[str],
        profile: bool = False,
        print_repro: bool = False,
        capture_debug_output: bool = False,
        override_user_schedule: bool = False,
        auto_schedule: bool = True,
    ) -> Any:
        executor: FusionExecutorCache | KernelExecutor
        if override_user_schedule:
            executor = self.executor()
        else:
            executor = self._executor_for(inputs) if auto_schedule else self._kernel_executor(inputs)
        if print_repro:
            print(self.repro_script_for(inputs))
        self._debug_output = str(executor.explain(inputs, device)) if capture_debug_output else None
        self._profiler = PythonProfiler()
        with self._profiler if profile else contextlib.nullcontext():
            return self._execute(executor, inputs, device, enabled, disabled)

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Executes with the definition's schedule. Its outputs are never views of its inputs."""
        executor = self._kernel_executor(inputs)
        if heuristic_params is None:
            return executor.run(inputs)
        executor.heuristic = heuristic_params
        return executor.run(inputs, heuristic_params.lparams)

    def _executor_for(self, inputs: Sequence[Any]) -> FusionExecutorCache | KernelExecutor:
        if hasattr(self, "ke") or hasattr(self, "schedule"):
            return self._kernel_executor(inputs)
        fusion = self._fusion if hasattr(self, "fec") else self._finished()
        return self._kernel_executor(inputs) if fusion and fusion.is_hand_scheduled else self.executor()

    def executor(self) -> FusionExecutorCache:
        """The one that ignores any schedule of a kernel. Finishes the definition, if that has not been done."""
        if not hasattr(self, "fec"):
            self.fec = FusionCache.get().cache_compile(self._finished())
        return self.fec

    def _kernel_executor(self, inputs: Sequence[Any]) -> KernelExecutor:
        if hasattr(self, "ke"):
            return self.ke
        if hasattr(self, "schedule"):
            if hasattr(self, "definition"):  # afresh, since an earlier one may be compiled, or half scheduled
                self._start_from(None)
            token = schedule.inputs_being_executed.set(inputs)
            try:
                _run_within(self._finished(), self.schedule)
            finally:
                schedule.inputs_being_executed.reset(token)
        executor = KernelExecutor()
        executor.compile(self._finished())
        self.ke = executor
        return executor

    def _finished(self) -> Fusion:
        """The fusion, after the `definition` and `multidevice_schedule` methods of a subclass have run once."""
        if self._fusion is None and not hasattr(self, "fec") and hasattr(self, "definition"):
            with self:
                self.definition()
        is_valid, problem = self.validate_definition()
        if not is_valid:
            raise NotImplementedError(problem)
        fusion = self.fusion
        if hasattr(self, "multidevice_schedule") and self._placed is not fusion and not fusion.is_closed:
            _run_within(fusion, self.multidevice_schedule)
            self._placed = fusion
        return fusion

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

        self._executor_for(inputs)
        return validation.validate(self.fusion, execute, inputs, reference_outputs, device)

    def manual_validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        heuristic_params: HeuristicParams | None = None,
    ) -> list[torch.Tensor]:
        """`validate`, for `manual_execute`."""
        self._kernel_executor(inputs)
        execute = functools.partial(self.manual_execute, heuristic_params=heuristic_params)
        return validation.validate(self.fusion, execute, inputs, reference_outputs, None)

    def segment(self, inputs: Sequence[Any]) -> int:
        """The number of kernels and calls that these inputs take."""
        report = self.explain(inputs)
        return len(report.kernels) + len(report.library_calls) + len(report.fallbacks) + len(report.collectives)

    # Looking inside

    def explain(self, inputs: Sequence[Any], *, device: Device = None) -> Report:
        """What `execute` would run, as `meshfuse.explain` reports it. nvFuser has no such method."""
        return self._executor_for(inputs).explain(inputs, device)

    def _explain_last(self) -> Report:
        return (self.ke if hasattr(self, "ke") else self.executor()).explain_last()

    def id(self) -> int:
        return self.executor().fusion_id

    def fusion_ir(self) -> str:
        return self.fusion.print_math()

    def cuda_code_for(self, inputs: Sequence[Any], intrinsic_code: bool = False, **_: Any) -> str:
        return kernel_sources(self.explain(inputs))

    def last_cuda_code(self, intrinsic_code: bool = False, **_: Any) -> str:
        return kernel_sources(self._explain_last())

    def scheduled_fusion_ir_for(self, inputs: Sequence[Any], tensor_transforms: bool = False, **_: Any) -> str:
        return str(self.explain(inputs))

    def last_scheduled_fusion_ir(self, tensor_transforms: bool = False, **_: Any) -> str:
        return str(self._explain_last())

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


def _run_within(fusion: Fusion, method: Callable[[], None]) -> None:
    token = being_defined.set(fusion)
    try:
        method()
    finally:
        being_defined.reset(token)


def clone(original: FusionDefinition, copy: FusionDefinition) -> None:
    """Gives `copy` the definition of `original`, without the schedule of its kernel."""
    copy._start_from(defined_by(printing.source(original._finished())))


def translate_fusion(fusion: Fusion) -> str:
    """Python that defines it again."""
    return printing.source(fusion)

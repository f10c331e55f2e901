"""`KernelExecutor`, which runs a definition together with its schedule."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from meshfuse.frontend.lines import levels_to_user
from meshfuse.nvfuser import profiler
from meshfuse.nvfuser.enums import ParallelType, SchedulerType
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.runner import Device, Runner
from meshfuse.nvfuser.scheduling import checks, requests
from meshfuse.nvfuser.scheduling.extents import extents_of, launch_extents
from meshfuse.nvfuser.scheduling.params import CompileParams, HeuristicParams, LaunchParams
from meshfuse.nvfuser.scheduling.steering import Shape, Steering
from meshfuse.nvfuser.shards import Sharding
from meshfuse.report import Report
from meshfuse.report.steps import KernelStep

_MOST_REMEMBERED_SIZES = 128


class KernelExecutor:
    def __init__(self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0) -> None:
        self.fusion_id = fusion_id
        self.heuristic: HeuristicParams | None = None
        self._latest: Runner | None = None
        self._launch = LaunchParams()
        self._runners: dict[Shape, tuple[Runner, Steering]] = {}
        self._wanted: dict[tuple[Any, ...], Shape] = {}  # by the sizes of the inputs
        self._has_warned = False

    def compile(
        self,
        fusion: Fusion,
        args: Iterable[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Checks the schedule, also against `args` if there are any. The first `run` builds the kernels."""
        if not fusion.results:
            raise RuntimeError("No output found for this kernel: give the fusion one with `fd.add_output`")
        checks.require_compilable(fusion)
        runner = Runner(fusion, copies_views=True)
        self.heuristic = self.heuristic or fusion.heuristic
        self._launch = launch_constraints or (self.heuristic.lparams if self.heuristic else LaunchParams())
        self._runners, self._wanted = {}, {}
        if args := list(args):
            self._check_launch(runner, args, None, self._launch)
        self._latest, fusion.is_closed = runner, True

    def is_compiled(self) -> bool:
        return self._latest is not None

    @property
    def latest(self) -> Runner:
        """The runner of the last call."""
        if self._latest is None:
            raise RuntimeError("This KernelExecutor has no fusion yet: call its `compile` first")
        return self._latest

    def run(
        self,
        args: Iterable[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        *,
        device: Device = None,
    ) -> list[torch.Tensor]:
        inputs = list(args)
        wanted = self._wanted_for(inputs, device, launch_constraints or self._launch)
        if wanted not in self._runners:
            self._runners[wanted] = Runner(self.latest.fusion(), copies_views=True), Steering(wanted)
        self._latest, steering = self._runners[wanted]
        planned = len(steering.chosen)
        with steering.applied():
            if (watcher := profiler.active.get()) is None:
                results = self._latest.run(inputs, device)
            else:
                scheduler = self.heuristic.scheduler_type.name if self.heuristic else "user"
                results = watcher.measure(
                    self._latest.run, self._latest.explain, inputs, device, self.fusion_id, scheduler
                )
        if not self._has_warned and (not planned or len(steering.chosen) > planned):
            self._warn(requests.not_followed(self.latest.fusion(), steering, self.heuristic))
        return results

    def explain(self, inputs: Iterable[Any], device: Device = None) -> Report:
        """Each kernel's schedule ends with what was not followed."""
        inputs = list(inputs)
        steering = Steering(self._wanted_for(inputs, device, self._launch))
        with steering.applied():
            report = self.latest.explain(inputs, device)
        if not (notes := requests.not_followed(self.latest.fusion(), steering, self.heuristic)):
            return report
        ending = f". Not followed: {'; '.join(notes)}"
        steps = [replace(x, schedule=x.schedule + ending) if isinstance(x, KernelStep) else x for x in report.steps]
        return replace(report, steps=tuple(steps))

    def get_output_shardings(self) -> list[Sharding]:
        return self.latest.get_output_shardings()

    def explain_last(self) -> Report:
        return self.explain(*self.latest.last_compiled())

    def _wanted_for(self, inputs: list[Any], device: Device, constraints: LaunchParams) -> Shape:
        sizes = [x.shape if torch.is_tensor(x) else repr(x) for x in self.latest.binding.pack(inputs)]
        key = (*sizes, *constraints.extents().items(), self.heuristic and self.heuristic.vector_width())
        if key not in self._wanted:
            if len(self._wanted) >= _MOST_REMEMBERED_SIZES:
                self._wanted.clear()
            launch = self._check_launch(self.latest, inputs, device, constraints)
            self._wanted[key] = requests.wanted_shape(self.latest.fusion(), launch, self.heuristic)
        return self._wanted[key]

    @staticmethod
    def _check_launch(
        runner: Runner, inputs: list[Any], device: Device, constraints: LaunchParams
    ) -> dict[ParallelType, int]:
        """Returns the extents of the grid and the block."""
        fusion = runner.fusion()
        extents = extents_of(fusion, runner.shapes(inputs, device))
        launch = launch_extents(fusion, extents)
        for parallel_type, extent in constraints.extents().items():
            if extent < launch.get(parallel_type, 1):
                raise RuntimeError(
                    f"The launch constraints give {parallel_type} the extent {extent}, "
                    f"but the schedule needs {launch.get(parallel_type, 1)}"
                )
            launch[parallel_type] = extent
        checks.require_launchable(fusion, extents, launch)
        return launch

    def _warn(self, notes: list[str]) -> None:
        if notes:
            self._has_warned = True
            warnings.warn(
                f"meshfuse ran this definition by a schedule of its own, and did not follow: {'; '.join(notes)}",
                stacklevel=levels_to_user(),
            )

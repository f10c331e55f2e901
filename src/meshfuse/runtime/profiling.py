"""Gives kernels their names in `torch.profiler`, which would not see a CPU kernel at all."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.autograd import profiler

from meshfuse.support.torch_runtime import record_op
from meshfuse.targets.launch import Launcher, Launchers

Runner = Callable[[list[Any]], list[Any]]

# Unlike `record_function`, this makes an op, and the profiler credits a GPU kernel's time to the op that launched it.


class _RecordedLaunchers:
    """Stands in for `Launchers` in a host program."""

    def __init__(self, launchers: Launchers) -> None:
        self._launchers = launchers

    def __getitem__(self, sizes: tuple[int, ...]) -> Launcher:
        launch = self._launchers[sizes]

        def recorded(*arguments: Any) -> None:
            with record_op(self._launchers.name):
                launch(*arguments)

        return recorded


def named_in_profiles(run: Runner) -> Runner:
    """A host program that, while a profiler is on, runs as a twin whose launches are recorded.

    So a call pays for one check, however many kernels it launches.
    """
    names = {
        name: _RecordedLaunchers(value) if isinstance(value, Launchers) else value
        for name, value in run.__globals__.items()
    }
    recorded = names[run.__name__] = FunctionType(run.__code__, names)
    return lambda arguments: recorded(arguments) if profiler._is_profiler_enabled else run(arguments)

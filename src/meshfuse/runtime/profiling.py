"""What `torch.profiler` shows of compiled code: kernels by name, and none of the ops that are only traced."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch.autograd import profiler

from meshfuse.support.torch_runtime import record_op, set_recording_ops
from meshfuse.targets.launch import Launcher, Launchers

Runner = Callable[[list[Any]], list[Any]]

COMPILING = "meshfuse: compiling"


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


@contextlib.contextmanager
def as_one_event() -> Iterator[None]:
    """Tracing calls every op on tensors without data, which a profiler would list as if they had run."""
    if not is_profiling() or _is_in_event.get():
        yield
        return
    with record_op(COMPILING):
        token = _is_in_event.set(True)
        set_recording_ops(False)
        try:
            yield
        finally:
            set_recording_ops(True)
            _is_in_event.reset(token)


_is_in_event = ContextVar("meshfuse.is_in_event", default=False)


@dataclass(frozen=True)
class ProgramCall:
    program: Runner
    arguments: list[Any]
    results: list[Any]


#: While this holds a list, each call of a host program is added to it.
program_calls: ContextVar[list[ProgramCall] | None] = ContextVar("meshfuse.program_calls", default=None)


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
    listed_calls = program_calls.get

    def program(arguments: list[Any]) -> list[Any]:
        chosen = recorded if profiler._is_profiler_enabled else run
        if (calls := listed_calls()) is None:
            return chosen(arguments)
        calls.append(ProgramCall(program, list(arguments), chosen(arguments)))
        return list(calls[-1].results)

    return program

"""A compiled graph."""

from collections.abc import Callable
from typing import Any

from meshfuse.graph.ir import Graph
from meshfuse.host.emit import emit, kernel_variable
from meshfuse.host.ir import HostProgram, NamedKernel
from meshfuse.report import Report, make_report
from meshfuse.runtime.profiling import named_in_profiles
from meshfuse.support import progress
from meshfuse.targets import installed_target
from meshfuse.targets.batches import BatchLaunchers
from meshfuse.targets.launch import Launchers
from meshfuse.targets.target import Targets
from meshfuse.targets.tuning.launchers import MeasuredLaunchers


class PlannedKernels(tuple[Launchers, ...]):
    def __str__(self) -> str:
        return "\n".join(f"{each.name}: {each.schedule}" for each in self)


def plan_kernels(host: HostProgram, targets: Targets, autotune: bool = False) -> PlannedKernels:
    """Each is planned when it is first needed, and again for each launch with other sizes."""

    def launchers(named: NamedKernel) -> Launchers:
        target = targets(named.device)
        assert target is not None, f"a kernel was made for {named.device}"
        if named.members:
            return BatchLaunchers(named.name, named.kernel, target, named.members)
        return (MeasuredLaunchers if autotune else Launchers)(named.name, named.kernel, target, named.settled)

    return PlannedKernels(map(launchers, host.kernels))


def _loaded(host: HostProgram, capture_obstacle: str | None, mutated_inputs: list[int], autotune: bool) -> "Program":
    return Program(host, plan_kernels(host, installed_target, autotune), capture_obstacle, mutated_inputs)


class Program:
    """`run` takes a list of arguments, which it empties so that each can be freed early, and returns a list."""

    def __init__(
        self,
        host: HostProgram,
        launchers: PlannedKernels,
        capture_obstacle: str | None,
        mutated_inputs: list[int],
        build: bool = True,
        graph: Graph | None = None,
    ) -> None:
        """`graph` is what went into fusion. A program that is loaded from disk has none."""
        self.host, self.capture_obstacle, self.mutated_inputs = host, capture_obstacle, mutated_inputs
        self.graph, self.launchers = graph, launchers
        self._builds = [each.prepare() for each in self.launchers] if build else []
        emitted = emit(host)
        names: dict[str, Any] = dict(emitted.names)
        names |= {kernel_variable(host, number): each for number, each in enumerate(self.launchers)}
        exec(compile(emitted.source, "<meshfuse host program>", "exec"), names)
        self.source = emitted.source
        self.run: Callable[[list[Any]], list[Any]] = named_in_profiles(names["run"])

    def __reduce__(self) -> tuple[Any, ...]:
        autotune = any(isinstance(each, MeasuredLaunchers) for each in self.launchers)
        return _loaded, (self.host, self.capture_obstacle, self.mutated_inputs, autotune)

    @progress.step("building kernels")
    def wait(self) -> None:
        for number, build in enumerate(self._builds, 1):
            with progress.step(f"building kernel {number} of {len(self._builds)}"):
                build.result()

    def report_bugs_to(self, on_bug: Callable[[Exception], None]) -> None:
        """`on_bug` gets any failure to compile a variant of a kernel in the middle of a run."""
        for each in self.launchers:
            each.on_bug = on_bug

    on_bug = property(fset=report_bugs_to)

    def report(self) -> Report:
        return make_report(self.host, self.launchers, self.source, self.graph)

    def kernel_source(self) -> str:
        """Every kernel, for the sizes that it was traced with."""
        return "\n".join(each.source.text for each in self.launchers)

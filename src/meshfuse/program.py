"""A compiled graph."""

import pickle
from collections.abc import Callable
from typing import Any

from meshfuse import targets
from meshfuse.graph.ir import Graph
from meshfuse.host.emit import emit, kernel_variable
from meshfuse.host.ir import Communicate, HostProgram, NamedKernel, walk
from meshfuse.report import Report, make_report
from meshfuse.runtime.profiling import named_in_profiles
from meshfuse.support import progress
from meshfuse.targets.batches import BatchLaunchers
from meshfuse.targets.launch import Launchers


def _launchers(named: NamedKernel) -> Launchers:
    target = targets.target_for(named.device)
    if named.members:
        return BatchLaunchers(named.name, named.kernel, target, named.members)
    return Launchers(named.name, named.kernel, target)


class Program:
    """`run` takes a list of arguments, which it empties so that each can be freed early, and returns a list."""

    def __init__(
        self,
        host: HostProgram,
        capture_obstacle: str | None,
        mutated_inputs: list[int],
        build: bool = True,
        graph: Graph | None = None,
    ) -> None:
        """`graph` is what went into fusion. A program that is loaded from disk has none."""
        self.host, self.capture_obstacle, self.mutated_inputs = host, capture_obstacle, mutated_inputs
        self.graph = graph
        self.launchers = list(map(_launchers, host.kernels))
        self._builds = [each.build(each.typical) for each in self.launchers] if build else []
        emitted = emit(host)
        names: dict[str, Any] = dict(emitted.names)
        names |= {kernel_variable(host, number): each for number, each in enumerate(self.launchers)}
        exec(compile(emitted.source, "<meshfuse host program>", "exec"), names)
        self.source = emitted.source
        self.run: Callable[[list[Any]], list[Any]] = named_in_profiles(names["run"])

    def __reduce__(self) -> tuple[Any, ...]:
        if any(isinstance(statement, Communicate) for statement in walk(self.host.statements)):
            raise pickle.PicklingError("in another process the same group's name may stand for other ranks")
        return Program, (self.host, self.capture_obstacle, self.mutated_inputs)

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
        return "\n".join(each.target.emit(each.name, each.typical).text for each in self.launchers)

"""A compiled graph."""

from collections.abc import Callable
from typing import Any

from meshfuse import targets
from meshfuse.host.emit import emit, kernel_variable
from meshfuse.host.ir import HostProgram
from meshfuse.report.report import Report, make_report
from meshfuse.targets.launch import Launchers


class Program:
    """`run` takes a list of arguments, which it empties so that each can be freed early, and returns a list."""

    def __init__(
        self, host: HostProgram, capture_obstacle: str | None, mutated_inputs: list[int], build: bool = True
    ) -> None:
        self.host, self.capture_obstacle, self.mutated_inputs = host, capture_obstacle, mutated_inputs
        self.history: dict[str, object] = {}  # the earlier stages
        self.launchers = [Launchers(each.name, each.kernel, targets.target_for(each.device)) for each in host.kernels]
        self._builds = [each.build(each.typical) for each in self.launchers] if build else []
        emitted = emit(host)
        names = emitted.names | {kernel_variable(host, number): each for number, each in enumerate(self.launchers)}
        exec(compile(emitted.source, "<meshfuse host program>", "exec"), names)
        self.source = emitted.source
        self.run: Callable[[list[Any]], list[Any]] = names["run"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.host, self.capture_obstacle, self.mutated_inputs)

    def wait(self) -> None:
        for build in self._builds:
            build.result()

    def report_bugs_to(self, on_bug: Callable[[Exception], None]) -> None:
        """`on_bug` gets any failure to compile a variant of a kernel in the middle of a run."""
        for each in self.launchers:
            each.on_bug = on_bug

    on_bug = property(fset=report_bugs_to)

    def report(self) -> Report:
        return make_report(self.host, self.launchers, self.source)

    @property
    def stages(self) -> dict[str, str]:
        kernels = "\n".join(each.target.emit(each.name, each.typical).text for each in self.launchers)
        return {name: str(stage) for name, stage in self.history.items()} | {"kernels": kernels, "host": self.source}

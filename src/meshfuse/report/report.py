"""The report that `explain` returns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from meshfuse.graph.ir import Origin
from meshfuse.graph.symbolic import hint
from meshfuse.host.ir import Call, Communicate, HostProgram, Launch, Op, walk
from meshfuse.targets.launch import Launchers

_LIBRARY_OPS = re.compile(r"aten\.\w*(mm|mv|dot|convolution|attention)(_\w*)?\.")


@dataclass(frozen=True)
class KernelReport:
    name: str
    source: str
    schedule: str
    origins: tuple[Origin, ...]
    cuts: tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class CollectiveReport:
    kind: str
    team: tuple[int, ...]
    root: int | None
    nbytes: int


@dataclass(frozen=True)
class Report:
    kernels: list[KernelReport]
    library_calls: list[str]
    fallbacks: list[str]
    collectives: list[CollectiveReport]
    host_program: str
    backward: Report | None = None

    def __str__(self) -> str:
        lines = []
        for number, kernel in enumerate(self.kernels):
            lines += [f"kernel {number}: {kernel.name}", f"  schedule: {kernel.schedule}"]
            lines += [f"  {line}" for line in dict.fromkeys(map(str, kernel.origins))]
            lines += [f"  apart from kernel {other}: {reason}" for other, reason in kernel.cuts]
        lines += [f"library call: {name}" for name in self.library_calls]
        lines += [f"fallback: {name}" for name in self.fallbacks]
        lines += ["", self.host_program]
        return "\n".join(lines + (["backward:", str(self.backward)] if self.backward else []))


def make_report(program: HostProgram, launchers: Sequence[Launchers], host_source: str, graph: object = None) -> Report:
    sources = [each.target.emit(each.name, each.typical) for each in launchers]
    kernels, calls, collectives = [], [], []
    for statement in walk(program.statements):
        if isinstance(statement, Launch):
            each, source = launchers[statement.kernel], sources[statement.kernel]
            schedule = ", then ".join(str(schedule) for _, schedule in each.typical.launches)
            kernels.append(
                KernelReport(each.name, source.prelude + source.text, schedule, statement.origins, statement.cuts)
            )
        elif isinstance(statement, Call) and statement.is_listed:
            calls.append(str(statement.target) if isinstance(statement.target, Op) else statement.origin.op)
        elif isinstance(statement, Communicate):
            sent = statement.collective
            collectives.append(CollectiveReport(sent.kind, tuple(sent.team.ranks), sent.root, hint(statement.nbytes)))
    fallbacks = [name for name in calls if not _LIBRARY_OPS.match(name)]
    library_calls = [name for name in calls if _LIBRARY_OPS.match(name)]
    return Report(kernels, library_calls, fallbacks, collectives, host_source)

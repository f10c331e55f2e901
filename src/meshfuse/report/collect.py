"""Reads the steps off a host program, and finds which step made what each one reads."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshfuse.graph.ir import Graph, Role
from meshfuse.graph.symbolic import Size, hint, product
from meshfuse.host.ir import Call, Communicate, Function, HostProgram, Launch, Loop, Op, Ref, Statement, Take
from meshfuse.report.steps import Boundary, CollectiveStep, FallbackStep, KernelStep, LibraryStep, Step
from meshfuse.report.traffic import call_operand_bytes, eager_bytes, kernel_bytes
from meshfuse.targets.launch import Launchers

_NEVER_FUSED: dict[type[Step], str] = {
    LibraryStep: "a library call is not fused",
    FallbackStep: "a fallback is not fused",
    CollectiveStep: "a collective is not fused",
}


def collect_steps(program: HostProgram, launchers: Sequence[Launchers], graph: Graph | None) -> list[Step]:
    collector = _Collector(launchers, graph)
    collector.visit(program.statements, chunks=None)
    return collector.steps


class _Collector:
    def __init__(self, launchers: Sequence[Launchers], graph: Graph | None) -> None:
        self.launchers = launchers
        # An op that several kernels take part in runs once in eager, so it is credited to the first of them.
        self.uncredited_bytes = dict(eager_bytes(graph)) if graph else {}
        self.operand_bytes = call_operand_bytes(graph) if graph else {}
        self.sources = [each.source for each in launchers]
        self.steps: list[Step] = []
        self.in_control_flow: set[int] = set()  # the steps of the bodies that have ended
        self.launch_steps: list[int] = []  # the number of each launch's step
        self.writers: dict[str, set[int]] = defaultdict(set)  # by the name of a tensor; its views share the set

    def visit(self, statements: Sequence[Statement], chunks: int | None) -> None:
        for statement in statements:
            match statement:
                case Launch():
                    self._launch(statement, chunks)
                case Call():
                    self._call(statement, chunks)
                case Communicate():
                    self._communicate(statement, chunks)
                case Take(name, source):
                    self.writers[name] = set(self.writers[source])
                case Function(name, body):
                    first = len(self.steps) + 1
                    self.visit(body.statements, chunks)
                    self.in_control_flow.update(range(first, len(self.steps) + 1))
                    self.writers[name] = self._writers_of(body.statements[-1].reads)
                case Loop(body, arguments):
                    for chunk, whole in zip(body.arguments, arguments):
                        self.writers[chunk] = self.writers[whole.name]
                    self.visit(body.statements, hint(statement.chunks.most) * (chunks or 1))
                    for inner in body.statements:  # the next loop uses the same names
                        for name in inner.defines:
                            self.writers.pop(name, None)

    def _launch(self, launch: Launch, chunks: int | None) -> None:
        launchers, source = self.launchers[launch.kernel], self.sources[launch.kernel]
        kernel = launchers.kernel
        names = list(zip(itertools.cycle(kernel.buffers), launch.reads))
        loaded, stored = ({access.buffer for access in accesses} for accesses in (kernel.loads, kernel.stores))
        refusals = {self.launch_steps[other]: reason for other, reason in launch.boundaries}
        members: Sequence[Sequence[Size]] = launchers.members or [launch.sizes]  # a batch has several
        self.launch_steps.append(len(self.steps) + 1)
        self._add(
            KernelStep,
            reads=[name for buffer, name in names if buffer in loaded],
            writes=[name for buffer, name in names if buffer in stored],
            refusals=refusals,
            chunks=chunks,
            name=launchers.name,
            origins=launch.origins,
            prelude=source.prelude,
            text=source.text,
            kernel=kernel,
            eager_nbytes=sum(self.uncredited_bytes.pop(origin, 0) for origin in launch.origins),
            schedule=launchers.schedule,
            read_nbytes=sum(kernel_bytes(kernel, kernel.loads, sizes) for sizes in members) * (chunks or 1),
            written_nbytes=sum(kernel_bytes(kernel, kernel.stores, sizes) for sizes in members) * (chunks or 1),
        )

    def _call(self, call: Call, chunks: int | None) -> None:
        out = call.kwargs.get("out")
        reads = [operand.name for operand in call.operands if operand is not out]
        if call.role is Role.OURS:
            self.writers[call.name] = self._writers_of(reads)
            return
        name = str(call.target) if isinstance(call.target, Op) else call.origin.op
        self._add(
            LibraryStep if call.role is Role.LIBRARY else FallbackStep,
            reads=reads,
            writes=[call.name, out.name] if isinstance(out, Ref) else [call.name],
            refusals={},
            chunks=chunks,
            name=name,
            origins=(call.origin,),
            read_nbytes=self.operand_bytes.get(call.origin, 0) * (chunks or 1),
            written_nbytes=sum(hint(product(x.shape)) * x.dtype.itemsize for _, x in call.new_results) * (chunks or 1),
        )

    def _communicate(self, statement: Communicate, chunks: int | None) -> None:
        collective = statement.collective
        self._add(
            CollectiveStep,
            reads=[operand.name for operand in statement.operands],
            writes=statement.results,
            refusals={},
            chunks=chunks,
            name=collective.kind,
            origins=(statement.origin,),
            team=tuple(collective.team.ranks),
            rank=collective.team.rank,
            root=collective.root,
            nbytes=hint(statement.nbytes),
            read_nbytes=hint(statement.nbytes) * (chunks or 1),
            written_nbytes=hint(statement.nbytes) * (chunks or 1),
            reason=collective.reason,
            is_fused=collective.is_fused,
        )
        for name in {operand.name for operand in statement.operands} & set(statement.results):
            self.writers[name].intersection_update({len(self.steps)})  # it has replaced its operand

    def _writers_of(self, names: Iterable[str]) -> set[int]:
        return {number for name in names for number in self.writers[name]}

    def _add(
        self, kind: type[Step], reads: Iterable[str], writes: Iterable[str], refusals: Mapping[int, str], **fields: Any
    ) -> None:
        """`refusals` are fusion's own reasons for keeping this kernel apart from earlier ones."""
        boundaries = tuple(
            Boundary(earlier, refusals.get(earlier) or self._why_never_tried(earlier, kind, fields["chunks"]))
            for earlier in sorted(self._writers_of(reads))
        )
        self.steps.append(kind(number=len(self.steps) + 1, boundaries=boundaries, **fields))
        for name in writes:
            self.writers[name].add(len(self.steps))

    def _why_never_tried(self, number: int, kind: type[Step], chunks: int | None) -> str:
        earlier = self.steps[number - 1]
        if isinstance(earlier, CollectiveStep) and earlier.is_fused and kind is KernelStep:
            return "this kernel finishes the collective, by reading every rank's part"
        if reason := _NEVER_FUSED.get(type(earlier)) or _NEVER_FUSED.get(kind):
            return reason
        if earlier.chunks or chunks:
            return "a stream's loop begins or ends between them"
        if number in self.in_control_flow:
            return "a branch or a loop ends between them"
        return "a later step has written to the same tensor"

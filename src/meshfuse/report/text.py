"""A report as it is printed."""

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator

from meshfuse.report import wording
from meshfuse.report.contents import Contents
from meshfuse.report.steps import KernelStep, Step, total_traffic

_INDENT = " " * 5


def as_text(report: Contents) -> str:
    sections = [overview(report), _host_program(report)]
    if report.backward:
        sections.append(f"Backward: {as_text(report.backward)}")
    return "\n\n".join(sections)


def overview(report: Contents) -> str:
    """The summary and the steps: all but the host program and the backward pass."""
    return "\n".join([_summary(report), "", *_steps(report)]).rstrip()


def _summary(report: Contents) -> str:
    counts = {noun: sum(type(step) is kind for step in report.steps) for kind, noun in wording.KINDS.items()}
    lines = [", ".join(wording.count(number, noun) for noun, number in counts.items())]
    if report.kernels:
        lines.append(f"Kernels move {wording.traffic(*total_traffic(report.kernels))}")
    if report.collectives:
        carried = sum(step.nbytes * (step.chunks or 1) for step in report.collectives)
        lines.append(f"Collectives carry {wording.size(carried)}")
    return "\n".join(lines)


def _steps(report: Contents) -> Iterator[str]:
    first_seen: dict[Hashable, int] = {}
    for step in report.steps:
        heading = f"{step.number:>3}  {wording.KINDS[type(step)]} {step.name}"
        details = (*_user_lines(step), *(f"{key}: {fact}" for key, fact in wording.facts(step).items()))
        first = first_seen.setdefault((step.name, details), step.number)
        if first != step.number:  # a later layer, most likely
            heading, details = f"{heading}, as step {first}", ()
        yield heading
        yield from (_INDENT + line for line in (*details, *_boundaries(step)))


def _user_lines(step: Step) -> Iterator[str]:
    for line, ops in step.lines.items():
        listed = f"[{', '.join(ops)}]" if isinstance(step, KernelStep) and ops else ""
        yield "  ".join(filter(None, (wording.place(line), line.code, listed)))


def _boundaries(step: Step) -> Iterator[str]:
    """Only a kernel's: any other step is apart from its neighbours by its nature."""
    by_reason = defaultdict(list)
    for boundary in step.boundaries if isinstance(step, KernelStep) else ():
        by_reason[boundary.reason].append(str(boundary.step))
    for reason, numbers in by_reason.items():
        yield f"cut from step{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {reason}"


def _host_program(report: Contents) -> str:
    return "Host program\n" + textwrap.indent(report.host_program.rstrip(), _INDENT)

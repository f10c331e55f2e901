"""The report that `explain` returns."""

import os
from collections.abc import Sequence
from pathlib import Path

from meshfuse.graph.ir import Graph
from meshfuse.host.ir import HostProgram
from meshfuse.report.collect import collect_steps
from meshfuse.report.contents import Contents
from meshfuse.report.page import as_html
from meshfuse.report.text import as_text
from meshfuse.targets.launch import Launchers


class Report(Contents):
    """What one rank runs for a program, with each launch site listed once. Print it, or `save_html` it."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with the graph drawn and the sources beside it."""
        # A file's name need not be valid UTF-8.
        Path(path).write_text(as_html(self), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return as_text(self)


def make_report(
    program: HostProgram, launchers: Sequence[Launchers], host_source: str, graph: Graph | None = None
) -> Report:
    """`graph` is what was fused. Without it, eager's bytes are not counted."""
    return Report(tuple(collect_steps(program, launchers, graph)), host_source)

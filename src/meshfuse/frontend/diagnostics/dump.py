"""`MESHFUSE_DUMP=folder`: every stage of every graph, as text, and its report."""

import itertools
import os
from pathlib import Path

from torch import fx

from meshfuse.host.emit import emit
from meshfuse.host.ir import HostProgram
from meshfuse.pipeline import Stage
from meshfuse.program import Program

_numbers = itertools.count()


class Dump:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stage_numbers = itertools.count(1)

    def write(self, name: str, text: str) -> None:
        (self.folder / f"{name}.txt").write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def write_stage(self, name: str, stage: Stage | str) -> None:
        text = emit(stage).source if isinstance(stage, HostProgram) else str(stage)
        self.write(f"{next(self._stage_numbers):02}-{name}", text)

    def write_program(self, program: Program) -> None:
        self.write_stage("kernels", program.kernel_source())
        self.write_stage("host", program.source)
        report = program.report()
        self.write("report", str(report))
        report.save_html(self.folder / "report.html")


def dump_root() -> str:
    return os.environ.get("MESHFUSE_DUMP", "")


def open_dump(role: str, module: fx.GraphModule) -> Dump | None:
    """A folder for one graph. The ATen graph goes in at once, so it is there even if compiling fails."""
    if not dump_root():
        return None
    dump = Dump(Path(dump_root(), f"{os.getpid()}-{next(_numbers):03}-{role}"))
    try:
        dump.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        error.add_note("MESHFUSE_DUMP must name a folder that can be written to.")
        raise
    dump.write("00-aten", module.print_readable(print_output=False, include_stride=True, include_device=True))
    return dump

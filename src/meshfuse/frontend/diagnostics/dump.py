"""`MESHFUSE_DUMP=folder`: every stage of every graph, as text, and its report."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from torch import fx

from meshfuse.program import Program

_numbers = itertools.count()


@dataclass(frozen=True)
class Dump:
    folder: Path

    def write(self, name: str, text: str) -> None:
        (self.folder / f"{name}.txt").write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def write_program(self, program: Program) -> None:
        for number, (stage, text) in enumerate(program.stages.items(), start=1):
            self.write(f"{number:02}-{stage}", text)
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

"""A benchmark's figures: printed as they come, and saved as JSON."""

import contextlib
import json
import platform
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from meshfuse.bench.backends import is_ours
from meshfuse.support.version import VERSION
from meshfuse.targets.cpu.machine import host_processor

Figures = dict[str, float]
Row = dict[str, Figures]  # by backend

_NAME_WIDTH = 30
_CELL_WIDTH = 8


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    spell: Callable[[float], str]


def describe_machine(device: torch.device) -> dict[str, str]:
    processor = f"{host_processor().name}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "torch": torch.__version__,
        "meshfuse": VERSION,
        "python": platform.python_version(),
    }


class Results:
    """A row for each workload, with the same columns for each backend."""

    def __init__(self, benchmark: str, device: torch.device, backends: Sequence[str], path: Path | None) -> None:
        self.benchmark, self.backends, self.path = benchmark, backends, path
        self.machine = describe_machine(device)
        self.rows: dict[str, Row] = {}
        self.details: dict[str, Any] = {}  # saved beside the rows
        self.failures: list[str] = []
        self._columns: Sequence[Column] = ()
        self.save()  # so that a bad path is found before anything is measured
        print(", ".join(f"{key} {value}" for key, value in self.machine.items()))

    def print_heading(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        print()
        self._print_line("", [[backend] for backend in self.backends])
        self._print_line("", [[column.heading for column in columns]] * len(self.backends))

    def add(self, workload: str, row: Row) -> None:
        self.rows[workload] = row
        self._print_line(workload, [self._cells(row.get(backend)) for backend in self.backends])
        self.save()

    @contextlib.contextmanager
    def surviving_failure(self, workload: str, backend: str) -> Iterator[None]:
        """One compiler failing on one workload is a result, and no reason to lose the others."""
        try:
            yield
        except Exception as error:
            self.failures.append(f"{workload} under {backend}")
            message = "".join(traceback.format_exception_only(error))
            print(f"{workload} FAILED under {backend}: {message}", file=sys.stderr, flush=True)

    def figures(self, backend: str, key: str) -> dict[str, float]:
        """By workload."""
        return {workload: row[backend][key] for workload, row in self.rows.items() if key in row.get(backend, ())}

    def print_speedups(self, key: str, label: str) -> None:
        """How many times smaller our figure is than each peer's."""
        for ours in filter(is_ours, self.backends):
            for peer in (backend for backend in self.backends if not is_ours(backend)):
                our_figures, their_figures = self.figures(ours, key), self.figures(peer, key)
                ratios = {
                    name: their_figures[name] / our_figures[name] for name in our_figures if name in their_figures
                }
                if ratios:
                    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
                    print(f"{label}, {ours} over {peer}: {mean:.2f}x geomean, worst {ratios[worst]:.2f}x ({worst})")

    def save(self) -> None:
        if self.path is None:
            return
        document = {
            "benchmark": self.benchmark,
            "machine": self.machine,
            "backends": self.backends,
            "rows": self.rows,
            "failures": self.failures,
        }
        try:
            self.path.write_text(json.dumps(document | self.details, indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise SystemExit(f"meshfuse bench: cannot write the file that --json names: {error}") from None

    def finish(self) -> int:
        """The command's exit status."""
        self.save()
        for failure in self.failures:
            print(f"FAILED: {failure}")
        return int(bool(self.failures))

    def _cells(self, figures: Figures | None) -> list[str]:
        if figures is None:
            return ["FAILED"]
        return [column.spell(figures[column.key]) if column.key in figures else "-" for column in self._columns]

    def _print_line(self, name: str, groups: Sequence[Sequence[str]]) -> None:
        width = max(_CELL_WIDTH * len(self._columns), *map(len, self.backends))
        spelt = ("".join(cell.rjust(_CELL_WIDTH) for cell in cells).rjust(width) for cells in groups)
        print(name.ljust(_NAME_WIDTH) + " |".join(spelt), flush=True)

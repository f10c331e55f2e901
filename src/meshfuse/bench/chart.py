"""`meshfuse bench chart`: draws a benchmark's JSON as an SVG, with every row, won or lost."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshfuse.bench import summary_chart, svg
from meshfuse.bench.backends import is_ours
from meshfuse.bench.results import Row

_COLOURS = {
    "eager": "#b4b9c2",
    "inductor": "#e69f00",
    "inductor-dynamic": "#f2cd7f",
    "inductor-graphs": "#9c6b00",
    "inductor-tuned": "#d55e00",
    "meshfuse": "#0072b2",
    "meshfuse-tuned": "#56b4e9",
    "meshfuse-dynamic": "#7fb8d8",
    "meshfuse-graphs": "#00446b",
    "jit": "#009e73",
    "jit-graphs": "#005f45",
}
_LEFT, _RIGHT, _TOP = 220, 70, 100
_BAR, _GAP = 11, 10


@dataclass(frozen=True)
class _Metric:
    key: str
    title: str
    spell: Callable[[float], str]
    is_relative: bool = False  # rows differ too much to share an axis, so each is drawn against its longest bar


_SHARE = _Metric("share_of_floor", "Kernel speed, as a share of a copy's (longer is better)", "{:.0%}".format)
_METRICS = {
    "kernels": _SHARE,
    "sweep": _SHARE,
    "irregular": _SHARE,
    "fresh": _SHARE,
    "products": _Metric("seconds", "Time (shorter is better)", lambda time: f"{time * 1e6:.0f} µs", is_relative=True),
    "decode": replace(_SHARE, title="Decoding speed, as a share of a copy's (longer is better)"),
    "compile": _Metric("cold_seconds", "First step with empty caches (shorter is better)", "{:.1f} s".format),
    "overhead": _Metric("seconds", "Host time of a call (shorter is better)", lambda time: f"{time * 1e6:.1f} µs"),
    "models": _Metric("seconds", "Time of a step (shorter is better)", lambda time: f"{time * 1e3:.2f} ms", True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "json",
        type=Path,
        nargs="+",
        help="what a benchmark on one device wrote with --json; several are drawn together, as speed over Inductor's",
    )
    parser.add_argument("svg", type=Path, help="the file to write")


def _legend(backends: list[str]) -> Iterator[str]:
    x = 20
    for backend in backends:
        yield f'<rect x="{x}" y="62" width="12" height="12" rx="2" fill="{_COLOURS[backend]}"/>'
        yield svg.text(x + 17, 72, backend)
        x += 36 + 7 * len(backend)


def _bars(row: Row, backends: list[str], metric: _Metric, top: int, full_length: float) -> Iterator[str]:
    for number, backend in enumerate(backends):
        y = top + number * _BAR
        length, label = 0.0, "failed"
        if backend in row:
            value = row[backend][metric.key]
            length, label = value / full_length * (svg.WIDTH - _LEFT - _RIGHT), metric.spell(value)
        yield f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="{_BAR - 1}" fill="{_COLOURS[backend]}"/>'
        weight = "bold" if is_ours(backend) else "normal"
        yield svg.text(_LEFT + length + 4, y + _BAR - 2.5, label, f'font-size="9.5" font-weight="{weight}"')


def draw(document: dict[str, Any]) -> str:
    metric, machine = _METRICS[document["benchmark"]], document["machine"]
    rows: dict[str, Row] = document["rows"]
    backends = document["backends"]
    longest_in = {name: max((row[each][metric.key] for each in row), default=math.ulp(0)) for name, row in rows.items()}
    longest = max(longest_in.values())
    row_height = len(backends) * _BAR + _GAP
    height = _TOP + len(rows) * row_height + _GAP

    shapes = [*_legend(backends)]
    if metric is _SHARE:
        longest = max(longest, 1.0)
        shapes += svg.dashed_line(_LEFT + (svg.WIDTH - _LEFT - _RIGHT) / longest, _TOP - 6, height - _GAP, "a copy")
    for number, (name, row) in enumerate(rows.items()):
        top = _TOP + number * row_height
        shapes.append(svg.text(_LEFT - 8, top + (row_height - _GAP) / 2 + 4, name, 'text-anchor="end"'))
        shapes += _bars(row, backends, metric, top, longest_in[name] if metric.is_relative else longest)
    return svg.page(metric.title, machine, height, shapes)


def run(options: argparse.Namespace) -> int:
    try:
        documents = [json.loads(path.read_text(encoding="utf-8")) for path in options.json]
        chart = draw(documents[0]) if len(documents) == 1 else summary_chart.draw(documents)
        options.svg.write_text(chart, encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"meshfuse bench chart: {error}") from None
    except (KeyError, TypeError, ValueError):
        names, wanted = (
            " or ".join(map(str, options.json)),
            "rows" if len(options.json) == 1 else "times of both compilers",
        )
        raise SystemExit(f"meshfuse bench chart: {names} holds no {wanted} from `meshfuse bench --json`") from None
    return 0

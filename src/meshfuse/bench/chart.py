"""`meshfuse bench chart`: draws a benchmark's JSON as an SVG, with every row, won or lost."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any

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
_WIDTH, _LEFT, _RIGHT, _TOP = 860, 220, 70, 100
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
    parser.add_argument("json", type=Path, help="what a benchmark on one device wrote with --json")
    parser.add_argument("svg", type=Path, help="the file to write")


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def _legend(backends: list[str]) -> Iterator[str]:
    x = 20
    for backend in backends:
        yield f'<rect x="{x}" y="62" width="12" height="12" rx="2" fill="{_COLOURS[backend]}"/>'
        yield _text(x + 17, 72, backend)
        x += 36 + 7 * len(backend)


def _bars(row: Row, backends: list[str], metric: _Metric, top: int, full_length: float) -> Iterator[str]:
    for number, backend in enumerate(backends):
        y = top + number * _BAR
        length, label = 0.0, "failed"
        if backend in row:
            value = row[backend][metric.key]
            length, label = value / full_length * (_WIDTH - _LEFT - _RIGHT), metric.spell(value)
        yield f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="{_BAR - 1}" fill="{_COLOURS[backend]}"/>'
        weight = "bold" if is_ours(backend) else "normal"
        yield _text(_LEFT + length + 4, y + _BAR - 2.5, label, f'font-size="9.5" font-weight="{weight}"')


def _floor_line(longest: float, bottom: int) -> Iterator[str]:
    x = _LEFT + (_WIDTH - _LEFT - _RIGHT) / longest
    yield f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="#8a909b" stroke-dasharray="3 3"/>'
    yield _text(x, _TOP - 11, "a copy", 'text-anchor="middle" fill="#5b616b"')


def draw(document: dict[str, Any]) -> str:
    metric, machine = _METRICS[document["benchmark"]], document["machine"]
    rows: dict[str, Row] = document["rows"]
    backends = document["backends"]
    longest_in = {name: max((row[each][metric.key] for each in row), default=math.ulp(0)) for name, row in rows.items()}
    longest = max(longest_in.values())
    row_height = len(backends) * _BAR + _GAP
    height = _TOP + len(rows) * row_height + _GAP

    shapes = [
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(20, 28, metric.title, 'font-size="16" font-weight="bold"'),
        _text(20, 47, f"{machine['device']}, torch {machine['torch']}", 'fill="#5b616b"'),
        *_legend(backends),
    ]
    if metric is _SHARE:
        longest = max(longest, 1.0)
        shapes += _floor_line(longest, height - _GAP)
    for number, (name, row) in enumerate(rows.items()):
        top = _TOP + number * row_height
        shapes.append(_text(_LEFT - 8, top + (row_height - _GAP) / 2 + 4, name, 'text-anchor="end"'))
        shapes += _bars(row, backends, metric, top, longest_in[name] if metric.is_relative else longest)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1c2026">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def run(options: argparse.Namespace) -> int:
    try:
        options.svg.write_text(draw(json.loads(options.json.read_text(encoding="utf-8"))), encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"meshfuse bench chart: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise SystemExit(f"meshfuse bench chart: {options.json} holds no rows from `meshfuse bench --json`") from None
    return 0

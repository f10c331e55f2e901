"""Draws several benchmarks in one chart, as meshfuse's speed over Inductor's."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from meshfuse.bench import svg
from meshfuse.bench.backends import is_ours
from meshfuse.bench.results import Row

_LEFT, _RIGHT, _TOP, _ROW = 260, 70, 84, 22
_MOST_ROWS = 6  # of one benchmark; more are shown by their mean and their extremes
_WON, _LOST = "#0072b2", "#e69f00"


def _speedup(row: Row) -> float:
    """Each compiler takes the fastest of its modes that were measured."""
    inductors = min(figures["seconds"] for backend, figures in row.items() if backend.startswith("inductor"))
    return inductors / min(figures["seconds"] for backend, figures in row.items() if is_ours(backend))


def _bars(document: dict[str, Any]) -> Iterator[tuple[str, float]]:
    speedups = {name: _speedup(row) for name, row in document["rows"].items()}
    if len(speedups) <= _MOST_ROWS:
        yield from speedups.items()
        return
    name = f"{len(speedups)} {document['benchmark']} programs"
    yield f"{name}, the best", max(speedups.values())
    yield f"{name}, geometric mean", statistics.geometric_mean(speedups.values())
    yield f"{name}, the worst", min(speedups.values())


def draw(documents: Sequence[dict[str, Any]]) -> str:
    bars = [bar for document in documents for bar in _bars(document)]
    least, most = (math.log(extreme(1, *(speedup for _, speedup in bars))) for extreme in (min, max))

    def x_of(speedup: float) -> float:
        return _LEFT + (math.log(speedup) - least) / ((most - least) or 1) * (svg.WIDTH - _LEFT - _RIGHT)

    height = _TOP + len(bars) * _ROW + 10
    shapes = svg.dashed_line(x_of(1), _TOP - 6, height - 10, "Inductor")
    for number, (name, speedup) in enumerate(bars):
        y, (start, end) = _TOP + number * _ROW, sorted((x_of(1), x_of(speedup)))
        colour = _WON if speedup >= 1 else _LOST
        shapes += [
            svg.text(_LEFT - 12, y + 12, name, 'text-anchor="end"'),
            f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="{_ROW - 6}" fill="{colour}"/>',
            svg.text(end + 5, y + 12, f"{speedup:.2f}x", 'font-weight="bold"'),
        ]
    return svg.page("Speed over Inductor's, on a logarithmic scale", documents[0]["machine"], height, shapes)

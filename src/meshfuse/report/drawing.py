"""The pictures on either side of a step's card, as SVG. A picture may reach into the rows above its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from meshfuse.report.steps import CollectiveStep, Step

_ROW_HEIGHT = 56  # as in page.css
_MIDDLE = _ROW_HEIGHT // 2
_ARCS_WIDTH, _NODE_X, _NODE_RADIUS = 96, 76, 11
_RANK_SPACING, _WIDEST_MESH = 22, 176


def arcs(step: Step) -> str:
    """The step's node, with an arc from each step that it reads. Longer arcs swing wider, so that they nest."""
    shapes = []
    for boundary in step.boundaries:
        distance = step.number - boundary.step
        top, edge = _MIDDLE - distance * _ROW_HEIGHT, _NODE_X - _NODE_RADIUS
        swing = edge - min(30 * math.log2(distance), 80)
        straight = f"M{_NODE_X} {top + _NODE_RADIUS}V{_MIDDLE}"
        curved = f"M{edge} {top}C{swing:.0f} {top} {swing:.0f} {_MIDDLE} {edge} {_MIDDLE}"
        shapes.append(f'<path d="{straight if distance == 1 else curved}"/>')
    shapes.append(f'<circle cx="{_NODE_X}" cy="{_MIDDLE}" r="{_NODE_RADIUS}"/>')
    shapes.append(f'<text x="{_NODE_X}" y="{_MIDDLE + 4}">{step.number}</text>')
    return _svg("arcs", _ARCS_WIDTH, _ROW_HEIGHT, shapes)


@dataclass(frozen=True)
class Mesh:
    """A line down the page for each rank that this one talks to. A collective is a bar across its team's lines."""

    x_of: dict[int, float]  # by rank; empty on a single device
    rank: int | None
    spacing: float

    @classmethod
    def of(cls, collectives: Sequence[CollectiveStep]) -> Self:
        ranks = sorted({rank for collective in collectives for rank in collective.team})
        spacing = min(_RANK_SPACING, _WIDEST_MESH / max(len(ranks), 1))
        x_of = {rank: round(_RANK_SPACING + column * spacing, 1) for column, rank in enumerate(ranks)}
        return cls(x_of, collectives[0].rank if collectives else None, spacing)

    def heading(self) -> str:
        if self.rank is None:
            return ""
        labelled = self.x_of if self.spacing == _RANK_SPACING else [self.rank]
        labels = [f'<text x="{self.x_of[rank]}" y="12">{rank}</text>' for rank in labelled]
        return f'<div class="ranks">as rank {self.rank} sees it{_svg("mesh", self._width, 16, labels)}</div>'

    def row(self, step: Step) -> str:
        if self.rank is None:
            return ""
        lines = "".join(f"M{x} 0V{_ROW_HEIGHT}" for x in self.x_of.values())
        team, root = (step.team, step.root) if isinstance(step, CollectiveStep) else ((self.rank,), None)
        xs = [self.x_of[rank] for rank in team]
        shapes = [f'<path class="lines" d="{lines}"/>', f'<path d="M{min(xs)} {_MIDDLE}H{max(xs)}"/>']
        shapes += [f'<circle cx="{x}" cy="{_MIDDLE}" r="{min(5, self.spacing / 2):.1f}"/>' for x in xs]
        if root in self.x_of:
            shapes.append(f'<circle class="root" cx="{self.x_of[root]}" cy="{_MIDDLE}" r="8"/>')
        return _svg("mesh", self._width, _ROW_HEIGHT, shapes)

    @property
    def _width(self) -> float:
        return max(self.x_of.values()) + _RANK_SPACING / 2


def _svg(style: str, width: float, height: int, shapes: Sequence[str]) -> str:
    return f'<svg class="{style}" width="{width}" height="{height}">{"".join(shapes)}</svg>'

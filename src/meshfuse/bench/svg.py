"""The parts that every chart has."""

from collections.abc import Iterable
from html import escape

WIDTH = 860
GREY = 'fill="#5b616b"'


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def dashed_line(x: float, top: float, bottom: float, label: str) -> list[str]:
    line = f'<path d="M{x:.1f} {top}V{bottom}" stroke="#8a909b" stroke-dasharray="3 3"/>'
    return [line, text(x, top - 5, label, f'text-anchor="middle" {GREY}')]


def page(title: str, machine: dict[str, str], height: int, shapes: Iterable[str]) -> str:
    heading = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1c2026">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(20, 28, title, 'font-size="16" font-weight="bold"'),
        text(20, 47, f"{machine['device']}, torch {machine['torch']}", GREY),
    ]
    return "\n".join([*heading, *shapes, "</svg>\n"])

"""A report as one page of HTML, with no script and nothing to fetch.

Each step is a row: arcs to the steps that it reads from, a card, and on a mesh the ranks that take part. The card is
a radio button's label, and the style sheet shows the panel of the row that is checked.
"""

import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources

from meshfuse.report import drawing, wording
from meshfuse.report.contents import Contents
from meshfuse.report.steps import CollectiveStep, KernelStep, Step, total_traffic

_CONTEXT_LINES = 1
_ROWS_IN_SIGHT = 10
_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>meshfuse report</title>
<style>
{style}</style>
</head>
<body>
<main>
<header><h1>mesh<b>fuse</b> report</h1><p>Click a step, or move with the arrow keys.</p></header>
{passes}
</main>
</body>
</html>
"""


def as_html(report: Contents) -> str:
    passes: dict[str, Contents]
    passes = {"Forward": report, "Backward": report.backward} if report.backward else {"Program": report}
    sections = (_Pass(title, each, is_first=each is report).html() for title, each in passes.items())
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return _PAGE.format(style=style, passes="\n".join(sections))


class _Pass:
    """The forward pass or the backward one."""

    def __init__(self, title: str, report: Contents, is_first: bool) -> None:
        self.title, self.report = title, report
        self.mesh = drawing.Mesh.of(report.collectives)
        self.first_with_text = {kernel.text: kernel for kernel in reversed(report.kernels)}
        # The page opens on the kernel in sight that holds the most ops. Number 0 is the host program.
        in_sight = [kernel for kernel in report.kernels if kernel.number <= _ROWS_IN_SIGHT]
        fullest = max(in_sight, key=lambda kernel: len(kernel.origins), default=None)
        self.selected = (fullest.number if fullest else 0) if is_first else None

    def html(self) -> str:
        rows = [self.mesh.heading(), *map(self._step_row, self.report.steps), self._host_row()]
        return "\n".join([f"<h2>{self.title}</h2>", self._totals(), '<div class="graph">', *rows, "</div>"])

    def _totals(self) -> str:
        report, tiles = self.report, []
        for kind, noun in wording.KINDS.items():
            number = sum(type(step) is kind for step in report.steps)
            if number or kind is not CollectiveStep:
                tiles.append(f'<div class="{_style_of(kind)}"><b>{number}</b>{noun}{"s" * (number != 1)}</div>')
        bars = _bars(*total_traffic(report.kernels)) if report.kernels else ""
        return f'<div class="totals">{"".join(tiles)}{bars}</div>'

    def _row(self, number: int, styles: str, contents: Iterable[str]) -> str:
        state = " checked autofocus" if number == self.selected else ""
        button = f'<input type="radio" name="step" id="{self.title}-{number}"{state}>'
        return f'<div class="row {styles}">{button}{"".join(contents)}</div>'

    def _label(self, number: int, contents: str, style: str = "link") -> str:
        return f'<label class="{style}" for="{self.title}-{number}">{contents}</label>'

    def _step_row(self, step: Step) -> str:
        code = " · ".join(dict.fromkeys(line.code for line in step.lines if line.code))
        figure = wording.size(step.nbytes) if isinstance(step, KernelStep | CollectiveStep) else ""
        chunks = f"<em>{wording.count(step.chunks, 'chunk')}</em>" if step.chunks else ""
        card = f"<b>{escape(step.name)}</b><span>{chunks}{figure}</span><code>{escape(code)}</code>"
        panel = f'<section class="panel">{"".join(self._panel(step))}</section>'
        contents = [drawing.arcs(step), self._label(step.number, card, "card"), self.mesh.row(step), panel]
        return self._row(step.number, _style_of(type(step)) + " streamed" * bool(step.chunks), contents)

    def _host_row(self) -> str:
        card = self._label(0, "<b>Host program</b><code>the Python that allocates, launches and frees</code>", "card")
        panel = f'<section class="panel"><h3>Host program</h3><pre>{escape(self.report.host_program)}</pre></section>'
        return self._row(0, "host", [card, panel])

    def _panel(self, step: Step) -> Iterator[str]:
        yield f"<h3><small>step {step.number} · {wording.KINDS[type(step)]}</small>{escape(step.name)}</h3><dl>"
        for heading, fact in wording.facts(step).items():
            yield f"<dt>{heading}</dt><dd>{escape(fact)}</dd>"
        for boundary in step.boundaries:
            earlier = self._label(boundary.step, f"step {boundary.step}")
            yield f"<dt>cut from {earlier}</dt><dd>{escape(boundary.reason)}</dd>"
        yield "</dl><h4>Your code</h4>"
        yield from _excerpts(step)
        if not isinstance(step, KernelStep):
            return
        first = self.first_with_text[step.text]
        if first is step:
            yield f'<h4>What it computes</h4><pre class="short">{escape(str(step.kernel))}</pre>'
            yield f"<h4>Generated source</h4><pre>{escape(step.text)}</pre>"
            if step.prelude:
                yield f"<details><summary>Its prelude</summary><pre>{escape(step.prelude)}</pre></details>"
        else:
            yield f"<h4>Generated source</h4><p>That of {self._label(first.number, f'step {first.number}')}.</p>"


def _style_of(kind: type[Step]) -> str:
    return wording.KINDS[kind].split()[0]


def _bars(nbytes: int, eager_nbytes: int) -> str:
    longest = max(nbytes, eager_nbytes, 1)
    bars = (
        f'<span>{name}</span><i class="{name}" style="width:{count / longest:.1%}"></i><b>{wording.size(count)}</b>'
        for name, count in {"fused": nbytes, "eager": eager_nbytes}.items()
    )
    return f'<div class="bars" title="Bytes read and written by the kernels, and by the same ops">{"".join(bars)}</div>'


def _excerpts(step: Step) -> Iterator[str]:
    """For each file, the step's lines among their neighbours."""
    marked: dict[str, dict[int, tuple[str, list[str]]]] = defaultdict(dict)
    for line, ops in step.lines.items():
        marked[line.file][line.line] = line.code, ops
    for file, lines in marked.items():
        yield f'<div class="excerpt"><p>{escape(file)}</p>'
        nearby = {number + step for number in lines for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        for number in sorted(nearby):
            traced, ops = lines.get(number, ("", []))
            code = linecache.getline(file, number).rstrip() or traced  # a file typed at a prompt is gone
            if code or number in lines:
                styles = "line" + " marked" * (number in lines) + " apart" * (number - 1 not in nearby)
                tags = "".join(f"<em>{escape(op)}</em>" for op in ops)
                yield f'<div class="{styles}"><i>{number or ""}</i><code>{escape(code)}</code><span>{tags}</span></div>'
        yield "</div>"

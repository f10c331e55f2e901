"""Every Python example in the manual runs. The examples of a page share one namespace, as a reader's would."""

import re
import runpy
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
JOINS_A_JOB = re.compile(r"\binit\(|init_process_group")


def single_process_examples(page):
    """As one script, with the page's line numbers. Those from joining a job onwards are for the multi-rank tests."""
    script = ""
    for number, part in enumerate(re.split(r"(?s)(?<=```python\n)(.*?)(?=```)", page.read_text(encoding="utf-8"))):
        is_example = number % 2
        if is_example and JOINS_A_JOB.search(part):
            break
        script += part if is_example else "\n" * part.count("\n")
    return script


PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if single_process_examples(page).strip()], ids=lambda p: p.name
)
def test_the_examples_run_through_the_compiler(page, programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text(single_process_examples(page), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
    assert programs


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"

"""Every Python example in the manual runs, and every link leads somewhere."""

import ast
import itertools
import re
import runpy
import textwrap

import manual
import pytest


def single_process_scripts():
    """Each script, up to the example that joins a job."""
    for page in manual.PAGES:
        for number, script in enumerate(manual.scripts(page)):
            if examples := list(itertools.takewhile(lambda example: not manual.joins_a_job(example), script)):
                yield pytest.param(manual.at_their_lines(page, examples), id=f"{page}-{number}")


@pytest.mark.parametrize("source", list(single_process_scripts()))
def test_the_examples_run_through_the_compiler(source, programs, tmp_path, monkeypatch):
    if "from transformers import" in source:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text(source, encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
    assert programs


def is_python(language, source):
    if language:
        return language.lower().startswith("py")
    try:
        return any(isinstance(node, (ast.Call, ast.Import, ast.ImportFrom)) for node in ast.walk(ast.parse(source)))
    except SyntaxError:
        return False


@pytest.mark.parametrize("page", manual.PAGES)
def test_no_example_is_left_out(page):
    blocks = re.findall(r"(?ms)^ *(```+|~~~+) *(\w*)[^\n]*\n(.*?)^ *\1", manual.text_of(page))
    written = [source for _, language, source in blocks if is_python(language, textwrap.dedent(source))]
    assert written == manual.examples(page), "only a block that opens with ```python, at the margin, is run"
    if page in manual.OWN_TESTS:
        test = (manual.CHECKOUT / "tests" / manual.OWN_TESTS[page]).read_text(encoding="utf-8")
        assert re.search(rf'manual\.(run|examples)\("{page}"\)', test), "its own test no longer runs it"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES.values(), ids=manual.PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"

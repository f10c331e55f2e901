"""The manual's Python examples, and which test runs each.

`frontend/test_docs.py` runs those for one process. A script that joins a job runs on two ranks: in a test that is
written for its page, or else in `sharding/test_examples.py`.
"""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]}

# On other pages the examples form one script, as they would for a reader who goes from the top.
EACH_EXAMPLE_IS_A_SCRIPT = {"getting-started.md"}

# These tests also check what the page says of its examples.
OWN_TESTS = {
    "collectives.md": "collectives/test_launch.py",
    "jobs.md": "sharding/test_jobs.py",
    "nvfuser.md": "nvfuser/test_multidevice.py",
    "planning.md": "search/test_on_ranks.py",
    "streams.md": "streams/test_docs_and_bench.py",
}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", text_of(page))


def joins_a_job(source):
    return bool(re.search(r"\binit\(|init_process_group", source))


def scripts(page):
    """Each as a list of examples."""
    return [[example] for example in examples(page)] if page in EACH_EXAMPLE_IS_A_SCRIPT else [examples(page)]


def run(page, chosen=None):
    """Runs some of a page's examples, or all, in one namespace, and returns it."""
    namespace = {"__name__": "example"}
    exec(compile(at_their_lines(page, examples(page) if chosen is None else chosen), page, "exec"), namespace)
    return namespace


def at_their_lines(page, chosen):
    """One script in which each example has the line numbers that it has on the page."""
    text, script, position = text_of(page), "", 0
    for example in chosen:
        start = text.index(f"```python\n{example}```", position) + len("```python\n")
        script += "\n" * text.count("\n", position, start) + example
        position = start + len(example)
    return script

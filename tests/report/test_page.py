import importlib.util
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

import meshfuse

MARKUP = '<img src="x" onerror="alert(1)">&amp;</pre></style><script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def page_of(report, folder):
    report.save_html(folder / "report.html")
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def residual(x, weight):
    y = x.softmax(-1)
    return (y @ weight).sin() + y


@pytest.fixture(scope="module")
def report():
    return meshfuse.explain(residual, torch.randn(8, 32, requires_grad=True), torch.randn(32, 32))


def test_the_page_has_every_step_and_source_and_fetches_nothing(report, tmp_path):
    page = page_of(report, tmp_path)
    buttons = {button["id"] for button in page.all("input")}
    assert len(buttons) == len(report.steps) + len(report.backward.steps) + 2  # with the two host programs
    assert {label["for"] for label in page.all("label")} == buttons
    assert len(page.all("path")) == sum(len(step.boundaries) for step in (*report.steps, *report.backward.steps))
    for each in (report, report.backward):
        assert each.host_program in page.text and all(kernel.source in page.text for kernel in each.kernels)
    assert "    return (y @ weight).sin() + y" in page.text
    assert not page.all("script") and "url(" not in page.text and "@import" not in page.text
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)


def test_code_and_file_names_stay_text(tmp_path):
    path = tmp_path / "<img src=x>é.py"
    path.write_text(f"def function(x):\n    # before {MARKUP}\n    return x.sin()  # {MARKUP}\n", encoding="utf-8")
    specification = importlib.util.spec_from_file_location("users_module", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)

    page = page_of(meshfuse.explain(module.function, torch.ones(4)), tmp_path)
    assert not page.all("img") and not page.all("script")
    assert str(path) in page.text and f"# before {MARKUP}" in page.text and f"x.sin()  # {MARKUP}" in page.text


def test_code_that_has_no_file(tmp_path):
    function = eval(compile("lambda x: x.sin()", "<typed \udcff>", "eval"))
    assert "<typed " in page_of(meshfuse.explain(function, torch.ones(4)), tmp_path).text


def test_equal_kernels_share_one_listing(tmp_path):
    report = meshfuse.explain(lambda x: ((x @ x).sin() @ x).sin(), torch.randn(8, 8))
    page = page_of(report, tmp_path)
    assert len(report.kernels) == 2 and page.text.count(report.kernels[0].source) == 1
    assert "That of step 2." in page.text


# Clicks each card, and lists the heading of the one panel that is then visible.
DRIVER = """<script>
const headings = [...document.querySelectorAll(".card")].map(card => {
  card.click();
  const visible = [...document.querySelectorAll(".panel")].filter(panel => panel.checkVisibility());
  return visible.map(panel => panel.querySelector("h3").lastChild.textContent).join("+");
});
document.body.textContent = headings.join("|");
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_click_shows_that_steps_panel(report, tmp_path):
    path = tmp_path / "report.html"
    report.save_html(path)
    path.write_text(path.read_text().replace("default-src 'none';", "") + DRIVER)
    command = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    shown = subprocess.run([*command, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=100).stdout
    names = [[*(step.name for step in each.steps), "Host program"] for each in (report, report.backward)]
    assert f"<body>{'|'.join(names[0] + names[1])}" in shown

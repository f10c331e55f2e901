import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["api.md", "troubleshooting.md"])
def test_the_examples_run_compiled(page, programs):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(compile("\n".join(examples), page, "exec"), {"__name__": "example"})
    assert any(program.runs for program in programs)

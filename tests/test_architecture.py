"""The listings in docs/architecture.md are the compiler's own. `python tests/test_architecture.py` rewrites them."""

import os
import re
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

from meshfuse import targets
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.target import CudaTarget

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
H100 = CudaTarget(Gpu(architecture=90, multiprocessors=132))


def stages_of(example):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MESHFUSE_DUMP=folder),
        mock.patch.object(targets, "target_for", lambda device: H100),
    ):
        names = {}
        exec(example, names)
        stages = {path.stem.split("-")[-1]: path.read_text() for path in Path(folder).glob("*/*.txt")}
    ops = re.findall(r"(\w+): .* = torch\.ops\.(aten.*?\))(?:;|\n)", stages["aten"])
    return stages | {
        "aten": "\n".join(f"{name} = {call}" for name, call in ops),
        "schedule": names["report"].kernels[0].schedule,
        "cuda": stages["kernels"][stages["kernels"].index('extern "C"') :],
    }


def regenerated(page):
    stages = stages_of(re.search(r"(?s)```python\n(.*?)```", page)[1])
    return re.sub(
        r"(?s)```text (\w+)\n.*?```",
        lambda block: f"```text {block[1]}\n{textwrap.dedent(stages[block[1]]).strip()}\n```",
        page,
    )


def test_every_listing_is_current():
    page = PAGE.read_text()
    assert page.count("```text ") == 6
    assert page == regenerated(page)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))

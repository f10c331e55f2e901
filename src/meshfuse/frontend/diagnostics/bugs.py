"""Turning a failure inside the compiler into an error that a user can act on."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import fx

from meshfuse.errors import InternalError, MeshfuseError
from meshfuse.frontend.lines import origin_in
from meshfuse.frontend.repro import write_script
from meshfuse.support.version import VERSION

_NOT_OUR_BUGS = (MeshfuseError, MemoryError, torch.OutOfMemoryError)

_MESSAGE = """\
meshfuse failed to compile your program. This is a bug in meshfuse, not in your code.

  at {line}
  {cause}

To carry on without fusion, set MESHFUSE_DISABLE=1, or make the call under `with meshfuse.disabled():`.
Please report this on the issue tracker of the repository that you installed meshfuse from, with this message.
{script}
(meshfuse {version}, torch {torch_version})"""


class BugReporter:
    """Reports failures in compiling one graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module: fx.GraphModule | None = module
        self._first_line = _first_line(module)
        self._script = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.report(failure)

    def report(self, failure: Exception) -> NoReturn:
        if isinstance(failure, _NOT_OUR_BUGS):
            raise failure
        origin = getattr(failure, "origin", None)
        raise InternalError(
            _MESSAGE.format(
                line=str(origin) if origin and origin.line else self._first_line,
                cause=f"{type(failure).__name__}: {failure}",
                script=self._save_script(),
                version=VERSION,
                torch_version=torch.__version__,
            )
        ) from failure

    def _script_text(self) -> str:
        return write_script(self._module) if self._module else self._script

    def _save_script(self) -> str:
        try:
            with tempfile.NamedTemporaryFile("wb", prefix="meshfuse-repro-", suffix=".py", delete=False) as file:
                file.write(self._script_text().encode())
        except OSError as error:
            return f"A script that reproduces it could not be saved: {error}"
        return f"Attach this script, which reproduces it without your model or its weights: {file.name}"

    def __getstate__(self) -> dict[str, object]:
        # A traced graph does not pickle, so it travels as its script.
        return {"_module": None, "_first_line": self._first_line, "_script": self._script_text()}


def _first_line(module: fx.GraphModule) -> str:
    for node in module.graph.nodes:
        if node.op != "placeholder" and (origin := origin_in(node.stack_trace or "")).line:
            return str(origin)
    return "an unknown line"

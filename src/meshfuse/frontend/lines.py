"""Speaking in the user's terms: their line in a stack that is mostly torch's and ours, and their names."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from meshfuse.frontend.torch_internals import TracingContext
from meshfuse.graph.ir import Origin

_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FILES = (
    *(f"{Path(torch.__file__).parent}/", f"{_PACKAGE}/frontend/", f"{_PACKAGE}/nvfuser/"),
    *("<meshfuse", "<eval_with_key>", f"{Path(inspect.__file__).parent}/contextlib.py"),
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?! *File ")(.*))?')


@functools.lru_cache(maxsize=4096)
def origin_in(stack_trace: str) -> Origin:
    """The innermost of the user's lines in a traced node's stack, or else of torch's, as for a bare `nn.Linear`."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(f"{_PACKAGE}/frontend/")]
    users = [frame for frame in frames if not frame[0].startswith(_LIBRARY_FILES)] or frames
    return Origin(users[-1][0], int(users[-1][1]), users[-1][2].strip()) if users else Origin()


def user_line() -> str:
    """The line that is being traced, or else the one that is running, as a traceback would print it."""
    return user_line_in([*traceback.extract_stack(), *TracingContext.extract_stack()])


def user_line_in(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost frame outside torch and our front ends."""
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(_LIBRARY_FILES)), stack[0])
    return f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n'


def levels_to_user() -> int:
    """The `stacklevel` at which the caller's warning names the user's line."""
    callers = reversed(traceback.extract_stack()[:-1])
    return next(level for level, frame in enumerate(callers, 1) if not frame.filename.startswith(_LIBRARY_FILES))


class ArgumentNames:
    """Rewrites Dynamo's names for the values of a frame, such as `L['args'][0]`, as the user would write them."""

    def __init__(self, function: Callable[..., Any] | str) -> None:
        """Takes the function that a jit entry calls, or the name of any other frame."""
        self._function = function

    @property
    def function(self) -> str:
        function = self._function
        return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)

    def in_users_terms(self, expression: str) -> str:
        text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", expression)
        text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", text)
        if isinstance(self._function, str):
            return text
        text = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
        text = re.sub(r"\bfunction\b", "self" if isinstance(self._function, torch.nn.Module) else self.function, text)
        names = self._positional_names()
        return re.sub(r"\bargs\[(\d+)\]", lambda found: names.get(int(found[1]), found[0]), text)

    def _positional_names(self) -> dict[int, str]:
        function: Any = getattr(self._function, "forward", self._function)
        if not inspect.isfunction(function) and not inspect.ismethod(function):
            return {}
        parameters = inspect.signature(function).parameters.values()
        return dict(enumerate(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD))

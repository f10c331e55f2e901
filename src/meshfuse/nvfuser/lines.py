"""Tying a step to the line of the user's that recorded it, although it is computed much later."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.fx.traceback import set_stack_trace

_OUR_FOLDER = f"{Path(__file__).parent}/"


def called_from_here(compute: Callable[..., Any]) -> Callable[..., Any]:
    """`compute`, under a frame that names the user's current line. A trace gives its ops that line too."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frame = frame.f_back
    line = traceback.format_stack(frame, limit=1)

    def traced_at_line(*arguments: Any) -> Any:
        set_stack_trace(line)
        return compute(*arguments)

    call = lambda *arguments: traced_at_line(*arguments)  # noqa: E731 (all on one line, which is then renumbered)
    call.__code__ = call.__code__.replace(
        co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno, co_name=frame.f_code.co_name
    )
    return call

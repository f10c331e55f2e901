"""Finding the user's line in a stack that is mostly torch's and ours."""

import linecache
from pathlib import Path
from types import FrameType

import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FILES = (f"{Path(torch.__file__).parent}/", f"{_PACKAGE}/frontend/", f"{_PACKAGE}/nvfuser/", "<meshfuse")


def user_line(frame: FrameType) -> str:
    """The innermost frame outside torch and our front ends, from `frame` outwards, as a traceback would print it."""
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FILES):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f'  File "{file}", line {number}, in {frame.f_code.co_name}\n    {linecache.getline(file, number).strip()}\n'

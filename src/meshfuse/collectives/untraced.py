"""Keeps Dynamo out of our process group."""

from types import FunctionType
from typing import TypeVar

import torch

_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)

Class = TypeVar("Class", bound=type)


def untraced(cls: Class) -> Class:
    """For a class whose methods C++ calls, as DDP does in the middle of a compiled function.

    `torch.compiler.disable` would load Dynamo, which takes seconds, and add a microsecond to every call.
    """
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            _frames.set_code_exec_strategy(method.__code__, _SKIP_WITH_CALLEES)
    return cls

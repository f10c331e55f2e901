"""Keeps Dynamo out of our process group."""

from types import FunctionType
from typing import TypeVar

from meshfuse.support.torch_runtime import frame_evaluation

_SKIP_WITH_CALLEES = frame_evaluation._FrameExecStrategy(
    frame_evaluation._FrameAction.SKIP, frame_evaluation._FrameAction.SKIP
)

Class = TypeVar("Class", bound=type)


def untraced(cls: Class) -> Class:
    """For a class whose methods C++ calls, as DDP does in the middle of a compiled function.

    `torch.compiler.disable` would load Dynamo, which takes seconds, and add a microsecond to every call.
    """
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            frame_evaluation.set_code_exec_strategy(method.__code__, _SKIP_WITH_CALLEES)
    return cls

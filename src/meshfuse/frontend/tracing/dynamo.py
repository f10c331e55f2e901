"""The private parts of Dynamo that `jit` drives, so that a new release of torch breaks one file."""

import contextlib
import functools
import logging
import re
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code, set_eval_frame
from torch._dynamo import config, eval_frame
from torch._dynamo.convert_frame import CatchErrorsWrapper, convert_frame_assert
from torch._dynamo.exc import Unsupported
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import ExactWeakKeyDictionary

__all__ = ["ConvertFrameReturn", "Unsupported", "config"]

_TALKATIVE_LOGGERS = ("torch._subclasses.fake_tensor", "torch._dynamo.exc", "torch._dynamo.variables.ctx_manager")

#: Sets the calling thread's callback for frames that have no trace, or None to run plain Python. Returns the last one.
set_frame_callback: Callable[[Any], Any] = set_eval_frame
forget_traces = reset_code
never_trace = eval_frame.skip_code
table_by_code = ExactWeakKeyDictionary


def frame_converter(backend: Callable[..., Any], whole: bool) -> Callable[..., ConvertFrameReturn]:
    """Traces a frame into guarded bytecode that calls what `backend` makes of its graph."""
    return convert_frame_assert(backend, one_graph=whole)


def frame_callback(convert: Any) -> Any:
    """Calls `convert` with each frame that is not torch's own, while holding Dynamo's lock."""
    _prepare_torch()
    return CatchErrorsWrapper(convert, Hooks())


@functools.cache
def _prepare_torch() -> None:
    """Marks the parts of torch.optim and torch.fx that Dynamo must not trace, as `torch.compile` does at first use."""
    validates = torch.distributions.Distribution._validate_args
    eval_frame.TorchPatcher.patch.__wrapped__()
    torch.distributions.Distribution.set_default_validate_args(validates)  # which it turns off for the whole process


def trace_even_without_tensors(code: CodeType) -> None:
    eval_frame.always_optimize_code_objects[code] = True


def has_traces(code: CodeType) -> bool:
    return bool(_debug_get_cache_entry_list(code))


def run_in_python_once() -> ConvertFrameReturn:
    return ConvertFrameReturn(apply_to_code=False)


def call_graphs_directly(code: CodeType, frame_globals: dict[str, Any]) -> None:
    """Replace the wrapper that Dynamo puts around each graph of `code`, which takes microseconds, by a bare one."""
    for name in code.co_names:
        if name.startswith("__compiled_fn"):
            frame_globals[name] = untraced(frame_globals[name]._torchdynamo_orig_callable)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from Dynamo together with all that it calls."""

    def call(*args: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(callback)

    never_trace(call.__code__)
    return call


def failed_guard(trace: Any, frame: Any) -> str:
    """The first condition of a frame's latest trace that does not hold now."""
    if not hasattr(trace.guard_manager, "root"):  # an object that it depended on has been freed
        return ""
    parts = trace.guard_manager.check_verbose(dict(frame.f_locals)).verbose_code_parts
    return parts[0].splitlines()[0] if parts else ""


def source_name(placeholder: fx.Node) -> str:
    """The Python expression that gives an argument of a graph, with `L['x']` for the frame's local `x`."""
    source = getattr(placeholder, "_dynamo_source", None)
    return re.sub(r"^___as_tensor\((.*)\)$", r"\1", source.name) if source else placeholder.name


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep a trace from logging what it cannot follow, which then runs in Python and is not the user's concern."""
    thread, loggers = threading.get_ident(), list(map(logging.getLogger, _TALKATIVE_LOGGERS))

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for logger in loggers:
        logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_from_another_thread)

"""`jit` and `explain`."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast, overload

import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling

from meshfuse.frontend.calling.compiler import Settings
from meshfuse.frontend.jit import frames
from meshfuse.frontend.jit.module import jit_module
from meshfuse.frontend.modes import wants_autotuning, wants_cuda_graphs
from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.torch_internals import is_intercepted
from meshfuse.frontend.tracing.dynamo import forget_traces, set_frame_callback, trace_even_without_tensors
from meshfuse.report import Report

Function = TypeVar("Function", bound=Callable[..., Any])

_entry_numbers = itertools.count()


@overload
def jit(fn_or_module: Function, *, mode: str | None = None) -> Function: ...
@overload
def jit(*, mode: str | None = None) -> Callable[[Function], Function]: ...
def jit(fn_or_module: Any = None, *, mode: str | None = None) -> Any:
    """Compile a function or a module when it is first called. `mode` is as for `torch.compile`.

    A call has the results and the effects of the plain call. What cannot be traced runs in Python.
    For a module, the result is a module of the same class that shares all of the original's state.
    """
    settings = Settings(cuda_graphs=wants_cuda_graphs(mode), autotune=wants_autotuning(mode))
    if fn_or_module is None:
        return functools.partial(jit, mode=mode)
    if not callable(fn_or_module):
        raise TypeError(f"meshfuse.jit takes a function or a module, not a {type(fn_or_module).__name__}")
    if isinstance(fn_or_module, nn.Module):
        return jit_module(fn_or_module, functools.partial(_compiled, settings=settings))
    return functools.wraps(fn_or_module, updated=())(_compiled(fn_or_module, settings))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `jit(fn)(*args, **kwargs)` would run. No kernel is built, and nothing is run."""
    return examined(fn, frames.explaining(), args, kwargs)


def examined(fn: Callable[..., Any], callback: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """Traces a call without running it. `callback` comes from `frames.explaining`."""
    entry = _entry_to(fn)
    outer = set_frame_callback(callback)
    try:
        entry(*args, **kwargs)
    except frames.Explained as explained:
        return explained.report
    finally:
        set_frame_callback(outer)
    raise AssertionError("Dynamo did not trace the call")


def _compiled(function: Function, settings: Settings) -> Function:
    entry, failed_frames = _entry_to(function), frames.failed_frames
    fused = frames.compiling(settings)
    # With fusion off, a function on a mesh would return other placements, or fail, so it is still partitioned.
    unfused = frames.compiling(replace(settings, cuda_graphs=False, interpret=True))

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_intercepted():
            return function(*args, **kwargs)
        callback = fused
        if is_disabled():
            if not dist.is_initialized():
                return function(*args, **kwargs)
            callback = unfused
        outer, has_returned = set_frame_callback(callback), False
        try:
            try:
                result = entry(*args, **kwargs)
            except frames.TracedMeanwhile:
                result = entry(*args, **kwargs)
            has_returned = True
            return result
        except RuntimeError as error:
            set_frame_callback(None)
            frames.blame_failed_trace(error)
            raise
        finally:
            set_frame_callback(None)
            if failed_frames:
                frames.settle_failures(has_returned)
            set_frame_callback(outer)

    # Dynamo counts recompilations by code object, and would otherwise count every jitted function's together.
    call.__code__ = call.__code__.replace()
    weakref.finalize(call, forget_traces, entry.__code__).atexit = False
    return cast(Function, call)


def _entry_to(function: Callable[..., Any]) -> types.FunctionType:
    """A function that calls `function`, for Dynamo to trace.

    Dynamo keeps traces on a code object, graphs in its globals, and changing sizes under its name. The entry has its
    own of each, so that jitted functions do not affect one another and are freed with all that they compiled.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"{frames.ENTRY_NAME}{next(_entry_numbers)}")
    trace_even_without_tensors(code)
    if isinstance(function, types.FunctionType):  # after a graph break, it is a frame of its own
        trace_even_without_tensors(function.__code__)
    return types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=entry.__closure__)

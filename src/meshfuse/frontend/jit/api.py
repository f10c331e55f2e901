"""`jit` and `explain`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from meshfuse.frontend import aot
from meshfuse.frontend.jit.dispatcher import Dispatcher
from meshfuse.frontend.jit.module import JitModule
from meshfuse.frontend.jit.sizes import History
from meshfuse.frontend.jit.source import MISS
from meshfuse.frontend.jit.tracer import Call, trace
from meshfuse.frontend.jit.unfused import Unfused
from meshfuse.frontend.mesh.annotations import shard
from meshfuse.frontend.modes import wants_cuda_graphs
from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.torch_internals import is_intercepted
from meshfuse.report import Report

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def jit(fn_or_module: Function, *, mode: str | None = None) -> Function: ...
@overload
def jit(*, mode: str | None = None) -> Callable[[Function], Function]: ...
def jit(fn_or_module: Any = None, *, mode: str | None = None) -> Any:
    """Compile a function or a module when it is first called. `mode` is as for `torch.compile`.

    Arguments and results are pytrees of tensors. Other values are constants, and a new one causes a new trace.
    For a module, the result is a module that shares the original's state and `state_dict` keys.
    """
    settings = aot.Settings(cuda_graphs=wants_cuda_graphs(mode), reject_double_backward=True)
    if fn_or_module is None:
        return functools.partial(jit, mode=mode)
    if not callable(fn_or_module):
        raise TypeError(f"meshfuse.jit takes a function or a module, not a {type(fn_or_module).__name__}")
    if isinstance(fn_or_module, nn.Module):
        return JitModule(fn_or_module, functools.partial(_dispatching, settings=settings))
    return functools.wraps(fn_or_module)(_dispatching(fn_or_module, settings))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `jit(fn)(*args, **kwargs)` would run. No kernel is built, and nothing is run."""
    return trace(Call(fn, args, kwargs), History(), aot.Settings(build=False)).report()


def _dispatching(function: Function, settings: aot.Settings) -> Function:
    dispatcher, unfused = Dispatcher(function, settings), Unfused(function, settings)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_intercepted():
            return function(*args, **kwargs)
        if is_disabled():
            return unfused(args, kwargs)
        entries = dispatcher.entries
        for entry in entries:
            result = entry(args, kwargs)
            if result is not MISS:
                return result
        return dispatcher.trace_and_run(args, kwargs, entries)

    # Dynamo counts recompilations by code object, and would otherwise count every jitted function's together.
    call.__code__ = call.__code__.replace()
    return cast(Function, call)


#: What `shard` does outside a trace, where DTensor cannot.
redistribute = jit(shard)

"""Tracing one Python frame: Dynamo's settings, and what is tried when a trace fails.

Dynamo calls back with each frame that has no trace that fits. A frame that cannot be traced runs in Python, where
eager raises its own error if the call is at fault, and the functions that it calls are still compiled.
"""

import contextlib
import functools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch

from meshfuse.errors import InternalError, MeshfuseError
from meshfuse.frontend import lines
from meshfuse.frontend.calling.compiler import Settings
from meshfuse.frontend.jit import graphs, retracing
from meshfuse.frontend.jit.kept import store
from meshfuse.frontend.mesh.meshes import sharding_error
from meshfuse.frontend.mesh.recording import Recording, recording
from meshfuse.frontend.tracing import dynamo
from meshfuse.frontend.tracing.patches import (
    dtensors_shown_as,
    jit_patches,
    printing_is_skipped,
    scalar_indices_stay_unread,
    whole_steps,
)
from meshfuse.report import Report
from meshfuse.runtime.profiling import as_one_event
from meshfuse.support import progress
from meshfuse.support.log import TRACE, logger

ENTRY_NAME = "jit_entry_"
_MOST_TRACES = 256
# We raise none of these on purpose, so running the call in Python would hide a bug.
_SLIPS = (AssertionError, AttributeError, KeyError, NameError)
_MIXED_WITH_DTENSORS = "mixed torch.Tensor and DTensor"

_CONFIG: dict[str, Any] = {
    # Dynamo's shortcuts, each of which lets some change between calls go unseen.
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "use_recursive_dict_tags_for_guards": False,
    # What it would otherwise leave to Python.
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "recompile_limit": _MOST_TRACES,
    "accumulated_recompile_limit": 4 * _MOST_TRACES,
    "record_runtime_overhead": False,
    "log_compilation_metrics": False,
    "suppress_errors": False,
}


@dataclass(frozen=True)
class _Attempt:
    """One way to trace a frame. Each failure gives up one of these."""

    global_shapes: bool = True  # DTensors are shown as plain tensors of their whole shapes
    reads_values: bool = True  # `.item()` and sizes that depend on data stay in the graph
    symbolic_sizes: bool = True
    whole_step: bool = True  # `backward()` and the optimizer stay in the graph

    def config(self) -> dict[str, Any]:
        return {
            "capture_scalar_outputs": self.reads_values,
            "capture_dynamic_output_shape_ops": self.reads_values,
            "automatic_dynamic_shapes": self.symbolic_sizes,
        }

    def after_failure(self, failure: Exception, recorded: Recording, is_retrace: bool) -> "_Attempt | None":
        is_graph_break = isinstance(failure, dynamo.Unsupported)
        if self.reads_values and not is_graph_break:
            return replace(self, reads_values=False)
        if self.symbolic_sizes and is_retrace and not is_graph_break:
            return replace(self, symbolic_sizes=False)
        if self.global_shapes and recorded.stand_ins and not recorded.locations:
            # It may use DTensor's own methods, as `parallelize_module` does.
            return _Attempt(global_shapes=False, whole_step=False)
        return None


class TracedMeanwhile(BaseException):
    """Ends a first call before any of it has run: another thread has traced the function while this one waited."""


class _Tracer:
    """Dynamo's callback, for a frame that it does not skip."""

    def __init__(self, backend: Callable[..., Any], whole: bool = False, settings: Settings | None = None) -> None:
        """With `whole`, a frame is one graph or an error. With the backend's `settings`, traces are kept on disk."""
        self._torchdynamo_orig_backend = backend  # by which Dynamo tells our traces from other backends'
        self._whole, self._settings = whole, settings
        self._convert = dynamo.frame_converter(backend, whole)

    def _clone_with_backend(self, backend: Callable[..., Any]) -> "_Tracer":
        """Under DistributedDataParallel, Dynamo puts a backend that splits graphs in front of ours."""
        return _Tracer(backend)

    def __call__(self, frame: Any, traces: Any, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if any(failed.code is frame.f_code for failed in failed_frames.get(thread, ())):
            return dynamo.run_in_python_once()
        if traces is None and _is_entry(frame) and dynamo.has_traces(frame.f_code):
            raise TracedMeanwhile
        try:
            return self._trace(frame, traces, *args, **kwargs)
        except MeshfuseError:
            raise
        except Exception as failure:
            if strategy := getattr(failure, "frame_exec_strategy", None):  # as after too many traces
                return dynamo.ConvertFrameReturn(strategy)
            is_graph_break = isinstance(failure, dynamo.Unsupported | store.RunsInPython)
            failed = _FailedFrame(frame.f_code, _cause(failure), _line(failure), is_graph_break)
            failed_frames.setdefault(thread, []).append(failed)
            return dynamo.run_in_python_once()

    @as_one_event()
    @progress.step("tracing")
    def _trace(self, frame: Any, traces: Any, hooks: Any, frame_state: Any, **kwargs: Any) -> Any:
        names = _argument_names(frame)
        trace = functools.partial(self._attempt_in_turn, names, frame, traces, hooks, frame_state, **kwargs)
        with retracing.learning_from(frame, traces, names):
            if self._settings is None:
                return trace()
            with dynamo.config.patch(_CONFIG):
                return store.load_or_trace(frame, _is_entry(frame), frame_state, self._settings, trace)

    def _attempt_in_turn(self, names: lines.ArgumentNames, frame: Any, traces: Any, *args: Any, **kwargs: Any) -> Any:
        attempt, as_one_device = _Attempt(), None
        while True:
            recorded = Recording(names)
            try:
                with _settings(attempt, recorded), self._steps(attempt, recorded, frame):
                    result = self._convert(frame, traces, *args, **kwargs)
            except Exception as failure:
                logger.log(TRACE, "cannot trace %s with %s", frame.f_code.co_name, attempt, exc_info=True)
                ours = recorded.error or _our_error_in(failure)
                if recorded.calls_backward and not isinstance(ours, InternalError) and not self._whole:
                    attempt = replace(attempt, whole_step=False)
                    continue
                if ours:
                    raise ours from ours.__cause__
                following = attempt.after_failure(failure, recorded, is_retrace=traces is not None)
                if following is None and recorded.locations and not isinstance(failure, dynamo.Unsupported):
                    raise sharding_error(f"cannot trace this call: {_cause(failure)}", _line(failure)) from failure
                if attempt.global_shapes:
                    as_one_device = failure
                elif following is None and as_one_device and _MIXED_WITH_DTENSORS in str(failure):
                    raise as_one_device from None  # which says what is wrong with the function itself
                if following is None:
                    raise
                attempt = following
                continue
            if recorded.error:  # Dynamo took it for a reason to break the graph
                raise recorded.error
            if result.guarded_code:
                dynamo.call_graphs_directly(result.guarded_code.code, frame.f_globals)
            return result

    def _steps(self, attempt: _Attempt, recorded: Recording, frame: Any) -> contextlib.AbstractContextManager[None]:
        if not attempt.whole_step:
            return contextlib.nullcontext()
        return whole_steps(frame, recorded.note_backward, will_run=not self._whole)


@contextlib.contextmanager
def _settings(attempt: _Attempt, recorded: Recording) -> Iterator[None]:
    global_shapes = dtensors_shown_as(recorded.stand_in) if attempt.global_shapes else contextlib.nullcontext()
    indices = scalar_indices_stay_unread() if attempt.reads_values else contextlib.nullcontext()
    config = dynamo.config.patch(_CONFIG | attempt.config())
    with config, jit_patches(), global_shapes, indices, dynamo.quietly(), recording(recorded):
        yield


def _is_entry(frame: Any) -> bool:
    return frame.f_code.co_name.startswith(ENTRY_NAME)


def _argument_names(frame: Any) -> lines.ArgumentNames:
    return lines.ArgumentNames(frame.f_locals["function"] if _is_entry(frame) else frame.f_code.co_name)


def _our_error_in(failure: BaseException | None) -> MeshfuseError | None:
    """The error of ours that a failure to trace comes from, if any. Dynamo wraps what a backend raises."""
    inner = getattr(failure, "inner_exception", failure)
    if isinstance(inner, _SLIPS) and _was_raised_by_us(inner):
        error = InternalError(f"meshfuse failed while it traced this call: {type(inner).__name__}: {inner}")
        error.__cause__ = inner
        return error
    return inner if isinstance(inner, MeshfuseError) else None


def _was_raised_by_us(failure: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(failure.__traceback__)]
    return bool(modules) and modules[-1].startswith("meshfuse.")


def _cause(failure: Exception) -> str:
    """The gist of one of Dynamo's long messages."""
    text = str(getattr(failure, "inner_exception", failure)).strip()
    explanation = text.partition("Explanation:")[2].strip()
    return (explanation or text or type(failure).__name__).splitlines()[0]


def _line(failure: Exception) -> str:
    stack: traceback.StackSummary | None = getattr(failure, "real_stack", None)
    return lines.user_line_in(stack) if stack else ""


@dataclass(frozen=True)
class _FailedFrame:
    code: CodeType
    cause: str
    line: str
    is_graph_break: bool


# Frames that could not be traced in a call that is still running, by thread.
failed_frames: dict[int, list[_FailedFrame]] = {}


def blame_failed_trace(error: RuntimeError) -> None:
    """Raise why the call could not be traced, if `error` is only DTensor's refusal to run it op by op instead."""
    failures = failed_frames.get(threading.get_ident())
    if failures and "DTensor" in str(error) and not isinstance(error, MeshfuseError):
        first = min(failures, key=lambda failed: failed.is_graph_break)
        problem = f"cannot trace this call, and its DTensors cannot run it untraced: {first.cause}"
        raise sharding_error(problem, first.line) from error


def settle_failures(call_has_returned: bool) -> None:
    """Leave this call's failed frames to Python from now on, unless the call raised: then it was itself at fault."""
    failures = failed_frames.pop(threading.get_ident(), [])
    if not call_has_returned:
        return
    for failed in failures:
        dynamo.never_trace(failed.code)
    for cause in dict.fromkeys(failed.cause for failed in failures if not failed.is_graph_break):
        warnings.warn(
            f"meshfuse.jit runs part of this call without fusion, as it cannot trace it: {cause}", stacklevel=3
        )


@functools.cache
def compiling(settings: Settings) -> Any:
    """The callback that compiles each frame. Functions that are reached after a graph break share its traces."""

    def meshfuse_jit(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return graphs.compile_captured(module, inputs, settings)

    return dynamo.frame_callback(_Tracer(meshfuse_jit, settings=settings))


class Explained(BaseException):
    """Ends the call that `explain` makes, before any of it has run."""

    def __init__(self, report: Report) -> None:
        self.report = report


_UNEXPLAINABLE = (
    "meshfuse.explain needs a function that it can trace as one graph: {cause}\n{line}"
    "Explain the parts on their own, or call it with MESHFUSE_DUMP=folder for a report of each graph."
)


class _Explainer(_Tracer):
    def __init__(self, examine: Callable[..., Report], refusal: str) -> None:
        super().__init__(self._explain, whole=True)
        self._examine, self._refusal = examine, refusal
        self._report: Report | None = None

    def _explain(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._report = self._examine(module, inputs)
        return module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with printing_is_skipped():
                self._trace(*args, **kwargs)
        except MeshfuseError:
            raise
        except Exception as failure:
            raise MeshfuseError(self._refusal.format(cause=_cause(failure), line=_line(failure))) from failure
        raise Explained(self._report or graphs.empty_report())


def explaining(examine: Callable[..., Report] = graphs.explain_captured, refusal: str = _UNEXPLAINABLE) -> Any:
    """The callback that raises `Explained` at the first frame, with what `examine` makes of its graph."""
    return dynamo.frame_callback(_Explainer(examine, refusal))

"""Finding the entry that fits a frame, and adding one for a frame that had to be traced."""

import logging
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from meshfuse.frontend.calling.code_facts import code_facts, digest
from meshfuse.frontend.calling.compiler import Settings
from meshfuse.frontend.calling.graph_key import process_facts
from meshfuse.frontend.diagnostics.dump import dump_root
from meshfuse.frontend.jit.kept import entries, installing
from meshfuse.frontend.jit.kept.descriptions import hidden_builtins
from meshfuse.frontend.jit.kept.sizes import SizesSeen
from meshfuse.frontend.jit.kept.watching import NotKept, WatchedTrace, watching
from meshfuse.frontend.torch_internals import (
    TracingContext,
    dynamo_state,
    is_intercepted,
    plainly,
    tracing,
    uses_compiled_autograd,
)
from meshfuse.frontend.tracing import dynamo
from meshfuse.support import cache

_logger = logging.getLogger("meshfuse.jit")


class RunsInPython(Exception):
    """An earlier process found that Dynamo cannot trace this frame."""


def load_or_trace(frame: Any, is_entry: bool, frame_state: Any, settings: Settings, trace: Callable[[], Any]) -> Any:
    """What `trace` returns to Dynamo, from the disk cache if an earlier trace read just the same."""
    sizes = SizesSeen(frame)
    key = frame_key(frame, is_entry, settings, sizes)
    if key is None:
        return trace()
    shelf, name = cache.Shelf(f"trace {key}"), _name_of(frame, is_entry)
    for place, entry in shelf:
        try:
            with tracing(TracingContext(None)):
                guarded = entries.load(entry, frame, frame_state, sizes)
        except Exception as mismatch:  # what the trace read may be gone, or be anything else
            _logger.info("a kept trace of `%s` does not fit: %s", name, _reason(mismatch))
            continue
        _logger.info("loaded a trace of `%s`", name)
        shelf.mark_used(place)
        if guarded is None:
            raise RunsInPython
        return installing.result_for(guarded)

    watched = WatchedTrace()

    def keep(code: CodeType | None) -> None:
        try:
            with plainly():
                shelf.add(entries.write(frame, sizes, watched, code))
        except Exception as obstacle:  # describing the user's objects runs the user's code
            _logger.info("the trace of `%s` is not kept: %s", name, _reason(obstacle))

    try:
        with watching(watched):
            result = trace()
    except dynamo.Unsupported as failure:
        if watched.reads and not getattr(failure, "frame_exec_strategy", None):
            keep(None)
        raise
    if result.guarded_code:
        keep(result.guarded_code.code)
    return result


def frame_key(frame: Any, is_entry: bool, settings: Settings, sizes: SizesSeen) -> str | None:
    """Covers the frame's code, and what a trace depends on without reading it. None if no trace may be kept."""
    process = process_facts(settings)
    if process is None or settings.interpret or dump_root() or is_intercepted() or uses_compiled_autograd():
        return None
    job = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
    code = code_facts(frame.f_code), hidden_builtins(frame.f_code, frame.f_globals)
    # The checks cover these too. Here they keep unrelated traces from competing for one shelf.
    with plainly():
        arguments = [(name, x.dtype, sizes.fixed_sizes(name, x.shape)) for name, x in _tensors(frame, is_entry)]
    return digest((sys.version, process, dynamo_state(), job, code, _name_of(frame, is_entry), arguments)).hex()


def _tensors(frame: Any, is_entry: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """The frame's tensor arguments, by Dynamo's names for them."""
    values = {f"L[{name!r}]": value for name, value in frame.f_locals.items()}
    if is_entry:
        values = {f"L['args'][{number}]": value for number, value in enumerate(frame.f_locals["args"])}
        values |= {f"L['kwargs'][{name!r}]": value for name, value in frame.f_locals["kwargs"].items()}
    return ((name, x) for name, x in values.items() if issubclass(type(x), torch.Tensor) and not x.is_nested)


def _name_of(frame: Any, is_entry: bool) -> str:
    if not is_entry:
        return frame.f_code.co_qualname
    function = frame.f_locals["function"]
    return getattr(function, "__qualname__", type(function).__qualname__)


def _reason(failure: Exception) -> str:
    return str(failure) if isinstance(failure, NotKept) else repr(failure)

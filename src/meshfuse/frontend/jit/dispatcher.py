"""The traces of one function."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from meshfuse.errors import MeshfuseError
from meshfuse.frontend import aot
from meshfuse.frontend.jit.entry import Entry, write_entry
from meshfuse.frontend.jit.sizes import History
from meshfuse.frontend.jit.source import MISS
from meshfuse.frontend.jit.tracer import Call, trace
from meshfuse.frontend.torch_internals import compile_lock

_MOST_TRACES = 256
_TRACES_BEFORE_WARNING = 6


class Dispatcher:
    def __init__(self, function: Callable[..., Any], settings: aot.Settings) -> None:
        self.entries: tuple[Entry, ...] = ()  # newest first; replaced whole, so that callers read it without a lock
        self._function = function
        self._settings = settings
        self._history = History()
        self._facts_seen: dict[str, set[str]] = {}

    @torch.compiler.disable
    def trace_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: tuple[Entry, ...]) -> Any:
        """For a call that fits none of the entries in `tried`."""
        traces_left = 2  # the first may change what it depends on, as by calling `model.train()`
        while True:
            with compile_lock:
                if self.entries is tried:  # or else another thread has traced, perhaps just what we need
                    if not traces_left:
                        raise MeshfuseError(
                            "an argument does not equal itself, or the function changes it in every call, so no trace "
                            "fits. meshfuse.jit treats values other than tensors as constants."
                        )
                    traces_left -= 1
                    self._add_entry(Call(self._function, args, kwargs))
                tried = self.entries
            for entry in tried:
                result = entry(args, kwargs)
                if result is not MISS:
                    return result

    def _add_entry(self, call: Call) -> None:
        traced = trace(call, self._history, self._settings)
        self.entries = (write_entry(traced), *self.entries[: _MOST_TRACES - 1])
        self._warn_of_retracing(traced.inputs.facts)

    def _warn_of_retracing(self, facts: dict[str, str]) -> None:
        for label, fact in facts.items():
            seen = self._facts_seen.setdefault(label, set())
            if fact in seen or len(seen) == _TRACES_BEFORE_WARNING:
                continue
            seen.add(fact)
            if len(seen) == _TRACES_BEFORE_WARNING:
                name = getattr(self._function, "__name__", type(self._function).__name__)
                warnings.warn(
                    f"meshfuse.jit has traced `{name}` for {len(seen)} different values of `{label}`, most recently "
                    f"{fact}. Values other than tensors are constants: pass a number that changes as a tensor.",
                    stacklevel=6,
                )

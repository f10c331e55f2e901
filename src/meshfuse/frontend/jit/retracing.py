"""Values that keep forcing new traces of a frame. An integer becomes symbolic, and anything else gets a warning."""

import collections
import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from meshfuse.frontend.lines import ArgumentNames, levels_to_user
from meshfuse.frontend.tracing import dynamo

_RETRACES_BEFORE_WARNING = 5
# Dynamo lets arguments and attributes become symbolic by itself, but never a global.
_GLOBAL_INTEGER = re.compile(r"(G\[[^ ,]*) == -?\d+\s*(#.*)?")


@dataclass
class _History:
    integers: set[str] = field(default_factory=set)
    causes: collections.Counter[str] = field(default_factory=collections.Counter)


_histories = dynamo.table_by_code()


@contextlib.contextmanager
def learning_from(frame: Any, traces: Any, names: ArgumentNames) -> Iterator[None]:
    """Trace a frame within this, to take account of why its earlier traces did not fit."""
    if traces is None:
        yield
        return
    history = _histories[frame.f_code] = _histories.get(frame.f_code) or _History()
    condition = dynamo.failed_guard(traces, frame)
    if integer := _GLOBAL_INTEGER.fullmatch(condition):
        history.integers.add(re.escape(integer[1]) + "$")
    _count(history, condition.partition("  #")[0].strip(), names)
    sources = ",".join([torch.compiler.config.dynamic_sources, *history.integers])
    with torch.compiler.config.patch(dynamic_sources=sources):  # type: ignore[attr-defined]
        yield


def _count(history: _History, condition: str, names: ArgumentNames) -> None:
    subject = re.split(r" == |, \d{6,}|\. [Ee]xpected", condition)[0]
    history.causes[subject] += 1
    if history.causes[subject] == _RETRACES_BEFORE_WARNING:
        warnings.warn(
            f"meshfuse.jit has traced `{names.function}` again {_RETRACES_BEFORE_WARNING} times because of one "
            f"value. The latest trace needed `{names.in_users_terms(condition)}`. If that is a number, pass it as a "
            "tensor.",
            stacklevel=levels_to_user(),
        )

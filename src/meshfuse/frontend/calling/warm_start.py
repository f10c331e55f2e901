"""Skipping AOTAutograd and our own passes for a graph that an earlier process compiled.

Entries lie beside the kernels, where they get a checksum and count towards the size limit. Only programs that run
without AOTAutograd's wrappers are kept, and only for graphs that have a key: see graph_key.py.
"""

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.calling import direct
from meshfuse.frontend.calling.compiler import Compilation, Compiler, Settings
from meshfuse.frontend.calling.graph_key import graph_key, symbolic_inputs
from meshfuse.frontend.diagnostics.dump import dump_root
from meshfuse.frontend.torch_internals import OpOverload, assume_guards, guards_on, holds_for_examples, outside_tracing
from meshfuse.support import cache

# One key may have several entries, each valid for other values of its symbols.
_ENTRIES_PER_KEY = 8


def load_or_compile(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Compilation:
    key = None if dump_root() else graph_key(module, inputs, settings)  # a dump shows the stages, so they must run
    if key is None:
        return Compiler(settings).compile(module, inputs)
    symbols = symbolic_inputs(module)
    for slot in range(_ENTRIES_PER_KEY):
        entry = _read(key, slot)
        if entry is None:
            break
        guards, programs = pickle.loads(entry)
        if holds_for_examples(guards, symbols):
            assume_guards(guards, symbols)
            return _load(programs)

    compilation = Compiler(settings).compile(module, inputs)
    if direct.can_run(compilation, inputs) and (programs := _saved(compilation)):
        cache.fetch_or_build(f"graph {slot}", key, lambda: pickle.dumps((guards_on(symbols), programs)))
    return compilation


class _Absent(Exception):
    """The cache has no such entry."""


def _read(key: str, slot: int) -> bytes | None:
    def absent() -> bytes:
        raise _Absent

    try:
        return cache.fetch_or_build(f"graph {slot}", key, absent)
    except _Absent:
        return None


def _load(programs: bytes) -> Compilation:
    with outside_tracing():
        forward, backward, convention = pickle.loads(programs)
    forward.wait()
    return Compilation(forward, backward, convention, general=None)


def _saved(compilation: Compilation) -> bytes | None:
    """None if another process could not run it."""
    if compilation.backward and compilation.backward.has_failed:
        return None
    saved = io.BytesIO()
    try:
        with outside_tracing():
            _Pickler(saved).dump((compilation.forward, compilation.backward, compilation.convention))
    except pickle.PicklingError:
        return None
    return saved.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _op_named, (str(value),)
        if isinstance(value, fx.GraphModule):
            raise pickle.PicklingError("the body of a higher-order op is still an FX graph")
        return NotImplemented


def _op_named(name: str) -> Callable[..., Any]:
    return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[return-value]

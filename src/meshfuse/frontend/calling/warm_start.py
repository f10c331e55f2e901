"""Skipping AOTAutograd and our own passes for a graph that an earlier process compiled.

Entries lie beside the kernels, where they get a checksum and count towards the size limit. Only programs that run
without AOTAutograd's wrappers are kept, and only for graphs that have a key: see graph_key.py.
"""

import contextlib
import contextvars
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from meshfuse.frontend.calling import direct
from meshfuse.frontend.calling.compiler import Compilation, Compiler, Settings
from meshfuse.frontend.calling.graph_key import graph_key, symbolic_inputs
from meshfuse.frontend.calling.program_files import Pickled, pickled
from meshfuse.frontend.diagnostics.dump import dump_root
from meshfuse.frontend.torch_internals import assume_guards, guards_on, holds_for_examples
from meshfuse.support import cache

_noted: contextvars.ContextVar[list[Pickled] | None] = contextvars.ContextVar("meshfuse.programs", default=None)


def load_or_compile(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Compilation:
    key = None if dump_root() else graph_key(module, inputs, settings)  # a dump shows the stages, so they must run
    if key is None:
        return Compiler(settings).compile(module, inputs)
    # One key may have several entries, each valid for other values of its symbols.
    shelf, symbols = cache.Shelf(f"graph {key}"), symbolic_inputs(module)
    for place, entry in shelf:
        guards, programs = pickle.loads(entry)
        if holds_for_examples(guards, symbols):
            assume_guards(guards, symbols)
            shelf.mark_used(place)
            _note(programs)
            return load(programs)

    compilation = Compiler(settings).compile(module, inputs)
    if direct.can_run(compilation, inputs) and (programs := _saved(compilation)):
        shelf.add(pickle.dumps((guards_on(symbols), programs)))
        _note(programs)
    return compilation


def load(programs: Pickled) -> Compilation:
    forward, backward, convention = programs.load()
    forward.wait()
    return Compilation(forward, backward, convention, general=None)


@contextlib.contextmanager
def noting_programs() -> Iterator[list[Pickled]]:
    """A list of the programs that are kept or loaded within this."""
    noted: list[Pickled] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _note(programs: Pickled) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(programs)


def _saved(compilation: Compilation) -> Pickled | None:
    """None if another process could not run it."""
    if compilation.backward and compilation.backward.has_failed:
        return None
    programs = pickled((compilation.forward, compilation.backward, compilation.convention))
    # In another process, the same group's name may stand for other ranks.
    return None if programs is None or programs.groups else programs

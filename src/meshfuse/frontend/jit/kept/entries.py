"""Writing an entry, and checking one against a frame.

An entry is a series of pickles: the checks, in the order in which the trace read what they look at, and then the trace.
A later pickle refers by number to the objects that earlier checks have described, so it is read only once those pass.
"""

import collections
import contextlib
import dis
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ChainedSource, DictGetItemSource, OptimizerSource
from torch._guards import Guard, Source

from meshfuse.frontend.calling.code_facts import digest, is_platform_code, names_in
from meshfuse.frontend.jit.kept import installing
from meshfuse.frontend.jit.kept.aspects import OUTLINE, Aspect, Inspector, Strictness, is_of_the_process, looked_at_by
from meshfuse.frontend.jit.kept.descriptions import Descriptions
from meshfuse.frontend.jit.kept.graph import KeptGraph
from meshfuse.frontend.jit.kept.installing import KeptGuards
from meshfuse.frontend.jit.kept.pickling import Pickler, Unpickler, module_named
from meshfuse.frontend.jit.kept.sizes import SizesSeen
from meshfuse.frontend.jit.kept.watching import NewState, NotKept, WatchedTrace
from meshfuse.frontend.mesh.runner import recompile_in_another_job
from meshfuse.frontend.torch_internals import plainly

_IMPORT_PREFIX = "__import_"
_GRAPH_PREFIX = "__compiled_fn"
_DIGEST_BYTES = 16

_load_numbers = itertools.count()


@dataclass(frozen=True)
class _Global:
    """One that Dynamo installed, and that later checks start from."""

    name: str
    value: Any


@dataclass(frozen=True)
class _StateOf:
    optimizer: Any
    state: NewState


@dataclass(frozen=True)
class _Trace:
    code: CodeType
    guards: KeptGuards
    graph: KeptGraph | None
    globals: dict[str, Any]  # those that only the code reads
    imports: list[str]


@dataclass(frozen=True)
class _End:
    trace: _Trace | None  # None for a frame that runs in Python
    sizes: dict[str, Any]


class _Globals(dict[str, Any]):
    """A frame's globals as its trace sees them, without adding to them."""

    def __init__(self, own: dict[str, Any]) -> None:
        self._own = own

    def __missing__(self, name: str) -> Any:
        if not name.startswith(_IMPORT_PREFIX):
            return self._own[name]
        module = self[name] = module_named(name.removeprefix(_IMPORT_PREFIX).replace("_dot_", "."))
        if self._own.get(name, module) is not module:
            raise NotKept(f"the module {module.__name__} has been replaced")
        return module


class _Reader:
    """Reads a frame's values, and describes them."""

    def __init__(self, frame: Any, sizes: SizesSeen) -> None:
        self.globals, self.descriptions, self._sizes = _Globals(frame.f_globals), Descriptions(), sizes
        self._scope, self._helpers = {"L": frame.f_locals, "G": self.globals}, dict(_get_closure_vars())
        self._values: dict[Source, Any] = {}
        for known in (frame.f_globals, frame.f_builtins, frame.f_code):
            self.descriptions.number(known)

    def inspector(self, strictness: Strictness) -> Inspector:
        return Inspector(self.descriptions, self._sizes, strictness)

    def value(self, source: Source) -> Any:
        if source not in self._values and isinstance(source, ChainedSource):
            base = self.value(source.base)
            # Reading a `defaultdict` must not add to it.
            is_item = isinstance(source, DictGetItemSource) and isinstance(base, collections.defaultdict)
            if is_item and not isinstance(source.index, Source) and source.index not in base:  # type: ignore[attr-defined]
                raise KeyError(source.name)
        return source.get_value(self._scope, self._helpers, self._values)


def _digest(description: Any) -> bytes:
    return digest(description)[:_DIGEST_BYTES]


class _Writer:
    def __init__(self, frame: Any, sizes: SizesSeen, watched: WatchedTrace, strictness: Strictness) -> None:
        self.file, self.reader, self._watched = io.BytesIO(), _Reader(frame, sizes), watched
        self.write = Pickler(self.file, self.reader.descriptions, watched).dump
        self.checked: set[tuple[str, Aspect]] = set()
        self._inspector, self._new_state = self.reader.inspector(strictness), list(watched.new_state)
        self.reader.globals.update(watched.installed)
        self.written_globals: set[str] = set()
        self.write(strictness)

    def check(self, source: Source, aspect: Aspect) -> None:
        if (source.name, aspect) in self.checked:
            return
        self.checked.add((source.name, aspect))
        root = source.get_base() if isinstance(source, ChainedSource) else source
        name = getattr(root, "global_name", None)
        if name in self._watched.installed and name not in self.written_globals:
            self.written_globals.add(name)
            self.write(_Global(name, self._watched.installed[name]))
        # The source goes first, since the reader has not yet numbered what this check describes.
        self.write((source, aspect))
        value = self.reader.value(source)
        self.write(_digest(self._inspector.describe(aspect, source, value)))
        for optimizer, state in self._new_state:
            if optimizer is value:
                self.write(_StateOf(optimizer, state))
        self._new_state = [each for each in self._new_state if each[0] is not value]

    def can_read(self, source: Source) -> bool:
        """Some of what Dynamo reads is of its own making, or was made by an attempt that it gave up."""
        try:
            self.reader.value(source)
        except Exception:
            return False
        return True


def write(frame: Any, sizes: SizesSeen, watched: WatchedTrace, code: CodeType | None) -> bytes:
    """The entry for a trace that has just been made. Without `code`, it says that the frame runs in Python."""
    if watched.obstacles:
        raise NotKept(watched.obstacles[0])
    has_graph = code is not None and any(name.startswith(_GRAPH_PREFIX) for name in code.co_names)
    if has_graph and watched.graph is None:
        raise NotKept("its graph calls code from outside torch, or needs AOTAutograd's wrappers")
    graph = watched.graph if has_graph else None
    all_sizes = code is None or (graph is not None and graph.is_on_mesh)
    writer = _Writer(frame, sizes, watched, Strictness(all_sizes, watched.calls_backward))
    guards = list(watched.guards_state.guards) if code else []
    if sum(map(installing.is_ours, guards)) != (graph is not None and graph.is_on_mesh):
        raise NotKept("it has a condition of meshfuse's that loading would not add again")
    for source, aspect, is_needed in _reads(watched, guards):
        if is_needed or writer.can_read(source):
            writer.check(source, aspect)

    traced = list(itertools.chain(*watched.traced_code))
    _require_covered(traced, frame, writer.reader.descriptions)
    trace = code and _trace(code, graph, watched, traced, writer)
    writer.write(_End(trace, sizes.latest({name for name, _ in writer.checked})))
    return writer.file.getvalue()


def _reads(watched: WatchedTrace, guards: list[Guard]) -> Iterator[tuple[Source, Aspect, bool]]:
    """Each with whether it has a guard in the finished trace."""
    final = set(map(id, guards))
    for read in (*watched.reads, *guards):
        if isinstance(read, Source):
            yield read, OUTLINE, False
        elif not (is_of_the_process(read) or installing.is_on_sizes(read) or installing.is_ours(read)):
            source, aspect = looked_at_by(read)
            if _is_optimizers(source):
                raise NotKept("Dynamo changes an optimizer whose step it traces on its own")
            yield source, OUTLINE, id(read) in final
            yield source, aspect, id(read) in final


def _is_optimizers(source: Source) -> bool:
    return isinstance(source, OptimizerSource) or (isinstance(source, ChainedSource) and _is_optimizers(source.base))


def _require_covered(traced: list[CodeType], frame: Any, descriptions: Descriptions) -> None:
    """Every function that was followed must be in a description, or an edit to it would go unseen."""
    descriptions.held(frame.f_code)  # the key has it
    for code in traced:
        if id(code) not in descriptions.covered_code and not is_platform_code(code):
            raise NotKept(f"another process could not find `{code.co_qualname}`, to see if it has changed")


def _trace(code: CodeType, graph: KeptGraph | None, watched: WatchedTrace, traced: Any, writer: _Writer) -> _Trace:
    read = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    imports = [name for name in read if name.startswith(_IMPORT_PREFIX)]
    users = {name for each in traced for name in names_in(each)}
    if unknown := read.difference(watched.installed, imports, users):
        raise NotKept(f"Dynamo keeps a constant in the global `{unknown.pop()}`")
    installed = {
        name: None if name.startswith(_GRAPH_PREFIX) else watched.installed[name]
        for name in read.intersection(watched.installed) - writer.written_globals
    }
    return _Trace(code, KeptGuards.of(watched.guards_state), graph, installed, imports)


def load(entry: bytes, frame: Any, frame_state: Any, sizes: SizesSeen) -> Any:
    """Dynamo's guarded code, or None for a frame that runs in Python. Raises if the entry does not fit."""
    reader, suffix = _Reader(frame, sizes), f"_loaded_{next(_load_numbers)}"
    read = Unpickler(io.BytesIO(entry), reader.descriptions, suffix).load
    with contextlib.ExitStack() as undo:
        with plainly():
            end = _check(read, reader, undo)
        guarded = end.trace and _install(end.trace, reader.globals, suffix, frame, frame_state)
        undo.pop_all()
    sizes.update(end.sizes)
    return guarded


def _check(read: Callable[[], Any], reader: _Reader, undo: contextlib.ExitStack) -> _End:
    inspector = reader.inspector(read())
    while not isinstance(item := read(), _End):
        if isinstance(item, _Global):
            reader.globals[item.name] = item.value
        elif isinstance(item, _StateOf):
            item.state.make(item.optimizer, undo)
        else:
            source, aspect = item
            if read() != _digest(inspector.describe(aspect, source, reader.value(source))):
                raise NotKept(f"{source.name} has changed")
    return item


def _install(trace: _Trace, read: _Globals, suffix: str, frame: Any, frame_state: Any) -> Any:
    scope, installed = frame.f_globals, read | trace.globals
    imports = {name: read[name] for name in (*trace.imports, *installed) if name.startswith(_IMPORT_PREFIX)}
    if trace.graph:
        name = next(name for name in trace.globals if name.startswith(_GRAPH_PREFIX))
        installed[name] = installing.connected_at_first_call(scope, name, trace.graph.load())
        if trace.graph.is_on_mesh:
            recompile_in_another_job()
    code = trace.code.replace(co_name=frame.f_code.co_name)
    own = {name: value for name, value in installed.items() if name not in imports}
    scope.update(imports)
    installing.install_globals(code, scope, own.items())
    renamed = {name.removesuffix(suffix): name for name in own}
    return installing.guarded(code, trace.guards, renamed, frame, frame_state)

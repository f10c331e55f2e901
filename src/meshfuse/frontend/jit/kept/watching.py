"""Noting all that a trace reads and installs. These patches only look on, and only in the thread that traces."""

import contextlib
import contextvars
import functools
import importlib.metadata
import importlib.util
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import PythonModuleVariable, functions, nn_module
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard, GuardsSet, Source

from meshfuse.frontend.calling.code_facts import is_platform_code
from meshfuse.frontend.tracing import backward, optimizers

if TYPE_CHECKING:
    from meshfuse.frontend.jit.kept.graph import KeptGraph


class NotKept(Exception):
    """Another process could not tell whether this trace fits, or could not run it."""


@dataclass(frozen=True)
class NewState:
    """The state that a trace made for one group of an optimizer, as the first step would have."""

    init_group: Callable[..., Any]
    group: int
    parameters: list[int]

    def make(self, optimizer: torch.optim.Optimizer, undo: contextlib.ExitStack) -> None:
        group = optimizer.param_groups[self.group]
        trained = [group["params"][number] for number in self.parameters]
        for parameter in trained:
            if not optimizer.state.get(parameter):
                undo.callback(optimizer.state.pop, parameter, None)
        optimizers._make_state(optimizer, self.init_group, group, trained)


@dataclass
class WatchedTrace:
    """Dynamo may start a frame again several times. What made it do so is in the reads of the earlier attempts."""

    # Of all attempts:
    reads: list[Guard | Source] = field(default_factory=list)  # in order, each with its guard if it has one
    installed: dict[str, Any] = field(default_factory=dict)  # the globals that Dynamo added
    resumes: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # how each code for after a break was made, by id
    traced_code: list[list[CodeType]] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # to keeping it
    calls_backward: bool = False
    # Of the last:
    new_state: list[tuple[torch.optim.Optimizer, NewState]] = field(default_factory=list)
    graph: "KeptGraph | None" = None
    guards_state: Any = None

    def keep_graph(self, kept: Callable[[], "KeptGraph | None"]) -> None:
        try:
            self.graph = kept()
        except Exception as failure:  # pickling raises errors of many kinds, and the call does not need it
            self.obstacles.append(f"its programs cannot be written: {failure!r}")

    def _note_guard(self, guards: GuardsSet, guard: Guard, **options: Any) -> None:
        self.reads.append(guard)

    def _note_read(self, builder: VariableBuilder, value: Any) -> None:
        self.reads.append(builder.source)
        if value is importlib.util.find_spec or value is importlib.metadata.version:  # Dynamo calls them as it traces
            self.obstacles.append("it asks which packages are installed")

    def _note_question(self, module: PythonModuleVariable, tracer: Any, name: str) -> None:
        """Dynamo does not always guard whether a Python module has an attribute."""
        if module.source is None:
            self.obstacles.append(f"it asks whether a module has `{name}`")
        else:
            self.reads.append(Guard(module.source, functools.partial(GuardBuilder.HASATTR, attr=name)))

    def _note_global(self, output: OutputGraph, name: str, value: Any) -> None:
        self.installed[name] = value

    def _note_attempt(self, output: OutputGraph, *args: Any) -> None:
        self.traced_code.append(output.tracing_context.traced_code)
        self.new_state, self.graph = [], None

    def _note_guards(self, code: CodeType, output: OutputGraph, *args: Any, **kwargs: Any) -> None:
        # Dynamo empties its own set when it has finished.
        self.guards_state = replace(output.dump_guards_state(), _guards=GuardsSet(output.guards.inner.copy()))

    def _note_constant(self, tracer: Any, function: Any, name: str, *args: Any) -> None:
        if not (hasattr(function, "__code__") and is_platform_code(function.__code__)):
            self.obstacles.append(f"the result of `{name}` is assumed to be constant")

    def _note_builtin(self, tracer: InstructionTranslatorBase, name: str) -> None:
        """Libraries use `id` for keys, where any address serves. One that outlives the trace is refused later."""
        code = tracer.f_code
        is_of_a_library = "-packages/" in code.co_filename
        if (name == "hash" or (name == "id" and not is_of_a_library)) and not is_platform_code(code):
            self.obstacles.append(f"`{code.co_qualname}` calls `{name}`, which differs between processes")

    def _note_state(self, optimizer: Any, init_group: Callable[..., Any], group: Any, trained: list[Any]) -> None:
        number = next(number for number, each in enumerate(optimizer.param_groups) if each is group)
        identities = set(map(id, trained))
        parameters = [place for place, parameter in enumerate(group["params"]) if id(parameter) in identities]
        self.new_state.append((optimizer, NewState(init_group, number, parameters)))

    def _note_backward(self, *args: Any, **kwargs: Any) -> None:
        self.calls_backward = True


_current: contextvars.ContextVar[WatchedTrace | None] = contextvars.ContextVar("meshfuse.watched", default=None)
watched_trace = _current.get


@contextlib.contextmanager
def watching(trace: WatchedTrace) -> Iterator[None]:
    thread, make_resume = threading.get_ident(), ContinueExecutionCache.lookup

    def before(owner: Any, name: str, note: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                note(*args, **kwargs)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    def note_resume(*args: Any) -> CodeType:
        code = make_resume(*args)
        trace.resumes[id(code)] = args  # the outermost call ends last
        return code

    token = _current.set(trace)
    try:
        with (
            before(GuardsSet, "add", trace._note_guard),
            before(VariableBuilder, "__call__", trace._note_read),
            before(PythonModuleVariable, "call_obj_hasattr", trace._note_question),
            before(OutputGraph, "install_global_unsafe", trace._note_global),
            before(OutputGraph, "install_builtins_dict_in_fglobals", trace._note_attempt),
            before(convert_frame, "CheckFunctionManager", trace._note_guards),
            before(functions, "invoke_and_store_as_constant", trace._note_constant),
            before(nn_module, "invoke_and_store_as_constant", trace._note_constant),
            before(InstructionTranslatorBase, "load_builtin_from_argval", trace._note_builtin),
            before(optimizers, "_make_state", trace._note_state),
            before(backward, "trace_backward", trace._note_backward),
            mock.patch.object(ContinueExecutionCache, "lookup", note_resume),
        ):
            yield
    finally:
        _current.reset(token)

"""Building a kept trace's guards on this process's objects, and handing the trace to Dynamo."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, _get_closure_vars, convert_to_concrete_values
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import ShapeEnvSource
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._dynamo.utils import CleanupHook, CleanupManager, get_torch_function_mode_stack, orig_code_map
from torch._guards import CompileContext, Guard, Source, TracingContext, compile_context

from meshfuse.frontend.jit.kept.graph import Connect
from meshfuse.frontend.jit.kept.watching import NotKept
from meshfuse.frontend.torch_internals import SYMPY_INTERP
from meshfuse.frontend.tracing.dynamo import untraced

_GLOBAL = re.compile(r"G\['(\w+)'\]")


def is_ours(guard: Guard) -> bool:
    """Whether it comes from `recompile_unless`."""
    return guard.inner_create_fn().__module__.startswith("meshfuse.")


def is_on_sizes(guard: Guard) -> bool:
    return isinstance(guard.originating_source, ShapeEnvSource)


@dataclass(frozen=True)
class KeptGuards:
    guards: list[tuple[Source, Any]]  # each with the function that builds it
    conditions: list[str]  # on symbolic sizes, as Python
    layouts: dict[Source, dict[str, list[int | None]]]
    ordered_dictionaries: list[Source]
    aliasing: list[Any]

    @staticmethod
    def of(state: OutputGraphGuardsState) -> "KeptGuards":
        guards = [guard for guard in state.guards if not is_ours(guard) and not is_on_sizes(guard)]
        tensors = {guard.originating_source for guard in guards if guard.create_fn_name() == "TENSOR_MATCH"}
        layouts = {
            source: {part: convert_to_concrete_values(layout[part]) for part in ("size", "stride")}
            for source, layout in state.input_source_to_sizes_strides.items()
            if source in tensors
        }
        return KeptGuards(
            [(guard.originating_source, _builder_of(guard)) for guard in guards],
            [condition for guard in filter(is_on_sizes, state.guards) for condition in guard.code_list or ()],
            layouts,
            list(state.guard_on_key_order),
            list(state.aotautograd_guards),
        )

    def build(self, frame: Any, renamed: dict[str, str]) -> Any:
        """Dynamo's guard manager, which also has the guards of the present tracing context."""
        guards = TracingContext.get().guards_context.dynamo_guards
        for source, builder in self.guards:
            guards.add(Guard(source, builder), collect_debug_stack=False)
        if self.conditions:
            conditions = [_GLOBAL.sub(lambda x: f"G['{renamed.get(x[1], x[1])}']", each) for each in self.conditions]
            guards.add(Guard(ShapeEnvSource(), functools.partial(_require, conditions=conditions)))
        state = OutputGraphGuardsState(
            local_scope=frame.f_locals,
            global_scope=frame.f_globals,
            torch_function_mode_stack=get_torch_function_mode_stack(),
            guard_on_key_order=set(self.ordered_dictionaries),
            input_source_to_sizes_strides=self.layouts,  # type: ignore[arg-type]
            dual_level=-1,
            functorch_layers=[],
            current_device=torch.utils._device.CURRENT_DEVICE,
            global_state_guard=GlobalStateGuard(),
            _guards=guards,
            _aotautograd_guards=self.aliasing,
            skip_guards_check=True,  # a failure would be taken for a bug
        )
        manager = CheckFunctionManager(frame.f_code, OutputGraphCommon(state)).guard_manager
        if not manager.check(frame.f_locals):
            raise NotKept(f"a guard fails: {manager.check_verbose(frame.f_locals).verbose_code_parts}")
        return manager


def _builder_of(guard: Guard) -> Any:
    """A tensor's guard holds its example, and without one takes the tensor that is there."""
    return GuardBuilder.TENSOR_MATCH if guard.create_fn_name() == "TENSOR_MATCH" else guard.create_fn


def _require(builder: GuardBuilder, guard: Guard, conditions: list[str]) -> None:
    builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, {**SYMPY_INTERP, **_get_closure_vars()})


def install_globals(code: CodeType, scope: dict[str, Any], values: Iterable[tuple[str, Any]]) -> None:
    """They stay for as long as `code` lives."""
    CleanupManager.instance[code] = [CleanupHook.create(scope, name, value) for name, value in values]


def connected_at_first_call(scope: dict[str, Any], name: str, connect: Connect) -> Any:
    """A stand-in for the global that runs a graph. How that is called depends on its arguments and the grad mode."""

    def first_call(*args: Any) -> Any:
        run = connect(args)
        scope[name] = untraced(run)
        return run(*args)

    return untraced(first_call)


def guarded(code: CodeType, guards: KeptGuards, renamed: dict[str, str], frame: Any, frame_state: Any) -> GuardedCode:
    compile_id = convert_frame.get_compile_id(frame_state)
    with compile_context(CompileContext(compile_id)):
        manager = guards.build(frame, renamed)
    orig_code_map[code] = frame.f_code
    convert_frame.output_codes.add(code)
    return GuardedCode(code, manager, compile_id, f"Torch-Compiled Region: {compile_id}")


def result_for(guarded_code: GuardedCode) -> ConvertFrameReturn:
    """What Dynamo's callback returns for a frame that it has traced."""
    return wrap_guarded_code(guarded_code)

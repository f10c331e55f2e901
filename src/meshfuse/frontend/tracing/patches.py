"""Every attribute of torch that meshfuse replaces, each with its reason.

A patch lasts for one trace and acts only in the thread that traces.
"""

import contextlib
import functools
import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase, _import_module
from torch._dynamo.variables import builder as variable_builder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.functions import UserFunctionVariable, WrapperUserFunctionVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._higher_order_ops import auto_functionalize
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.distributed.tensor import DTensor

from meshfuse.frontend.repairs import in_place, memoized, scalar_indices, strides, truncated_normal, windows
from meshfuse.frontend.repairs.floats import settle_floats
from meshfuse.frontend.tracing import backward, optimizers, saving


@contextlib.contextmanager
def aot_autograd_patches() -> Iterator[None]:
    with _dense_tangents(), _faithful_functionalization(), _floats_stay_numbers(), _views_keep_their_offsets():
        yield


@contextlib.contextmanager
def our_costs_of_saving() -> Iterator[None]:
    """The partitioner's own are Inductor's."""
    ops, choose_as_usual = saving.OurOps(partitioners.get_default_op_list()), partitioners.choose_saved_values_set

    def choose(joint: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
        saving.shorten_distances(joint)
        return choose_as_usual(joint, *args, **kwargs)

    with (
        _patched(partitioners, "get_default_op_list", lambda: ops),
        _patched(partitioners, "choose_saved_values_set", choose),
    ):
        yield


@contextlib.contextmanager
def jit_patches() -> Iterator[None]:
    with (
        _caches_are_used(),
        _class_attributes_are_followed(),
        _globals_are_the_functions_own(),
        _sizes_from_data(),
        _truncated_normals_draw_once(),
    ):
        yield


@contextlib.contextmanager
def printing_is_skipped() -> Iterator[None]:
    """Torch 2.11 logs an error whenever it writes its settings down while these functions are among them."""
    functions = {print, warnings.warn, *filter(callable, vars(logging.Logger).values())}
    with (
        torch._dynamo.config.patch(ignore_logging_functions=functions),
        _patched(dynamo_utils, "_get_dynamo_config_for_logging", lambda: None),
    ):
        yield


@contextlib.contextmanager
def whole_steps(frame: Any, on_backward: Callable[[], None], will_run: bool) -> Iterator[None]:
    """Dynamo breaks the graph at `backward()`, and twice around an optimizer's step."""
    call_as_usual, push_as_usual = InstructionTranslatorBase.call_function, InstructionTranslatorBase.push
    method_as_usual = TensorVariable.call_method
    calls, trained = optimizers.OptimizerCalls(), backward.TrainedLeaves()

    def call_method(tensor: TensorVariable, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "backward" or type(tensor) is not TensorVariable:
            return method_as_usual(tensor, tracer, name, args, kwargs)
        on_backward()
        return backward.trace_backward(tracer, trained, tensor, *args, **kwargs)

    def call_function(tracer: Any, callee: Any, args: Any, kwargs: Any) -> None:
        if (result := calls.trace(tracer, callee, args, kwargs)) is None:
            call_as_usual(tracer, callee, args, kwargs)
        else:
            tracer.push(result)

    def push(tracer: Any, value: Any) -> None:
        push_as_usual(tracer, trained.original_of(value))

    with (
        _patched(TensorVariable, "call_method", call_method),
        _patched(InstructionTranslatorBase, "call_function", call_function),
        _patched(InstructionTranslatorBase, "push", push),
        _patched(variable_builder, "OptimizerVariable", functools.partial(optimizers.variable_for, frame=frame)),
        calls.keeping_new_state(will_run),
    ):
        yield


def _caches_are_used() -> contextlib.AbstractContextManager[Any]:
    """Dynamo traces the body of a `functools.lru_cache` function, so what is made once would be made in every call."""
    original = WrapperUserFunctionVariable.call_function

    def call_function(callee: WrapperUserFunctionVariable, tracer: Any, args: Any, kwargs: Any) -> Any:
        if not memoized.is_users(callee.wrapper_obj):
            return original(callee, tracer, args, kwargs)
        return memoized.trace_call(tracer, callee.wrapper_obj, [*callee.self_args(), *args], kwargs)

    return _patched(WrapperUserFunctionVariable, "call_function", call_function)


def _truncated_normals_draw_once() -> contextlib.AbstractContextManager[Any]:
    """`nn.init.trunc_normal_` has a loop that depends on data."""
    original = UserFunctionVariable.call_function

    def call_function(callee: UserFunctionVariable, tracer: Any, args: Any, kwargs: Any) -> Any:
        if callee.fn is torch.nn.init._no_grad_trunc_normal_ and truncated_normal.applies(*args[1:], **kwargs):
            return backward.follow(tracer, truncated_normal.fill, args, kwargs)
        return original(callee, tracer, args, kwargs)

    return _patched(UserFunctionVariable, "call_function", call_function)


def _class_attributes_are_followed() -> contextlib.AbstractContextManager[Any]:
    """In torch 2.11, a number, string or list that a class holds is read once, and later changes are missed."""
    if torch.__version__ >= "2.12":
        return contextlib.nullcontext()
    original = UserDefinedClassVariable.var_getattr

    def read_attribute(owner: UserDefinedClassVariable, tracer: Any, name: str) -> Any:
        value = inspect.getattr_static(owner.value, name, owner)
        if owner.source is None or name.startswith("__") or not ConstantVariable.is_literal(value):
            return original(owner, tracer, name)
        return VariableBuilder(tracer, AttrSource(owner.source, name))(value)

    return _patched(UserDefinedClassVariable, "var_getattr", read_attribute)


def _globals_are_the_functions_own() -> contextlib.AbstractContextManager[Any]:
    """Before torch 2.14, a function from `exec` or `runpy` reads the globals of whichever module has their name."""
    original = InliningInstructionTranslator.get_globals_source_and_value

    def find_global(tracer: Any, name: str) -> Any:
        scope = tracer.f_globals
        if scope.get("__name__") in sys.modules and vars(_import_module(scope["__name__"])) is scope:
            return original(tracer, name)
        source = GlobalSource(tracer.output.install_global_by_id("___unnamed_scope", scope))
        return scope, VariableBuilder(tracer, source)(scope), DictGetItemSource(source, name)

    return _patched(InliningInstructionTranslator, "get_globals_source_and_value", find_global)


def scalar_indices_stay_unread() -> contextlib.AbstractContextManager[Any]:
    """Dynamo breaks the graph at `x[scores.argmax()]`, to learn a value that the result's shape does not depend on."""
    original = dynamo_utils.run_node

    def run_node(tracer: Any, node: Any, args: Any, *others: Any) -> Any:
        return original(tracer, node, scalar_indices.with_first_slices(node.target, args), *others)

    return _patched(dynamo_utils, "run_node", run_node)


@contextlib.contextmanager
def _sizes_from_data() -> Iterator[None]:
    """Tracing forgets that `masked_select` broadcasts, and that `unique_consecutive` takes a negative dim."""
    select, unique = torch.ops.aten.masked_select.default, torch.ops.aten.unique_consecutive.default
    rules = fake_impls.op_implementations_dict
    originals = {op: rules[op] for op in (select, unique)}

    def trace_select(mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
        with mode:
            return originals[select](mode, op, *torch.broadcast_tensors(x, mask))

    def trace_unique(mode: Any, op: Any, x: Any, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
        return originals[unique](mode, op, x, inverse, counts, dim + x.dim() if dim is not None and dim < 0 else dim)

    rules[select] = _in_this_thread(trace_select, originals[select])
    rules[unique] = _in_this_thread(trace_unique, originals[unique])
    try:
        yield
    finally:
        rules.update(originals)  # the others stay: a trace may import modules that add rules


def dtensors_shown_as(stand_in: Callable[[DTensor, str], torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Dynamo would trace DTensor's own op-by-op sharding. `jit` traces the single-device program, and shards that."""
    original = VariableBuilder.wrap_tensor

    def wrap_tensor(builder: VariableBuilder, value: torch.Tensor) -> Any:
        if not isinstance(value, DTensor):
            return original(builder, value)
        install_guard(AttrSource(builder.source, "_spec").make_guard(GuardBuilder.DTENSOR_SPEC_MATCH))
        install = builder.install_guards

        def install_without_examples(*guards: Any) -> Any:
            """A guard then takes the DTensor that is there, and not its stand-in."""
            return install(*(guard.func if isinstance(guard, functools.partial) else guard for guard in guards))

        with mock.patch.object(builder, "install_guards", install_without_examples):
            return original(builder, stand_in(value, builder.source.name))

    return _patched(VariableBuilder, "wrap_tensor", wrap_tensor)


def _floats_stay_numbers() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd turns a changing float into a tensor, which promotes differently, and drops `alpha=` as it does."""
    return _patched(graph_compile, "tensorify_python_scalars", lambda module, *_: settle_floats(module))


def _views_keep_their_offsets() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd has a custom op write to the wrong slice of an argument that does not start its storage."""
    return _patched(auto_functionalize, "try_use_slice", lambda base, view: None)


def _dense_tangents() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd copies a result's gradient into that result's strides, which loses elements if they overlap."""
    guess = MemoryFormatMeta.from_tensor

    def from_tensor(result: torch.Tensor, *args: Any, **kwargs: Any) -> MemoryFormatMeta | None:
        has_fixed_strides = result.layout == torch.strided and not result._has_symbolic_sizes_strides
        if has_fixed_strides and torch._debug_has_internal_overlap(result):  # or gaps: it cannot always tell
            return MemoryFormatMeta(memory_format=torch.contiguous_format)
        return guess(result, *args, **kwargs)

    return _patched(MemoryFormatMeta, "from_tensor", from_tensor)


def _faithful_functionalization() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd changes the meaning of some writes, and the strides of some results, before any graph exists."""
    original = FunctionalTensorMode.__torch_dispatch__

    def dispatch(mode: FunctionalTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def functionalize(op: Any, args: Any, kwargs: Any) -> Any:
            return original(mode, op, types, args, kwargs)

        if op.namespace != "aten" or any(kind not in (FunctionalTensor, FakeTensor) for kind in types):
            return functionalize(op, args, kwargs)
        if op._schema.is_mutable:
            return in_place.trace(functionalize, op, args, kwargs or {})
        results = functionalize(op, args, kwargs)
        if op.is_view:
            windows.record_views(op, args[0], results)
            return results
        return strides.as_in_eager(functionalize, op, args, kwargs or {}, results)

    return _patched(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def _patched(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(owner, name, _in_this_thread(replacement, getattr(owner, name)))


def _in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads keep the original: one may be compiling an Inductor backward graph, which takes no lock."""
    thread = threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return choose

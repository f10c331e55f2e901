"""Every attribute of torch that meshfuse replaces, each with its reason.

A patch lasts for one trace and acts only in the thread that traces.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.distributed.tensor import DTensor

from meshfuse.frontend import in_place
from meshfuse.frontend.floats import settle_floats


@contextlib.contextmanager
def aot_autograd_patches() -> Iterator[None]:
    with _dense_tangents(), _faithful_functionalization(), _floats_stay_numbers():
        yield


def dtensors_shown_as(stand_in: Callable[[DTensor, str], torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Dynamo would trace DTensor's own op-by-op sharding. `jit` traces the single-device program, and shards that."""
    original = VariableBuilder.wrap_tensor

    def wrap_tensor(builder: VariableBuilder, value: torch.Tensor) -> Any:
        if not isinstance(value, DTensor):
            return original(builder, value)
        install_guard(AttrSource(builder.source, "_spec").make_guard(GuardBuilder.DTENSOR_SPEC_MATCH))
        return original(builder, stand_in(value, builder.source.name))

    return _patched(VariableBuilder, "wrap_tensor", wrap_tensor)


def _floats_stay_numbers() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd turns a changing float into a tensor, which promotes differently, and drops `alpha=` as it does."""
    return _patched(graph_compile, "tensorify_python_scalars", lambda module, *_: settle_floats(module))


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
    """AOTAutograd changes the meaning of some in-place ops, which can be seen only before it rewrites them."""
    original = FunctionalTensorMode.__torch_dispatch__

    def dispatch(mode: FunctionalTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_place.trace(lambda op, *arguments: original(mode, op, types, *arguments), op, args, kwargs or {})

    return _patched(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def _patched(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """For this thread only: another may be compiling one of Inductor's backward graphs, which takes no lock."""
    thread, original = threading.get_ident(), getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return mock.patch.object(owner, name, choose)

"""The generated function that checks whether a call fits a trace, and if so runs it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshfuse.frontend.direct import fastest_runner
from meshfuse.frontend.jit import outputs
from meshfuse.frontend.jit.source import Source
from meshfuse.frontend.jit.tracer import Trace
from meshfuse.frontend.mesh.compiler import MeshCompilation
from meshfuse.frontend.mesh.runner import mesh_runner
from meshfuse.frontend.torch_internals import (
    SYMPY_INTERP,
    TensorGuards,
    count_function_modes,
    guards_expression,
    is_any_autocast_enabled,
    local_tensor,
    storage_id,
    view_base,
)

Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def write_entry(trace: Trace) -> Entry:
    """Call this in the state in which the function was called: grad mode, autocast and so on."""
    source = trace.inputs.source
    _require_global_state(source)
    _require_tensors(trace)
    symbols = _read_symbols(trace)
    _require_sharing(trace)

    if isinstance(trace.compilation, MeshCompilation):
        run = mesh_runner(
            trace.compilation, [*trace.stand_ins.symbols, *(given.tensor for given in trace.inputs.tensors)]
        )
    else:
        run = fastest_runner(trace.compilation, [*trace.stand_ins.symbols, *trace.stand_ins.tensors])
    arguments = ", ".join([*symbols, *(given.variable for given in trace.inputs.tensors)])
    results = source.unpack(f"{source.refer_to(run)}([{arguments}])", outputs.count_computed(trace.outline))
    return source.finish(outputs.rebuild(trace.outline, iter(results), source))


def _require_global_state(source: Source) -> None:
    queries: list[Callable[[], Any]] = [
        torch.is_grad_enabled,
        torch.get_default_dtype,
        torch.are_deterministic_algorithms_enabled,
        is_any_autocast_enabled,
        count_function_modes,
    ]
    if is_any_autocast_enabled():
        queries.append(_autocast_state)
    if count_function_modes():  # `with torch.device(...)` is one
        queries.append(torch.get_default_device)
    for query in queries:
        source.require(f"{source.refer_to(query)}() == {source.refer_to(query())}")


def _autocast_state() -> list[torch.dtype | None]:
    return [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")]


def _require_tensors(trace: Trace) -> None:
    """One native call checks type, dtype, device, `requires_grad`, the fixed sizes and strides, and distinctness."""
    source, inputs, patterns = trace.inputs.source, trace.inputs.tensors, trace.stand_ins.patterns
    guards = TensorGuards(
        *[given.tensor for given in inputs],
        dynamic_dims_sizes=[list(pattern.shape) for pattern in patterns],  # type: ignore[misc]
        dynamic_dims_strides=[list(pattern.strides) for pattern in patterns],  # type: ignore[misc]
    )
    source.require(f"{source.refer_to(guards.check)}({', '.join(given.variable for given in inputs)})")
    for given in inputs:
        if isinstance(given.tensor, DTensor):
            location = source.refer_to((given.tensor.device_mesh, given.tensor.placements))
            source.require(f"({given.variable}.device_mesh, {given.variable}.placements) == {location}")
    if trace.reads_offsets:
        for given in inputs:
            source.require(f"{given.variable}.storage_offset() == {given.tensor.storage_offset()}")


def _read_symbols(trace: Trace) -> list[str]:
    """Also requires all that tracing assumed of them."""
    source, stand_ins = trace.inputs.source, trace.stand_ins
    symbols = [source.assign(expression) for expression in stand_ins.symbol_expressions]
    # Derived strides come last, so that torch checks them against the symbols and not the other way round.
    expressions = [*symbols, *(expression for expression, _ in stand_ins.derived)]
    values = [*stand_ins.symbols, *(value for _, value in stand_ins.derived)]
    if values and (guard := guards_expression(stand_ins.shape_env, values, ignore_static=False)):
        source.namespace.update(SYMPY_INTERP)
        source.require_of_sizes(re.sub(r"L\['t(\d+)'\]", lambda match: expressions[int(match[1])], guard))
    return symbols


def _require_sharing(trace: Trace) -> None:
    """The tensors that are written must share memory with the other inputs exactly as they did."""
    source, inputs = trace.inputs.source, trace.inputs.tensors
    if not trace.written or len(inputs) == 1:
        return
    expected = _sharing([given.local for given in inputs], trace.written)
    pieces = [
        f"{source.refer_to(local_tensor)}({each.variable})" if each.location else each.variable for each in inputs
    ]
    variables = ", ".join(pieces)
    condition = f"{source.refer_to(_sharing)}([{variables}], {trace.written}) == {source.refer_to(expected)}"
    if not expected:
        storages = ", ".join(f"{source.refer_to(storage_id)}({piece})" for piece in pieces)
        condition = f"len({{{storages}}}) == {len(inputs)} or {condition}"
    source.require(condition)


def _sharing(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[Any]:
    groups: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault(storage_id(tensor), []).append(position)
    return [
        [(position, _place(tensors[position]), _place(view_base(tensors[position]))) for position in group]
        for group in groups.values()
        if len(group) > 1 and any(position in written for position in group)
    ]


def _place(tensor: torch.Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

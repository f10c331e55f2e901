"""Tracing ops that write to a tensor as eager runs them.

AOTAutograd traces `x.op_()` as `x = x.op()`, and `op(out=y)` as `y = op()`. Each function here mends one way in which
that changes the meaning.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.rules import known_equal
from meshfuse.frontend.repairs import windows
from meshfuse.frontend.repairs.windows import Functionalize
from meshfuse.frontend.torch_internals import OpOverload, pytree, storage_id

aten = torch.ops.aten

_LOSE_STRIDES = {
    *(aten.addmm_, aten.addbmm_, aten.baddbmm_),
    *(aten.copysign_, aten.div_, aten.floor_divide_, aten.xlogy_),
    *(aten.cumsum_, aten.cumprod_, aten.mvlgamma_, aten.renorm_, aten.tril_, aten.triu_),
    *(aten.index_add_, aten.index_copy_, aten.index_fill_, aten.index_reduce_),
    *(aten.masked_fill_, aten.masked_scatter_),
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
}
_COMPUTE_IN_THE_DTYPE_OF_OUT = (aten.sum, aten.nansum, aten.mean, aten.prod, aten.cumsum, aten.cumprod)
# Eager lets these write to one element several times.
_FILLS = (aten.fill_, aten.zero_)


def trace(functionalize: Functionalize, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op.__name__.startswith("_foreach_") and _entries_interfere(args):
        return _entry_by_entry(functionalize, op, args, kwargs)
    if op.overloadpacket in _COMPUTE_IN_THE_DTYPE_OF_OUT and "out" in kwargs and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": kwargs["out"].dtype}
    if torch.Tag.inplace_view not in op.tags and any(map(windows.is_behind_a_window, _targets(op, args, kwargs))):
        return _through_roots(functionalize, op, args, kwargs)
    return _keeping_strides(functionalize, op, args, kwargs)


def _targets(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return pytree.tree_leaves([given.get(name) for name in written])


def _entries_interfere(args: Sequence[Any]) -> bool:
    """Whether one entry of a `_foreach_` op may read or write what another writes."""
    writers: dict[int, int] = {}
    for number, target in enumerate(args[0]):
        if writers.setdefault(_storage(target), number) != number:
            return True
    if _entries_run_at_once(args):
        return False
    for argument in args[1:]:
        entries = enumerate(argument) if isinstance(argument, list | tuple) else [(-1, argument)]
        if any(isinstance(x, Tensor) and writers.get(_storage(x), number) != number for number, x in entries):
            return True
    return False


def _entries_run_at_once(args: Sequence[Any]) -> bool:
    """Whether eager makes one CUDA launch for all entries, in which each reads what was there before the op."""
    lists = [argument for argument in args if isinstance(argument, list | tuple) and isinstance(argument[0], Tensor)]
    return all(
        x.is_cuda and x.dtype == lists[0][0].dtype and known_equal([*x.shape, *x.stride()], [*y.shape, *y.stride()])
        for tensors in lists
        for x, y in zip(tensors, lists[0])
    ) and all(map(is_non_overlapping_and_dense_or_false, lists[0]))


def _storage(tensor: Any) -> int:
    return storage_id(getattr(tensor, "elem", tensor))


def _entry_by_entry(functionalize: Functionalize, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A later entry then sees what an earlier one wrote."""

    def entry(argument: Any, number: int) -> Any:
        if isinstance(argument, Tensor) and argument.dim() == 1 and len(args[0]) > 1:  # a scalar for each entry
            return functionalize(aten.slice.Tensor, (argument, 0, number, number + 1), {})
        return argument[number : number + 1] if isinstance(argument, list | tuple) else argument

    for number in range(len(args[0])):
        _through_roots(functionalize, op, [entry(argument, number) for argument in args], kwargs)


def _through_roots(functionalize: Functionalize, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Has the op write to a copy of each target that lies behind a window, and writes that to the root."""
    targets = [target for target in _targets(op, args, kwargs) if windows.is_behind_a_window(target)]
    copies = {id(target): functionalize(aten.clone.default, (target,), {}) for target in targets}
    args, kwargs = pytree.tree_map(lambda value: copies.get(id(value), value), (args, kwargs))
    results = _keeping_strides(functionalize, op, args, kwargs)
    for target in targets:
        if not guard_or_false(target.numel() == 0):
            windows.write(functionalize, target, copies[id(target)], allows_repeats=op.overloadpacket in _FILLS)
    originals = {id(copies[id(target)]): target for target in targets}
    return pytree.tree_map(lambda result: originals.get(id(result), result), results)


def _keeping_strides(functionalize: Functionalize, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Some functional ops return a contiguous result whatever they are given.

    Later ops would see other strides than eager's, and writing a view back to its base might fail to trace.
    """
    if op.overloadpacket not in _LOSE_STRIDES or is_contiguous_or_false(args[0]):
        return functionalize(op, args, kwargs)
    target, *operands = args
    updated = functionalize(aten.clone.default, (target,), {})
    functionalize(op, (updated, *operands), kwargs)
    return functionalize(aten.copy_.default, (target, updated), {})

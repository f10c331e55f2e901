"""Writes through `as_strided`, `unfold` and `expand`, whose results we call windows.

AOTAutograd turns a write to a view into a new value of the tensor, by undoing each view in turn. That fails for a
window, which may skip elements, repeat them, or reach outside its operand. We write straight to the root instead: the
tensor that all the views were taken from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import clone_preserve_strides, is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.aten.rules import aten, known_equal
from meshfuse.frontend.torch_internals import strided_storage_id

Functionalize = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_AS_STRIDED = ("as_strided", torch.as_strided, aten.as_strided, aten.as_strided.default)
_LINEAGE = "_meshfuse_lineage"
_OUTSIDE = (
    "meshfuse cannot write through this `as_strided` view: it may reach memory that is not part of the argument that "
    "it was taken from. Pass the whole tensor as the argument, and slice it inside the function."
)


def _written_in_a_copy(root: Tensor, values: Tensor, strides: Sequence[int], start: int) -> Tensor:
    """The copy has all the storage of `root`, which a later `as_strided` may read."""
    copy = clone_preserve_strides(root)
    copy.as_strided(values.shape, strides, copy.storage_offset() + start).copy_(values)
    return copy


_library = torch.library.Library("meshfuse", "FRAGMENT")
_library.define("write_window(Tensor root, Tensor values, SymInt[] strides, SymInt start) -> Tensor")
_library.impl("write_window", _written_in_a_copy, "CompositeExplicitAutograd")
torch.library.register_fake("meshfuse::write_window", lambda root, *_: clone_preserve_strides(root), lib=_library)


@dataclass(frozen=True)
class _Lineage:
    root: Any
    has_window: bool = False
    may_leave_root: bool = False


def record_views(op: Any, source: Tensor, views: Any) -> None:
    """Note on each result of a view op how it came from its root."""
    lineage = getattr(source, _LINEAGE, None) or _Lineage(source)
    if op is aten.as_strided.default:
        lineage = _Lineage(
            lineage.root, True, lineage.may_leave_root or not known_equal(*map(_layout, (source, views)))
        )
    elif op is aten.unfold.default or (
        op is aten.expand.default and not known_equal([source.numel()], [views.numel()])
    ):
        lineage = _Lineage(lineage.root, True, lineage.may_leave_root)
    for view in views if isinstance(views, list | tuple) else [views]:
        if view is not source:
            setattr(view, _LINEAGE, lineage)


def _layout(tensor: Tensor) -> list[Any]:
    return [*tensor.shape, *tensor.stride(), tensor.storage_offset()]


def is_behind_a_window(value: Any) -> bool:
    return hasattr(value, _LINEAGE) and getattr(value, _LINEAGE).has_window


def write(functionalize: Functionalize, view: Tensor, values: Tensor, allows_repeats: bool) -> None:
    """Does `view.copy_(values)`, for a view behind a window."""
    lineage = getattr(view, _LINEAGE)
    root, target = _present_value(lineage.root), _present_value(view)
    # Nothing guards on where an argument starts in its storage, so the start is counted from the root's.
    start = target.storage_offset() - root.storage_offset()
    if lineage.may_leave_root and not _is_within(root, target, start):
        raise MeshfuseError(_OUTSIDE)
    for dim, stride in enumerate(target.stride()):
        if allows_repeats and guard_or_false(stride == 0):
            values = functionalize(aten.slice.Tensor, (values, dim, 0, 1), {})
    written = functionalize(torch.ops.meshfuse.write_window.default, (lineage.root, values, target.stride(), start), {})
    lineage.root.replace_(_present_value(written))
    lineage.root.commit_update()
    lineage.root.sync()


def _is_within(root: Tensor, view: Tensor, start: int | torch.SymInt) -> bool:
    last = start + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.stride()))
    is_outside = guard_or_false(start < 0) or guard_or_false(last >= root.numel())
    return is_non_overlapping_and_dense_or_false(root) and not is_outside


def _present_value(tensor: Any) -> Tensor:
    """What stands for it in the traced graph. Once it has been written, that may have other strides."""
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor.elem)


def keep_memory_of_arguments(module: fx.GraphModule) -> None:
    """Put a window before each argument that is written and is seen through `as_strided`, in a graph from Dynamo.

    Its new value would otherwise be dense and start at 0, and `as_strided` would find other elements in that.
    """
    graph = module.graph
    seen = {_storage(node) for node in graph.nodes if node.op.startswith("call") and node.target in _AS_STRIDED}
    arguments = graph.find_nodes(op="placeholder") if seen else []
    written = [node for node in arguments if _storage(node) in seen and node.meta["example_value"]._version > 0]
    for argument in written:
        users = [user for user in argument.users if user.op != "output"]
        with graph.inserting_before(next(node for node in graph.nodes if node in users)):
            layout = [graph.call_method(part, (argument,)) for part in ("size", "stride")]
            window = graph.call_method("as_strided", (argument, *layout))
        for user in users:
            user.replace_input_with(argument, window)
    if written:
        module.recompile()


def _storage(node: fx.Node) -> int | None:
    return strided_storage_id(node.meta.get("example_value"))

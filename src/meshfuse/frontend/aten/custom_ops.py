"""Custom ops that write to their arguments.

AOTAutograd wraps one in `auto_functionalized_v2`, which clones the tensors that those arguments are views of, their
bases. We make the copies in our own graph, where most of them can be saved: see `graph/overwritten.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops import auto_functionalize

from meshfuse.frontend.aten.choose import example_of
from meshfuse.frontend.torch_internals import pytree


@dataclass(frozen=True)
class View:
    """Part of one of the bases, or with no `geometry` all of it."""

    base: int
    geometry: tuple[Any, Any, Any] | None  # shape, strides, and how far past the start of the base


def view_of(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], start: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + start)


def arguments_of(node: fx.Node, size_of: Callable[[Any], Any]) -> dict[str, Any]:
    """The op's own arguments by name, with a `View` for each tensor that it writes."""
    op: Any = node.args[0]
    arguments = dict(node.kwargs)
    bases = example_of(arguments.pop("_all_bases"))
    examples = dict(example_of(arguments))
    written = auto_functionalize.read_view_information_from_args(
        *auto_functionalize.get_mutable_args(op), examples, bases
    )

    def as_view(info: Any) -> View:
        if isinstance(info, auto_functionalize.NotView | auto_functionalize.AliasViewInfo):
            return View(info.base_index, None)
        base = bases[info.base_index]
        with base.fake_mode:
            view = info.regenerate_view(bases)
        geometry = (list(view.shape), list(view.stride()), view.storage_offset() - base.storage_offset())
        return View(info.base_index, pytree.tree_map(size_of, geometry))

    read = {name: value for name, value in arguments.items() if name in examples}
    return read | pytree.tree_map_only(auto_functionalize.ViewInfo, as_view, written)

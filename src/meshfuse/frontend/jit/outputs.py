"""Taking a function's result apart, and writing the code that puts it together again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.frontend.jit.failures import reject_hidden_tensors
from meshfuse.frontend.jit.source import Source
from meshfuse.frontend.torch_internals import pytree_node

_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Computed:
    """The graph's next result."""


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Container:
    kind: type
    children: tuple["Outline", ...]
    build: Callable[[Any, Any], Any]  # from the children and the context
    context: Any


Outline = Computed | Constant | Container


def take_apart(result: Any, computed: list[Any]) -> Outline:
    """Appends to `computed` what the graph must return."""
    if isinstance(result, _COMPUTED):
        computed.append(result)
        return Computed()
    if isinstance(result, torch.Size):  # not a pytree, but it may hold symbols
        sizes = tuple(take_apart(size, computed) for size in result)
        return Container(torch.Size, sizes, lambda sizes, _: torch.Size(sizes), None)
    if node := pytree_node(result):
        children, context = node.flatten_fn(result)
        outlines = tuple(take_apart(child, computed) for child in children)
        return Container(type(result), outlines, node.unflatten_fn, context)
    reject_hidden_tensors(result, "the result")
    return Constant(result)


def rebuild(outline: Outline, computed: Iterator[str], source: Source) -> str:
    """An expression for the result, given the names of the graph's."""
    match outline:
        case Computed():
            return next(computed)
        case Constant(value):
            return source.refer_to(value)
        case Container(kind, children, build, context):
            items = "".join(f"{rebuild(child, computed, source)}, " for child in children)
            if kind is tuple:
                return f"({items})"
            return f"{source.refer_to(build)}([{items}], {source.refer_to(context)})"


def count_computed(outline: Outline) -> int:
    if isinstance(outline, Container):
        return sum(map(count_computed, outline.children))
    return int(isinstance(outline, Computed))

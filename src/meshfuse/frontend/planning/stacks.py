"""Finds a module's repeated layers, and leaves some of them out for the length of a trace."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

_FEWEST_REPEATS = 3
_LONGEST_PERIOD = 8


@dataclass(frozen=True, eq=False)
class Stack:
    """A run of a container's children, in which each is like the one `period` places before it."""

    container: nn.Module
    start: int
    period: int
    repeats: int

    def parameters_by_place(self) -> list[tuple[nn.Parameter, ...]]:
        """For each parameter of the first repeat, that parameter in every repeat."""
        children = list(self.container.children())
        firsts = range(self.start, self.start + self.period * self.repeats, self.period)
        repeats = [nn.ModuleList(children[first : first + self.period]) for first in firsts]
        return list(zip(*(repeat.parameters() for repeat in repeats)))

    @contextlib.contextmanager
    def shortened(self, repeats: int) -> Iterator[None]:
        children = self.container._modules
        kept = list(children.values())
        del kept[self.start + self.period * repeats : self.start + self.period * self.repeats]
        self.container._modules = dict(zip(children, kept))
        try:
            yield
        finally:
            self.container._modules = children


def find_stacks(module: nn.Module) -> list[Stack]:
    """The outermost ones. A layer that shares a parameter with any other part of the module is in none."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    def within(parent: nn.Module) -> Iterator[Stack]:
        children = list(parent.children())
        is_a_list = isinstance(parent, nn.ModuleList | nn.Sequential) and len(children) == len(parent._modules)
        stack = _longest_run(parent, [_features(child, uses) for child in children]) if is_a_list else None
        if stack:
            del children[stack.start : stack.start + stack.period * stack.repeats]
            yield stack
        for child in children:
            yield from within(child)

    return list(within(module))


def _longest_run(container: nn.Module, features: Sequence[list[Any]]) -> Stack | None:
    children, runs = list(container.children()), []
    for period in range(1, _LONGEST_PERIOD + 1):
        for start in range(len(children) - period * _FEWEST_REPEATS + 1):
            end = start + period
            # Layers of one weight are best cut by rows and by columns in turn, so they repeat in pairs.
            if sum(each.dim() > 1 for child in children[start:end] for each in child.parameters()) < 2:
                continue
            while end < len(children) and _are_alike(features[end - period], features[end], period):
                end += 1
            runs.append(Stack(container, start, period, (end - start) // period))
    runs = [run for run in runs if run.repeats >= _FEWEST_REPEATS]
    return max(runs, key=lambda run: run.period * run.repeats, default=None)


def _features(layer: nn.Module, uses: Counter[nn.Parameter]) -> list[Any]:
    """What may change the layer's trace. A float counts only as zero or not, since a rate of dropout may rise."""
    features: list[Any] = []
    for name, part in layer.named_modules():
        features += [name, type(part), len(part._forward_hooks) + len(part._forward_pre_hooks)]
        for value in vars(part).values():
            if isinstance(value, float):
                features.append(bool(value))
            elif _is_literal(value):
                features.append(value)
    features += [(x.shape, x.dtype, x.requires_grad) for x in (*layer.parameters(), *layer.buffers())]
    own = Counter(parameter for _, parameter in layer.named_parameters(remove_duplicate=False))
    return features + [object() for parameter in own if own[parameter] != uses[parameter]]


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, tuple) else isinstance(value, int | str | None)


def _are_alike(earlier: list[Any], later: list[Any], distance: int) -> bool:
    """A layer may know its own number."""
    return len(earlier) == len(later) and all(
        a == b or (type(a) is type(b) is int and b - a == distance) for a, b in zip(earlier, later)
    )

"""Runs the compiled bodies of control flow. A body takes its arguments one by one, and returns a list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., list[Any]]


def cond(if_true: Body, if_false: Body, predicate: Any, operands: Sequence[Any]) -> list[Any]:
    return (if_true if predicate else if_false)(*operands)


def while_loop(goes_on: Body, step: Body, initial: Sequence[Any], fixed: Sequence[Any]) -> Sequence[Any]:
    carried = initial
    while goes_on(*carried, *fixed)[0]:
        carried = step(*carried, *fixed)
    return _copies(initial) if carried is initial else carried


def stacked_while_loop(goes_on: Body, step: Body, initial: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    """The values after every step, which a gradient needs. With no step at all they are the initial ones."""
    carried, steps = initial, []
    while goes_on(*carried, *fixed)[0]:
        carried = step(*carried, *fixed)
        steps.append(carried)
    return _stacked(steps or [initial])


def scan(step: Body, carried: Sequence[Any], rows: Sequence[torch.Tensor], fixed: Sequence[Any]) -> list[Any]:
    count, steps = len(carried), []
    for row in zip(*(tensor.unbind() for tensor in rows)):
        results = step(*carried, *row, *fixed)
        carried = results[:count]
        steps.append(results[count:])
    return [*carried, *_stacked(steps)]


def _copies(values: Sequence[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def _stacked(steps: Sequence[Sequence[Any]]) -> list[Any]:
    return [torch.stack(values) if isinstance(values[0], torch.Tensor) else values[-1] for values in zip(*steps)]

"""Gives `associative_scan` a gradient that is another scan. torch's own takes memory in the square of the length."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuse.frontend.torch_internals import associative_scan_op
from meshfuse.graph.arithmetic import compute_dtype

Body = Callable[..., Sequence[Tensor]]


def associative_scan(body: Body, xs: Sequence[Tensor], additional_inputs: Sequence[Any]) -> Sequence[Tensor]:
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in xs)
    is_plain = all(x.is_floating_point() and x.shape == xs[0].shape for x in xs)
    if not has_gradient or not is_plain or any(getattr(x, "requires_grad", False) for x in additional_inputs):
        return associative_scan_op(body, xs, additional_inputs)
    return _Scan.apply(body, additional_inputs, *xs)


class _Scan(torch.autograd.Function):
    """With y[t] = body(y[t-1], x[t]), the whole gradient of y[t] is an affine function of that of y[t+1]."""

    @staticmethod
    def forward(ctx: Any, body: Body, fixed: Sequence[Any], *xs: Tensor) -> tuple[Tensor, ...]:
        ys = associative_scan_op(body, xs, fixed)
        ctx.step = torch.vmap(lambda *rows: tuple(body(*rows, *fixed)))
        ctx.save_for_backward(*xs, *ys)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        count = len(grads)
        xs, ys = ctx.saved_tensors[:count], ctx.saved_tensors[count:]
        # The step after the last, and the one before the first, are made up and never used.
        _, through_next, *_ = torch.func.vjp(ctx.step, *ys, *(torch.cat([x[1:], x[-1:]]) for x in xs))
        _, through_own, *_ = torch.func.vjp(ctx.step, *(torch.cat([y[:1], y[:-1]]) for y in ys), *xs)
        units = [tuple(torch.full_like(y, int(y is one)) for y in ys) for one in ys]
        matrix = [entry for unit in units for entry in through_next(unit)[:count]]
        maps = [part.to(compute_dtype(part.dtype)).flip(0) for part in (*grads, *matrix)]
        composed = associative_scan_op(functools.partial(_compose, count), maps, ())
        totals = tuple(total.flip(0).to(y.dtype) for total, y in zip(composed, ys))
        is_first = torch.arange(xs[0].shape[0], device=xs[0].device).view(-1, *[1] * (xs[0].dim() - 1)) == 0
        return None, None, *(torch.where(is_first, *pair) for pair in zip(totals, through_own(totals)[count:]))


def _compose(count: int, *parts: Tensor) -> list[Tensor]:
    """Two affine maps, one after the other. Each is a vector of `count` tensors, and then the columns of a matrix."""
    vectors = [parts[start : start + count] for start in range(0, len(parts), count)]
    (offset, *columns), (later_offset, *later_columns) = vectors[: count + 1], vectors[count + 1 :]

    def mapped(vector: Sequence[Tensor]) -> list[Tensor]:
        return [functools.reduce(operator.add, map(operator.mul, row, vector)) for row in zip(*later_columns)]

    return [*map(operator.add, mapped(offset), later_offset), *(part for column in columns for part in mapped(column))]

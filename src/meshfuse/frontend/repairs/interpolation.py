"""Leaves to PyTorch the calls of `interpolate` in which its kernels ignore the scale.

A dim whose size stays, or for the nearest neighbour doubles, may be copied whatever its scale. Whether it is depends on
the device, the layout and the sizes. Tracing takes `interpolate` apart before we see it, and always uses the scale.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from meshfuse.frontend.aten.rules import aten

_SIGNATURE = inspect.signature(functional.interpolate)


def keep_shortcuts_of_eager(graph: fx.Graph) -> bool:
    """Returns whether it changed the graph."""
    changed = False
    for call in graph.find_nodes(op="call_function", target=functional.interpolate):
        bound = _SIGNATURE.bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        x, _, scale, mode, align_corners, recomputes_scale, antialias = bound.args
        if scale is None or recomputes_scale or mode == "area":
            continue
        before, after = (node.meta["example_value"].shape[2:] for node in (x, call))
        given = scale if isinstance(scale, list | tuple) else [scale] * len(before)
        scales = [float(number) for number in fx.node.map_arg(given, lambda node: node.meta["example_value"])]
        if any(_may_be_ignored(*dim, mode) for dim in zip(scales, before, after)):
            call.target = torch.ops.meshfuse.interpolate.default
            call.args, call.kwargs = (x, scales, mode, align_corners, antialias), {}
            changed = True
    return changed


def _may_be_ignored(scale: float, before: int, after: int, mode: str) -> bool:
    ratios = (1, 2) if mode == "nearest" else (1,)
    return any(ratio < scale < ratio + 1 and after == before * ratio for ratio in ratios)


def _interpolate(x: Tensor, scales: list[float], mode: str, align_corners: bool | None, antialias: bool) -> Tensor:
    return functional.interpolate(x, None, scales, mode, align_corners, antialias=antialias)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.arguments = inputs[0].shape, inputs[1:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    scales, mode, align_corners, antialias = ctx.arguments
    name = f"upsample_{mode.replace('-', '_')}{len(scales)}d{'_aa' * antialias}"
    backward = getattr(aten, f"_{name}_backward" if antialias or mode == "nearest-exact" else f"{name}_backward")
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return backward(grad, grad.shape[2:], ctx.shape, *corners, *scales), None, None, None, None


_op = torch.library.custom_op("meshfuse::interpolate", _interpolate, mutates_args=())
_op.register_fake(_interpolate)
_op.register_autograd(_gradient, setup_context=_keep_arguments)

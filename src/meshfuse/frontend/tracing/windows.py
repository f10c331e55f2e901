"""Makes the gradients of window ops need less from their forward, before the partitioner decides what to save."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from meshfuse.frontend.aten.choose import device_of, example_of, has_rule
from meshfuse.frontend.aten.rules import aten
from meshfuse.frontend.aten.taps import for_each_dim
from meshfuse.frontend.tracing.joint import add_call, prefer_to_recompute
from meshfuse.targets import generates_for

_MAX_POOLS = (aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
_ADAPTIVE_MAX_POOLS = (aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default)
# Of their second argument, these use only the shape.
_GRADIENTS = (
    *_MAX_POOLS,
    *_ADAPTIVE_MAX_POOLS,
    *(getattr(aten, f"{name}_pool{dims}d_backward").default for name in ("avg", "_adaptive_avg") for dims in (2, 3)),
    *(
        getattr(aten, f"{name}_pad{dims}d_backward").default
        for name in ("reflection", "replication")
        for dims in (1, 2, 3)
    ),
)


def save_less_for_windows(joint: fx.Graph) -> None:
    for node in list(joint.nodes):
        is_convolution = node.target is aten.convolution.default
        if not (is_convolution or node.target in _GRADIENTS) or not (has_rule(node) and generates_for(device_of(node))):
            continue
        if not is_convolution:
            _forget_the_input(node)
        if node.target in (*_MAX_POOLS, *_ADAPTIVE_MAX_POOLS):
            _narrow_the_indices(node)
        if is_convolution and example_of(node).dim() == 3:  # a few taps cost less than a load
            prefer_to_recompute(node)


def _forget_the_input(gradient: fx.Node) -> None:
    x: Any = gradient.args[1]
    example = example_of(x)
    with gradient.graph.inserting_before(gradient):
        sizes = [
            n if isinstance(n, int) else add_call(gradient, aten.sym_size.int, x, dim)
            for dim, n in enumerate(example.shape)
        ]
        gradient.update_arg(1, add_call(gradient, aten.new_empty.default, gradient.args[0], sizes))


def _narrow_the_indices(gradient: fx.Node) -> None:
    """The low bits of an index are enough, if they tell the elements of one window apart."""
    indices: Any = gradient.args[-1]
    dims = 2 if "2d" in str(gradient.target) else 3
    plane = example_of(gradient).shape[-dims:]
    dtype = torch.int32 if guard_or_false(math.prod(plane) < 2**32) else torch.int64
    settings: Any = gradient.args[2:6]
    if gradient.target in _MAX_POOLS and all(isinstance(size, int) for size in (*plane[1:], *settings[0])):
        size, _, _, dilation = (for_each_dim(setting, dims) for setting in settings)
        strides = [step * math.prod(plane[dim + 1 :]) for dim, step in enumerate(dilation)]
        offsets = [sum(map(operator.mul, tap, strides)) for tap in itertools.product(*map(range, size))]
        enough = (
            each
            for each in (torch.uint8, torch.int16)
            if len({at % 256**each.itemsize for at in offsets}) == len(offsets)
        )
        dtype = next(enough, dtype)
    with gradient.graph.inserting_after(indices):
        gradient.update_arg(len(gradient.args) - 1, add_call(indices, aten._to_copy.default, indices, dtype=dtype))

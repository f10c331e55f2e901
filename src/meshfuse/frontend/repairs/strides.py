"""Gives a traced result the strides that eager would.

For operands that are not contiguous, tracing only imitates how eager's kernels lay out a result, and often fails to.
Strides decide what `reshape` aliases and what `as_strided` reads. So we run the kernel on tiny stand-ins, and look.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import is_contiguous_or_false

from meshfuse.frontend.aten.rules import CPU, aten
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.repairs.windows import Functionalize
from meshfuse.frontend.torch_internals import outside_tracing, pytree

# Their results are mispredicted as those of pointwise ops are, and their kernels accept stand-ins.
_INDEXING = (aten.index, aten.index_put, aten.index_copy, aten.index_fill, aten.gather, aten.take)
_LOSSES = (aten.binary_cross_entropy, aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.nll_loss2d_forward)
_PADS = (aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d)
_OTHERS = (
    *(aten.floor_divide, aten.heaviside, aten.special_xlog1py, aten.log_sigmoid_forward, aten._prelu_kernel),
    *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training),
    *(aten.roll, aten.flip, aten.channel_shuffle, aten.complex, aten.polar, aten._fft_r2c, aten._fft_c2c),
)
_MISPREDICTED = {*_INDEXING, *_LOSSES, *_PADS, *_OTHERS}
_LARGEST_EXTENT = 3  # of a stand-in
_SIZE_WITHOUT_EXAMPLE = 64

Order = tuple[int, ...]  # of the dims in memory, outermost first


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def filled(self, value: int, device: torch.device) -> Tensor:
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        return torch.full((span,), value, dtype=self.dtype, device=device).as_strided(self.shape, self.strides)


def as_in_eager(functionalize: Functionalize, op: Any, args: Sequence[Any], kwargs: Any, results: Any) -> Any:
    """`results`, with the first one laid out again if need be."""
    is_pointwise = torch.Tag.pointwise in op.tags and not is_random(op)
    if not is_pointwise and op.overloadpacket not in _MISPREDICTED:
        return results
    result = results[0] if isinstance(results, tuple) else results
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
    if not all(map(_has_a_layout, tensors)) or (
        op is not aten.index.Tensor and all(map(is_contiguous_or_false, tensors))
    ):
        return results

    # Pointwise kernels agree on all devices, unless they cast. Loading one onto a GPU takes time.
    device = CPU if is_pointwise and len({tensor.dtype for tensor in tensors}) == 1 else result.device
    leaves, structure = pytree.tree_flatten((_fitting_stand_ins(op, args), kwargs))
    order = _order_in_eager(op, tuple(map(_stand_in, leaves)), structure, device)
    if order is None or len(order) != result.dim() or _is_in_order(result, order):
        return results
    permuted = functionalize(aten.permute.default, (result, list(order)), {})
    dense = functionalize(aten.clone.default, (permuted,), {"memory_format": torch.contiguous_format})
    result = functionalize(aten.permute.default, (dense, [order.index(dim) for dim in range(len(order))]), {})
    return (result, *results[1:]) if isinstance(results, tuple) else result


def _has_a_layout(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and 0 not in map(_example, tensor.shape)


def _example(size: Any) -> int:
    if isinstance(size, int):
        return size
    known = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.subs({s: known.get(s, _SIZE_WITHOUT_EXAMPLE) for s in size.node.expr.free_symbols}))


def _fitting_stand_ins(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    if op.overloadpacket in _PADS:
        return args[0], [0] * len(args[1])
    return (args[0], 1) if op.overloadpacket is aten.channel_shuffle else args


def _stand_in(value: Any) -> Any:
    """A tensor's has its dims in the same order, with gaps and repeats in the same places."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.pytype(1)
    if not isinstance(value, Tensor):
        return value
    shape, strides = [*map(_example, value.shape)], [*map(_example, value.stride())]
    small_shape = tuple(min(extent, _LARGEST_EXTENT) for extent in shape)
    shrunk = {0: 0, 1: 1}  # what each stride becomes, and each stride that would leave no gap
    for stride, extent, small_extent in sorted(zip(strides, shape, small_shape)):
        shrunk.setdefault(stride, 2 * max(shrunk.values()))
        shrunk.setdefault(stride * extent, shrunk[stride] * small_extent)
    return _StandIn(small_shape, tuple(shrunk[stride] for stride in strides), value.dtype)


@functools.lru_cache(maxsize=1024)
def _order_in_eager(op: Any, leaves: tuple[Any, ...], structure: Any, device: torch.device) -> Order | None:
    """None if eager cannot say: this machine lacks the device, or the op has no kernel for such operands."""
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        return None

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, _StandIn):
            return leaf
        is_index = op.overloadpacket in (*_INDEXING, *_LOSSES) and leaf.dtype in (torch.int32, torch.int64)
        return leaf.filled(0 if is_index else 1, device)

    with outside_tracing(), no_python_dispatcher():
        args, kwargs = pytree.tree_unflatten([*map(operand, leaves)], structure)
        try:
            result = pytree.tree_leaves(op(*args, **kwargs))[0]
        except (RuntimeError, IndexError):
            return None
    return tuple(sorted(range(result.dim()), key=lambda dim: (-result.stride(dim), -result.size(dim))))


def _is_in_order(tensor: Tensor, order: Order) -> bool:
    strides = [_example(tensor.stride(dim)) for dim in order if _example(tensor.size(dim)) > 1]
    return strides == sorted(strides, reverse=True)

"""Bringing a tensor that autograd hands to a backward graph into the layout that the graph was compiled for."""

from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


@dataclass(frozen=True)
class Dense:
    """No gaps and no overlap."""

    order: tuple[int, ...]  # of the dimensions, outermost first

    def impose(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.permute(self.order).is_contiguous():
            return tensor
        target = torch.empty_permuted(tensor.shape, self.order, dtype=tensor.dtype, device=tensor.device)
        return target.copy_(tensor)


@dataclass(frozen=True)
class Strided:
    strides: tuple[int, ...]

    def impose(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.stride() == self.strides:
            return tensor
        target = tensor.new_empty_strided(tensor.shape, self.strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        target[distinct].copy_(tensor[distinct])
        return target


@dataclass(frozen=True)
class Contiguous:
    impose = staticmethod(torch.Tensor.contiguous)


Layout = Contiguous | Dense | Strided


def layout_of(traced: torch.Tensor) -> Layout | None:
    """None if it has gaps whose sizes are symbolic."""
    order = _dense_order(traced)
    if order == tuple(range(traced.dim())):
        return Contiguous()
    if all(isinstance(stride, int) for stride in traced.stride()):
        return Strided(traced.stride())
    return None if order is None else Dense(order)


def _dense_order(traced: torch.Tensor) -> tuple[int, ...] | None:
    remaining, order, covered = list(reversed(range(traced.dim()))), [], 1
    while remaining:
        for dim in remaining:
            if statically_known_true(traced.size(dim) == 1) or statically_known_true(traced.stride(dim) == covered):
                break
        else:
            return None
        remaining.remove(dim)
        order.append(dim)
        covered *= traced.size(dim)
    return tuple(reversed(order))

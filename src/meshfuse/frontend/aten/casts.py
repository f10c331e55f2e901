"""Copies and casts. The cast itself is the one that follows every rule."""

from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import STORABLE
from meshfuse.frontend.aten.rules import (
    Site,
    aten,
    known_to_broadcast,
    lowers,
)
from meshfuse.graph.builder import Tensor


def _keeps_device(x: torch.Tensor, *, device: torch.device | None = None, pin_memory: bool = False, **_: Any) -> bool:
    return not pin_memory and (device is None or device.type == x.device.type)


@lowers(aten._to_copy.default, when=_keeps_device, dtypes=STORABLE)
@lowers(aten.clone.default, aten.lift_fresh_copy.default, torch.ops.prims.convert_element_type.default, dtypes=STORABLE)
def same_values(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


@lowers(aten.copy.default, when=lambda x, src, *_, **__: known_to_broadcast(src.shape, x.shape), dtypes=STORABLE)
def copy(site: Site, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.reshape(source.shape[max(source.rank - target.rank, 0) :])


@lowers(
    aten.view.dtype,
    when=lambda x, dtype: x.dtype.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype),
    is_view=True,
)
def reinterpret(site: Site, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.bits_as(dtype)

"""Turning the gradient that autograd hands to a backward graph into a tensor whose memory holds its values."""

from typing import Any

import torch

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.torch_internals import AsyncCollectiveTensor, has_storage, is_zero_tensor


def with_values_in_memory(tangent: Any) -> torch.Tensor:
    if type(tangent) is AsyncCollectiveTensor:
        tangent = tangent.trigger_wait()
    if tangent.layout != torch.strided:  # as from a sparse embedding
        return tangent.to_dense()
    if is_zero_tensor(tangent):  # as from `sgn`
        return torch.zeros(tangent.shape, dtype=tangent.dtype, device=tangent.device)
    if type(tangent).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not has_storage(tangent):
        kind = "batched by vmap" if type(tangent) is torch.Tensor else f"a {type(tangent).__name__}"
        raise MeshfuseError(
            f"the gradient of a compiled function's result is {kind}, which has no memory that a kernel could read. "
            "Make the forward call under `with meshfuse.disabled():`."
        )
    return tangent.resolve_conj().resolve_neg() if tangent.is_neg() or tangent.is_conj() else tangent

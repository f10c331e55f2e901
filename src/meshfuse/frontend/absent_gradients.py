"""Results that the loss does not use, such as the logits that a language model returns beside it.

Autograd would fill a tensor of zeros for each, and the backward would read it. We take None instead, and run a variant
of the backward that has those zeros as constants.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.convention import is_tangent

_WORTH_A_VARIANT = 4 << 20  # bytes


@dataclass(frozen=True)
class Tangent:
    position: int  # among the backward's arguments
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_large: bool

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def tangents_that_may_be_absent(backward: fx.GraphModule) -> list[Tangent]:
    """All of them or none, since autograd has one switch for all."""
    placeholders = enumerate(backward.graph.find_nodes(op="placeholder"))
    values: dict[int, Any] = {position: node.meta.get("val") for position, node in placeholders if is_tangent(node)}
    is_fixed = all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in values.values())
    if not is_fixed or len(values) < 2:
        return []
    tangents = [
        Tangent(position, tuple(x.shape), x.dtype, x.device, x.numel() * x.dtype.itemsize >= _WORTH_A_VARIANT)
        for position, x in values.items()
    ]
    return tangents if any(tangent.is_large for tangent in tangents) else []

"""What replaying a graph needs to know about its arguments and outputs."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx


@dataclass(frozen=True)
class ReplayPlan:
    device: torch.device
    tensors: tuple[int, ...]  # positions among the arguments, as are the next three
    static: frozenset[int]  # expected at the same address in every call
    resizable: tuple[int, ...]  # with a symbolic size or stride
    scalars: tuple[int, ...]
    results: int  # how many outputs reach the user; the rest are saved for backward


def plan_replay(module: fx.GraphModule, static: Iterable[int], results: int) -> ReplayPlan | None:
    """None if the graph does not touch a GPU."""
    device = _device(module)
    if device is None:
        return None
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, torch.Tensor)}
    return ReplayPlan(
        device=device,
        tensors=tuple(tensors),
        static=frozenset(static),
        resizable=tuple(position for position, tensor in tensors.items() if _is_resizable(tensor)),
        scalars=tuple(position for position in range(len(values)) if position not in tensors),
        results=results,
    )


def _device(module: fx.GraphModule) -> torch.device | None:
    values = (node.meta.get("val") for node in module.graph.nodes)
    return next((value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)


def _is_resizable(traced: torch.Tensor) -> bool:
    return not all(isinstance(extent, int) for extent in (*traced.shape, *traced.stride()))

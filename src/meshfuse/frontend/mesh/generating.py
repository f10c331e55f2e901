"""Hugging Face's `generate` on a mesh.

Its loop is Python, which every rank runs on plain tensors. Only the model's calls are sharded, and the cache that
passes from each to the next.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from meshfuse.frontend.mesh.distribute import from_first_rank
from meshfuse.frontend.mesh.meshes import sharding_error
from meshfuse.frontend.torch_internals import local_tensor


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """That of its parameters, if they are DTensors. Under `fully_shard` each rank generates by itself."""
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return None
    meshes = {parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)}
    if len(meshes) > 1:
        raise sharding_error(f"`generate` needs all of a model's parameters on one mesh, not on {len(meshes)}")
    return next(iter(meshes), None)


@contextlib.contextmanager
def ranks_in_step(mesh: DeviceMesh) -> Iterator[None]:
    """Within this, all ranks sample the first rank's tokens, and plain indices can reorder a sharded cache."""
    from torch.distributed.tensor.experimental import implicit_replication  # importing it is slow

    generator: Any = torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
    own = generator.get_rng_state()
    first = from_first_rank(own, mesh).cpu()
    generator.set_rng_state(first)
    try:
        with implicit_replication():
            yield
    finally:
        if not torch.equal(own, first):  # a rank with a seed of its own goes on with that
            generator.set_rng_state(own)


def with_plain_results(results: Any) -> Any:
    """What a model's call returned, with all but the cache's keys and values whole on every rank."""
    if isinstance(results, DTensor):
        return _whole(results)
    if isinstance(results, dict):
        for name, value in list(results.items()):
            results[name] = with_plain_results(value)
    elif type(results) in (tuple, list):
        return type(results)(map(with_plain_results, results))
    else:
        _unwrap_lengths(results)
    return results


def _unwrap_lengths(cache: Any) -> None:
    """The loop makes masks and positions from the length that a static cache keeps in a tensor."""
    for layer in getattr(cache, "layers", ()):
        for name, value in list(vars(layer).items()):
            if isinstance(value, DTensor) and value.dim() == 0:
                setattr(layer, name, _whole(value))


def _whole(x: DTensor) -> torch.Tensor:
    return local_tensor(x) if all(placement.is_replicate() for placement in x.placements) else x.full_tensor()

"""Keeping traced tensors out of the user's modules."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.torch_internals import is_traced, pytree


class Snapshot:
    """The attributes of some modules, from before a trace."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, list[dict[str, Any]]]] = {}

    def __contains__(self, identity: int) -> bool:
        return identity in self._modules

    def include(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if id(module) not in self._modules:
                self._modules[id(module)] = module, [dict(table) for table in _tables(module)]

    def restore(self, originals: Mapping[int, torch.Tensor]) -> MeshfuseError | None:
        """Undo each assignment of a traced tensor. `originals` maps the identity of a stand-in to the real tensor.

        Returns an error if a parameter or buffer was given a new tensor: that update would be lost.
        """
        error = None
        for module, saved_tables in self._modules.values():
            for table, saved in zip(_tables(module), saved_tables):
                for name, value in list(table.items()):
                    if value is saved.get(name) or not any(map(is_traced, pytree.tree_leaves(value))):
                        continue
                    if name not in saved:
                        del table[name]
                        continue
                    table[name] = saved[name]
                    if table is not vars(module) and originals.get(id(value)) is not saved[name]:
                        error = MeshfuseError(
                            f"{type(module).__name__} assigns a new tensor to `self.{name}`, which meshfuse.jit cannot "
                            f"repeat. Update it in place, as in `self.{name}.copy_(...)`, or use torch.compile."
                        )
        return error


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    state = vars(module)
    return [state, state["_parameters"], state["_buffers"]]

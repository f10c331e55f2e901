"""Random ops that take their seed as an argument, so that a backward can draw what its forward drew.

Each random op with a rule has such a twin. A twin exists only to be generated, and PyTorch cannot run it.
"""

from dataclasses import replace
from typing import Any

import torch

from meshfuse.frontend.aten import factories  # noqa: F401 - its rules are the ones that get twins
from meshfuse.frontend.aten.rules import RULES, Site
from meshfuse.graph.builder import Tensor

_library = torch.library.Library("meshfuse", "FRAGMENT")
_library.define("seeds(int count, Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
seeds = torch.ops.meshfuse.seeds.default

LOWEST_SEED, HIGHEST_SEED = -(2**63), 2**63 - 1


def draw_seeds(count: int, device: torch.device, generator: torch.Generator | None = None) -> torch.Tensor:
    """Draws as a compiled program does."""
    return torch.randint(LOWEST_SEED, HIGHEST_SEED, [count], device=device, generator=generator)


_library.impl("seeds", draw_seeds, "CompositeExplicitAutograd")


@torch.library.register_fake(seeds, lib=_library)
def _fake_seeds(count: int, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=torch.int64, device=device)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _define_twin(op: Any) -> Any:
    """It takes a tensor of seeds and the number of its own, and then the arguments of `op`."""
    rule, name = RULES[op], "seeded_" + op.__name__.replace(".", "_")
    _library.define(f"{name}(Tensor seeds, int number, {str(op._schema).partition('(')[2]}")
    twin = getattr(torch.ops.meshfuse, name).default

    def fake(drawn: torch.Tensor, number: int, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def lower(site: Site, drawn: Tensor, number: int, *args: Any, **kwargs: Any) -> Any:
        return rule.lower(replace(site, draw_seed=lambda device: drawn.view((), [number])), *args, **kwargs)

    torch.library.register_fake(twin, fake, lib=_library)
    RULES[twin] = replace(rule, lower=lower, applies=None)
    return twin


TWINS = {op: _define_twin(op) for op in list(RULES) if is_random(op)}

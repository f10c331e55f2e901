"""Makes a backward see the random numbers that its forward drew."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse.frontend.aten import seeded
from meshfuse.frontend.aten.choose import device_of, has_rule
from meshfuse.targets import generates_for

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def fix_draws(joint: fx.Graph) -> None:
    """In a checkpoint, a draw that we generate is made again from a saved seed. Any other is saved whole."""
    repeated: dict[torch.device, list[fx.Node]] = {}
    for node in joint.nodes:
        if not seeded.is_random(node.target):
            continue
        if node.meta.get("recompute") in _RECOMPUTED and has_rule(node) and generates_for(device_of(node)):
            repeated.setdefault(device_of(node), []).append(node)
        else:
            _never_repeat(node)
    for device, draws in repeated.items():
        _share_seeds(joint, device, draws)


def _never_repeat(draw: fx.Node) -> None:
    results = draw.users if isinstance(draw.meta["val"], tuple | list) else ()
    for node in (draw, *results):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _share_seeds(joint: fx.Graph, device: torch.device, draws: list[fx.Node]) -> None:
    with joint.inserting_before(draws[0]):
        seeds = joint.call_function(seeded.seeds, (len(draws), device))
    example = draws[0].meta["val"]
    with (example[0] if isinstance(example, tuple | list) else example).fake_mode:
        seeds.meta = draws[0].meta | {"val": seeded.seeds(*seeds.args)}
    _never_repeat(seeds)
    for number, draw in enumerate(draws):
        draw.target, draw.args = seeded.TWINS[draw.target], (seeds, number, *draw.args)  # type: ignore[index]

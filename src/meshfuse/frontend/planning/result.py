"""What `plan` returns."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from meshfuse.frontend.mesh.fully_sharded import FullyShard
from meshfuse.frontend.planning.problem import Posed
from meshfuse.frontend.torch_internals import pytree
from meshfuse.report.wording import size
from meshfuse.search.problem import FULLY_SHARDED
from meshfuse.search.solve import Solution

Placements = list[Placement | FullyShard]


class ModulePlan(Mapping[str, Placements]):
    """The placements of each parameter by its name, for `distribute`, with what is predicted of one step on a rank."""

    inputs: tuple[Any, ...]  # `args`, with a list of placements for each tensor and None for anything else
    seconds: float
    traffic: int  # the bytes of all collectives, as a report counts them
    memory: int  # the most bytes in use

    def __init__(self, module: nn.Module, args: Sequence[Any], posed: Posed, solution: Solution) -> None:
        self._mesh_shape, self._machine = posed.problem.mesh.shape, posed.problem.machine.name
        self.seconds, self.traffic, self.memory = solution.seconds, solution.forecast.traffic, solution.forecast.memory

        def placements(x: Any) -> Placements | None:
            return _placements(posed, solution, x) if isinstance(x, torch.Tensor) else None

        self.inputs = pytree.tree_map(placements, tuple(args))
        self._placements: dict[str, Placements] = {}
        alike: dict[int, list[str]] = defaultdict(list)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self._placements[glob.escape(name)] = _placements(posed, solution, parameter)
            alike[posed.variable_of[parameter]].append(glob.escape(name))
        self._rows = {label: self[names[0]] for names in alike.values() for label in _labels(names)}
        self._rows |= {f"args[{n}]": each for n, each in enumerate(self.inputs) if each is not None}

    def __getitem__(self, name: str) -> Placements:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __repr__(self) -> str:
        width = max(map(len, self._rows), default=0)
        return "\n".join(
            [
                f"Plan for a mesh of {' x '.join(map(str, self._mesh_shape))}",
                *(f"  {label:{width}}  {placements}" for label, placements in self._rows.items()),
                f"Predicted for one step on a rank, with {self._machine}",
                f"  time     {_duration(self.seconds)}",
                f"  traffic  {size(self.traffic)}",
                f"  memory   {size(self.memory)}",
            ]
        )


def _placements(posed: Posed, solution: Solution, x: torch.Tensor) -> Placements:
    number = posed.variable_of[x]
    choices = solution.candidate[number]
    dims = posed.problem.variables[number].stored_dims(choices, posed.problem.mesh)
    return [
        Replicate() if dim is None else FullyShard(dim) if choice is FULLY_SHARDED else Shard(dim)
        for choice, dim in zip(choices, dims)
    ]


def _labels(names: Sequence[str]) -> list[str]:
    """Names that differ only in the number of their layer are written as one, such as `layers.{0..31}.weight`."""
    if len(names) < 3 or len({name.count(".") for name in names}) > 1:
        return list(names)
    parts = []
    for column in zip(*(name.split(".") for name in names)):
        if len(set(column)) == 1:
            parts.append(column[0])
        elif all(part.isdigit() for part in column):
            step = int(column[1]) - int(column[0])
            parts.append(
                f"{{{column[0]}..{column[-1]}}}" if step == 1 else f"{{{column[0]},{column[1]}..{column[-1]}}}"
            )
        else:
            return list(names)
    return [".".join(parts)]


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"

"""States the search for a module's placements: its variables, and the traces that stand for the whole module."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshfuse.errors import InternalError, MeshfuseError
from meshfuse.frontend.mesh.meshes import ranks_of
from meshfuse.frontend.planning.capture import Captured, capture
from meshfuse.frontend.planning.stacks import Stack, find_stacks
from meshfuse.frontend.torch_internals import pytree
from meshfuse.graph.ops.collective import Team
from meshfuse.search.machine import machine_for
from meshfuse.search.problem import Problem, Trace, Variable
from meshfuse.sharding.joint import returned
from meshfuse.sharding.placement import Mesh

_MOST_REPEATS_TRACED = 4


@dataclass(frozen=True)
class Posed:
    problem: Problem
    variable_of: Mapping[torch.Tensor, int]  # of each parameter and each tensor in `args`


def pose(module: nn.Module, device_mesh: DeviceMesh, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Posed:
    mesh, stacks = _as_its_first_rank_sees_it(device_mesh), find_stacks(module)
    repeated: dict[torch.Tensor, Sequence[torch.Tensor]] = {
        copies[0]: copies for stack in stacks for copies in stack.parameters_by_place()
    }
    arguments = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    groups: list[Sequence[torch.Tensor]] = []
    variable_of: dict[torch.Tensor, int] = {}
    for x in (*module.parameters(), *arguments):
        if x not in variable_of:
            groups.append(repeated.get(x, [x]))
            variable_of |= dict.fromkeys(groups[-1], len(groups) - 1)

    traces = tuple(
        Trace(captured.sharded, {n: variable_of[x] for n, x in captured.inputs.items() if x in variable_of}, weight)
        for captured, weight in _weighted_captures(stacks, lambda: capture(module, args, kwargs, device_mesh, mesh))
    )
    backward = traces[0].sharded.joint.backward
    with_gradient = {traces[0].variables.get(position) for position in returned(backward.outputs if backward else ())}
    parameters, variables = set(module.parameters()), []
    for number, (x, *others) in enumerate(groups):
        is_trained = x in parameters and number in with_gradient
        variables.append(Variable(tuple(x.shape), x.dtype.itemsize, x in parameters, is_trained, 1 + len(others)))
    return Posed(Problem(mesh, machine_for(device_mesh.device_type), tuple(variables), traces), variable_of)


def _weighted_captures(stacks: Sequence[Stack], trace: Callable[[], Captured]) -> list[tuple[Captured, int]]:
    """A long stack is traced with two repeats and with one. Each further repeat adds their difference."""
    long = [stack for stack in stacks if stack.repeats > _MOST_REPEATS_TRACED]

    def with_one_repeat_of(shortest: Stack | None) -> Captured:
        with contextlib.ExitStack() as shortened:
            for stack in long:
                shortened.enter_context(stack.shortened(1 if stack is shortest else 2))
            return trace()

    if long:
        try:
            longest = with_one_repeat_of(None), 1 + sum(stack.repeats - 2 for stack in long)
            return [longest, *((with_one_repeat_of(stack), 2 - stack.repeats) for stack in long)]
        except InternalError:
            raise
        except MeshfuseError:
            pass  # the module may rely on its number of layers
    return [(trace(), 1)]


def _as_its_first_rank_sees_it(device_mesh: DeviceMesh) -> Mesh:
    """Every rank plans for that one. Nothing is sent, so the default group can stand for each team's."""
    mesh = Mesh(tuple(device_mesh.shape), ranks_of(device_mesh))
    first, world = mesh.ranks[0], dist.group.WORLD
    assert world is not None

    def team(ranks: tuple[int, ...]) -> Team:
        return Team(ranks, first, world.group_name, tuple(sorted(ranks)))

    whole_team = team(mesh.ranks) if len(mesh.ranks) == dist.get_world_size() else None
    return replace(mesh, teams=tuple(team(mesh.line(axis, first)) for axis in mesh.axes), whole_team=whole_team)

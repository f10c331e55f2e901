"""What a search must place, and the traces by which it judges each candidate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from meshfuse.pipeline import Sharded
from meshfuse.search.machine import Machine
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.sharding.propagate import propagate

_MOMENTS = 2  # that Adam keeps for each parameter, in the parameter's dtype


class Storage(Enum):
    FULLY_SHARDED = "fully sharded"


FULLY_SHARDED = Storage.FULLY_SHARDED

#: Along one axis of the mesh: sharded along a dim, fully sharded, or replicated.
Choice = int | Storage | None
Choices = tuple[Choice, ...]  # for each axis
Candidate = tuple[Choices, ...]  # for each variable


@dataclass(frozen=True)
class Variable:
    """An argument, a parameter, or the parameters that have one place in repeated layers. They are placed alike."""

    shape: tuple[int, ...]
    itemsize: int
    is_parameter: bool
    is_trained: bool = False
    copies: int = 1

    def stored_dims(self, choices: Choices, mesh: Mesh) -> list[int | None]:
        """Full sharding takes a dim that no other axis shards: the first that divides evenly, or else the longest."""
        ranks = math.prod(size for size, choice in zip(mesh.shape, choices) if choice is FULLY_SHARDED)
        free = [dim for dim in range(len(self.shape)) if dim not in choices]
        even = [dim for dim in free if self.shape[dim] % ranks == 0]
        dim = even[0] if even else max(free, key=self.shape.__getitem__, default=None)
        return [dim if isinstance(choice, Storage) else choice for choice in choices]

    def allows(self, choices: Choices, mesh: Mesh) -> bool:
        """Whether each of the choices divides it, into no more pieces than a dim has elements."""
        pieces = [1] * len(self.shape)
        for choice, dim, size in zip(choices, self.stored_dims(choices, mesh), mesh.shape):
            if choice is None:
                continue
            if dim is None or size == 1 or (choice is FULLY_SHARDED and not self.is_parameter):
                return False
            pieces[dim] *= size
        return all(count <= max(extent, 1) for count, extent in zip(pieces, self.shape))

    def stored(self, choices: Choices, mesh: Mesh) -> Sharding:
        return Sharding.of(mesh, self.stored_dims(choices, mesh), self.shape)

    def used(self, choices: Choices, mesh: Mesh) -> Sharding:
        return Sharding.of(mesh, [None if isinstance(each, Storage) else each for each in choices], self.shape)

    def local_bytes(self, choices: Choices, mesh: Mesh) -> int:
        """Of one copy on the first rank, whose piece is the largest."""
        extents = list(self.shape)
        for dim, size in zip(self.stored_dims(choices, mesh), mesh.shape):
            if dim is not None:
                extents[dim] = -(-extents[dim] // size)
        return math.prod(extents) * self.itemsize


@dataclass(frozen=True)
class Trace:
    """The module's forward and backward, perhaps with some of its repeated layers left out."""

    sharded: Sharded  # with every variable replicated
    variables: Mapping[int, int]  # the number of each input's variable, by the input's position
    weight: int = 1  # a total for the whole module is the sum of each trace's total times this

    @property
    def size(self) -> int:
        joint = self.sharded.joint
        return len(joint.forward.nodes) + (len(joint.backward.nodes) if joint.backward else 0)


@dataclass(frozen=True)
class State:
    """The bytes that a rank holds for the variables."""

    held: int  # all through a step: parameters, arguments and the optimizer's moments
    gradients: int
    in_optimizer: int  # the temporaries of its update

    @property
    def peak(self) -> int:
        return self.held + self.gradients + self.in_optimizer


@dataclass(frozen=True)
class Problem:
    mesh: Mesh  # with the teams of its first rank
    machine: Machine
    variables: tuple[Variable, ...]
    traces: tuple[Trace, ...]  # the first is the longest

    @property
    def replicated(self) -> Candidate:
        return ((None,) * len(self.mesh.shape),) * len(self.variables)

    def total(self, of_traces: Sequence[float]) -> float:
        """For the whole module, of a quantity to which each repeated layer adds the same."""
        return sum(trace.weight * amount for trace, amount in zip(self.traces, of_traces, strict=True))

    def propagated(self, trace: Trace, candidate: Candidate) -> Sharded:
        """What `jit` makes of a trace whose variables are placed so."""
        arguments, gathered = {}, {}
        for position, number in trace.variables.items():
            variable, choices = self.variables[number], candidate[number]
            arguments[position] = variable.stored(choices, self.mesh)
            if FULLY_SHARDED in choices:
                gathered[position] = variable.used(choices, self.mesh)
        constraints = replace(trace.sharded.constraints, arguments=arguments, gathered=gathered)
        return replace(trace.sharded, constraints=constraints, plan=propagate(trace.sharded.joint, constraints))

    def state(self, candidate: Candidate) -> State:
        sizes = [(each, each.local_bytes(choices, self.mesh)) for each, choices in zip(self.variables, candidate)]
        stored = sum(variable.copies * size for variable, size in sizes)
        gradients = sum(variable.copies * size for variable, size in sizes if variable.is_trained)
        largest = max((size for variable, size in sizes if variable.is_trained), default=0)
        # An update makes one temporary for all parameters at once, or two for one parameter after another.
        in_optimizer = gradients if self.machine.updates_all_at_once else 2 * largest
        return State(stored + _MOMENTS * gradients, gradients, in_optimizer)

"""The candidates of a search: all of them, those to start from, and the neighbours of each."""

import itertools
import math
from collections.abc import Iterator, Mapping

from meshfuse.search.links import Linked, linked_dims
from meshfuse.search.problem import FULLY_SHARDED, Candidate, Choice, Choices, Problem

Change = Mapping[int, Choice]  # along one axis: the new choice of some variables, by number


class Moves:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._variables, self._mesh = problem, problem.variables, problem.mesh
        self._axes = [axis for axis in problem.mesh.axes if problem.mesh.shape[axis] > 1]
        self._links = {axis: linked_dims(problem, axis) for axis in self._axes}
        self._allowed = [self._choices_of(number) for number in range(len(self._variables))]
        self._largest_first = sorted(range(len(self._variables)), key=self._bytes, reverse=True)

    @property
    def count(self) -> int:
        return math.prod(map(len, self._allowed))

    def all(self) -> Iterator[Candidate]:
        return itertools.product(*self._allowed)

    def starts(self) -> list[Candidate]:
        """Each axis divides the batch, the batch and the storage of the weights, or the work on each weight."""
        candidates = [self._problem.replicated]
        for axis in self._axes:
            batch = self._batch(axis)
            stored = {number: FULLY_SHARDED for number, each in enumerate(self._variables) if each.is_parameter}
            changes: list[Change] = [batch, {**batch, **stored}, self._tensor_parallel(axis)]
            candidates = [self.changed(each, axis, change) for each in candidates for change in changes]
        return list(dict.fromkeys([*candidates, self._problem.replicated]))

    def neighbours(self, candidate: Candidate) -> Iterator[tuple[int, Change]]:
        """Changes along an axis. Those that are likely to matter most come first."""
        for number in self._largest_first:
            for axis in self._axes:
                if not isinstance(choice := candidate[number][axis], int):
                    yield axis, {number: None if choice else FULLY_SHARDED}
        links = [(axis, linked) for axis in self._axes for linked in self._links[axis]]
        for axis, linked in sorted(links, key=lambda each: -sum(self._bytes(number) for number, _ in each[1].dims)):
            if all(candidate[number][axis] == dim for number, dim in linked.dims):
                yield axis, {number: None for number, _ in linked.dims}
                yield axis, {number: FULLY_SHARDED for number, _ in linked.dims}
            else:
                yield axis, dict(linked.dims)
        for number in self._largest_first:
            for axis, choice in itertools.product(self._axes, self._choices_along_an_axis(number)):
                yield axis, {number: choice}

    def changed(self, candidate: Candidate, axis: int, change: Change) -> Candidate:
        """A variable that does not allow its new choice is replicated along that axis."""
        changed = list(candidate)
        for number, choice in change.items():
            before, after = candidate[number][:axis], candidate[number][axis + 1 :]
            # A vector has one dim, so to shard it along one axis may be to give up storing it along another.
            unstored = tuple(None if each is FULLY_SHARDED else each for each in (*before, choice, *after))
            options = [(*before, choice, *after), *[unstored] * isinstance(choice, int), (*before, None, *after)]
            changed[number] = next((each for each in options if each in self._allowed[number]), candidate[number])
        return tuple(changed)

    def _batch(self, axis: int) -> Change:
        """The first dim of each argument that can be sharded with no parameter, and the dims that go with it."""
        links = [linked for linked in self._links[axis] if not self._matrices(linked)]
        return self._without_conflicts([linked for linked in links if not self._has_only_parameters(linked)])

    def _tensor_parallel(self, axis: int) -> Change:
        """Dims that begin at one weight and end at another come first, and of those the most local."""
        links = [linked for linked in self._links[axis] if self._matrices(linked) and self._has_only_parameters(linked)]
        return self._without_conflicts(sorted(links, key=lambda linked: (self._matrices(linked) < 2, linked.reach)))

    def _without_conflicts(self, links: list[Linked]) -> Change:
        change: dict[int, Choice] = {}
        for linked in links:
            if not any(number in change for number, _ in linked.dims):
                change.update(linked.dims)
        return change

    def _has_only_parameters(self, linked: Linked) -> bool:
        return all(self._variables[number].is_parameter for number, _ in linked.dims)

    def _matrices(self, linked: Linked) -> int:
        variables = (self._variables[number] for number, _ in linked.dims)
        return sum(variable.is_parameter and len(variable.shape) > 1 for variable in variables)

    def _bytes(self, number: int) -> int:
        variable = self._variables[number]
        return math.prod(variable.shape) * variable.itemsize * variable.copies

    def _choices_along_an_axis(self, number: int) -> list[Choice]:
        return [None, *range(len(self._variables[number].shape)), FULLY_SHARDED]

    def _choices_of(self, number: int) -> list[Choices]:
        combined = itertools.product(self._choices_along_an_axis(number), repeat=len(self._mesh.shape))
        return [choices for choices in combined if self._variables[number].allows(choices, self._mesh)]

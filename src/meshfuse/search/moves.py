"""The candidates of a search: all of them, those to start from, and the neighbours of each."""

import itertools
import math
from collections.abc import Iterator, Mapping

from meshfuse.search.links import Linked, expert_dims, linked_dims
from meshfuse.search.problem import FULLY_SHARDED, Candidate, Choice, Choices, Problem

Change = Mapping[int, Choice]  # along one axis: the new choice of some variables, by number


class Moves:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._variables, self._mesh = problem, problem.variables, problem.mesh
        self._axes = [axis for axis in problem.mesh.axes if problem.mesh.shape[axis] > 1]
        self._links = {axis: linked_dims(problem, axis) for axis in self._axes}
        self._allowed = [self._choices_of(number) for number in range(len(self._variables))]
        self._experts = expert_dims(problem)

    @property
    def count(self) -> int:
        return math.prod(map(len, self._allowed))

    def all(self) -> Iterator[Candidate]:
        return itertools.product(*self._allowed)

    def starts(self) -> list[Candidate]:
        """Each axis divides the data, or the data and the storage of the weights, or the work on each weight."""
        stored = {number: FULLY_SHARDED for number, each in enumerate(self._variables) if each.is_parameter}
        experts = dict(self._experts.dims)

        def roles(candidate: Candidate, axis: int) -> list[Change]:
            data = self._data_parallel(candidate, axis)
            return [data, {**data, **stored}, {**data, **experts}, *self._tensor_parallel(axis)]

        candidates = [self._problem.replicated]
        for axis in self._axes:
            changed = (self.changed(each, axis, change) for each in candidates for change in roles(each, axis))
            candidates = list(dict.fromkeys(changed))
        return list(dict.fromkeys([*candidates, self._problem.replicated]))

    def neighbours(self, candidate: Candidate) -> list[tuple[int, Change]]:
        """Changes along an axis. Those that are likely to matter most come first."""
        likely: list[tuple[int, Change]] = []
        unlikely: list[tuple[int, Change]] = []
        for axis in self._axes:
            along = [choices[axis] for choices in candidate]
            divides_data = any(x is not None and not each.is_parameter for x, each in zip(along, self._variables))
            for linked in (*self._links[axis], self._experts):
                if all(along[number] == dim for number, dim in linked.dims):
                    likely += [(axis, {number: x for number, _ in linked.dims}) for x in (None, FULLY_SHARDED)]
                elif divides_data and self._matrices(linked):
                    unlikely.append((axis, dict(linked.dims)))
                else:
                    likely.append((axis, dict(linked.dims)))
            for number, choice in enumerate(along):
                if not isinstance(choice, int):
                    likely.append((axis, {number: None if choice else FULLY_SHARDED}))
                unlikely += [(axis, {number: other}) for other in self._choices_along_an_axis(number)]
        return sorted(likely, key=self._importance, reverse=True) + sorted(unlikely, key=self._importance, reverse=True)

    def changed(self, candidate: Candidate, axis: int, change: Change) -> Candidate:
        """A variable that does not allow its new choice is replicated along that axis."""
        changed = list(candidate)
        for number, choice in change.items():
            before, after = candidate[number][:axis], candidate[number][axis + 1 :]
            options = [(*before, choice, *after)]
            if isinstance(choice, int):  # a vector that is sharded has no dim left for full sharding
                options.append(tuple(None if each is FULLY_SHARDED else each for each in options[0]))
            options.append((*before, None, *after))
            changed[number] = next((each for each in options if each in self._allowed[number]), candidate[number])
        return tuple(changed)

    def _importance(self, move: tuple[int, Change]) -> tuple[bool, int]:
        """An argument is small, but all the activations follow it."""
        _, change = move
        return any(not self._variables[number].is_parameter for number in change), sum(map(self._bytes, change))

    def _data_parallel(self, candidate: Candidate, axis: int) -> Change:
        """Of each argument, the first dim that is long enough: its batch, or else its sequence."""

        def is_allowed(linked: Linked) -> bool:
            changed = self.changed(candidate, axis, dict(linked.dims))
            return all(changed[number][axis] == dim for number, dim in linked.dims)

        links = [each for each in self._links[axis] if not self._has_only_parameters(each) and is_allowed(each)]
        return self._without_conflicts([linked for linked in links if not self._matrices(linked)])

    def _tensor_parallel(self, axis: int) -> list[Change]:
        """With whole arguments, and with their features cut as the first weight's are.

        Dims that begin at one weight and end at another come first, and of those the most local.
        """
        links = [linked for linked in self._links[axis] if self._matrices(linked)]
        links.sort(key=lambda linked: (self._matrices(linked) < 2, linked.reach))
        inner = [linked for linked in links if self._has_only_parameters(linked)]
        features = [linked for linked in links if not self._has_only_parameters(linked)]
        return [self._without_conflicts(inner), self._without_conflicts(features + inner)]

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

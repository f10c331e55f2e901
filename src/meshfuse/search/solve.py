"""Finds the fastest candidate that fits in memory: by trying all where they are few, and else by descent.

Its effort is counted in nodes of graphs and never in seconds, so every rank stops at the same candidate.
"""

import math
from dataclasses import dataclass

from meshfuse.errors import ShardingError
from meshfuse.search.estimate import Estimate, Estimator
from meshfuse.search.forecast import Forecast, forecast
from meshfuse.search.moves import Moves
from meshfuse.search.problem import FULLY_SHARDED, Candidate, Problem

_NODES_TO_ENUMERATE = 30_000  # summed over all candidates
_NODES_TO_DESCEND = 40_000
_FEWEST_ESTIMATES = 16  # of a descent, however large the graphs are
_DESCENTS = 6  # each from another start
_NODES_TO_FORECAST = 4_000
_FEWEST_FORECASTS = 3


@dataclass(frozen=True)
class Solution:
    candidate: Candidate
    seconds: float
    forecast: Forecast


def solve(problem: Problem, memory: float = math.inf) -> Solution:
    """If nothing is found that fits, the result is the candidate that needs the least memory."""
    search = _Search(problem)
    if search.moves.count * search.size <= _NODES_TO_ENUMERATE:
        return search.by_enumeration(memory)
    solution = search.by_descent(memory)
    if solution.forecast.memory <= memory:
        return solution
    # This one does not depend on the limit, so whoever asks again for the memory that it needs will get a plan.
    return search.by_descent(0)


def _slowness(candidate: Candidate, estimate: Estimate) -> tuple[float, ...]:
    """A tie in time goes to plain sharding, and then to less memory."""
    return estimate.seconds, sum(choices.count(FULLY_SHARDED) for choices in candidate), estimate.rough_memory


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.moves, self.estimator = problem, Moves(problem), Estimator(problem)
        self.size = sum(trace.size for trace in problem.traces)
        self.estimates: dict[Candidate, Estimate | None] = {}
        self.forecasts: dict[Candidate, Forecast] = {}

    def estimate(self, candidate: Candidate) -> Estimate | None:
        """None if it cannot run, as when an op with no sharding rule would write to a sharded tensor."""
        if candidate not in self.estimates:
            try:
                self.estimates[candidate] = self.estimator.estimate(candidate)
            except ShardingError:
                self.estimates[candidate] = None
        return self.estimates[candidate]

    def solution(self, candidate: Candidate) -> Solution:
        estimate = self.estimate(candidate)
        assert estimate is not None
        if candidate not in self.forecasts:
            self.forecasts[candidate] = forecast(self.problem, candidate)
        return Solution(candidate, estimate.seconds, self.forecasts[candidate])

    def by_enumeration(self, memory: float) -> Solution:
        slowness = {each: _slowness(each, estimate) for each in self.moves.all() if (estimate := self.estimate(each))}
        at_least = {candidate: self.problem.state(candidate).peak for candidate in slowness}
        for candidate in sorted(slowness, key=slowness.__getitem__):
            if at_least[candidate] <= memory and self.solution(candidate).forecast.memory <= memory:
                return self.solution(candidate)
        smallest, *others = sorted(slowness, key=at_least.__getitem__)
        best = self.solution(smallest)
        for candidate in others:
            if at_least[candidate] < best.forecast.memory:
                best = min(best, self.solution(candidate), key=lambda solution: solution.forecast.memory)
        return best

    def by_descent(self, memory: float) -> Solution:
        return _Descent(self, memory).run()


class _Descent:
    """Goes by rough memory, which the latest forecast corrects. Only a candidate with a forecast can be the result."""

    def __init__(self, search: _Search, memory: float) -> None:
        self.search, self.moves, self.memory = search, search.moves, memory
        self.tried: dict[Candidate, Estimate] = {}
        self.confirmed: dict[Candidate, Solution] = {}
        self.correction = 0

    def run(self) -> Solution:
        starts = [start for start in self.moves.starts() if self._try(start)]
        estimates = max(_NODES_TO_DESCEND // self.search.size, len(self.tried) + _FEWEST_ESTIMATES)
        forecasts = max(_NODES_TO_FORECAST // self.search.size, _FEWEST_FORECASTS)
        if 0 < self.memory < math.inf:
            self._confirm(min(starts, key=self._badness))
        for start in sorted(starts, key=self._badness)[:_DESCENTS]:
            self._descend(start, estimates)
        while len(self.confirmed) < forecasts and (best := min(self.tried, key=self._badness)) not in self.confirmed:
            self._confirm(best)
            self._descend(min(self.tried, key=self._badness), estimates)
        return self.confirmed[min(self.confirmed, key=self._badness)]

    def _descend(self, candidate: Candidate, most_estimates: int) -> None:
        """Takes each change that helps, until none does."""
        previous = None
        while candidate != previous:
            previous = candidate
            for axis, change in self.moves.neighbours(previous):
                neighbour = self.moves.changed(candidate, axis, change)
                if len(self.tried) >= most_estimates:
                    return
                if self._try(neighbour) and self._badness(neighbour) < self._badness(candidate):
                    candidate = neighbour

    def _try(self, candidate: Candidate) -> bool:
        if estimate := self.search.estimate(candidate):
            self.tried[candidate] = estimate
        return estimate is not None

    def _confirm(self, candidate: Candidate) -> None:
        self.confirmed[candidate] = solution = self.search.solution(candidate)
        self.correction = solution.forecast.memory - self.tried[candidate].rough_memory

    def _badness(self, candidate: Candidate) -> tuple[float, ...]:
        """The bytes by which it exceeds the limit come first."""
        estimate, solution = self.tried[candidate], self.confirmed.get(candidate)
        needed = solution.forecast.memory if solution else estimate.rough_memory + self.correction
        return max(needed - self.memory, 0), *_slowness(candidate, estimate)

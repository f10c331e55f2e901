"""Decides by timing which of some launches is the fastest. The first is the best guess, and keeps a close race."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshfuse.targets.target import Timer, Times

_HEAT_ROUNDS = 3
_FINAL_ROUNDS = 9  # of which a winner may lose one, as an equally fast launch does in one final of fifty
_SHORT_FINAL_ROUNDS = 5  # of which it may lose none
_SLOW = 5e-3  # seconds; such launches get one heat and a short final
_FINALISTS = 2  # besides the guess
_HOPELESS = 2.0  # times the fastest so far; such a launch is not timed again
_LEAST_GAIN = 0.02  # a smaller one may be due to where the scratch data happens to lie
_MOST_LOSS = 0.01  # in any one state of the cache

Launch = Callable[[], None]


@dataclass(frozen=True)
class Result:
    winner: int
    times: list[Times]  # the medians of each launch


def race(launches: Sequence[Launch], timer: Timer) -> Result:
    """Launches take turns, so that a change in the machine's speed falls on all alike."""
    samples: dict[int, list[Times]] = {number: [] for number in range(len(launches))}

    def run_round(numbers: Sequence[int]) -> None:
        for number in numbers:
            samples[number].append(timer(launches[number]))

    def total(number: int) -> float:
        return sum(_medians(samples[number]))

    for launch in launches:
        launch()  # which loads its code
    rivals = list(range(1, len(launches)))
    for _ in range(_HEAT_ROUNDS):
        run_round([0, *rivals])
        rivals = [number for number in rivals if total(number) < _HOPELESS * min(map(total, samples))]
        if total(0) > _SLOW:
            break

    # The fastest of many is partly the luckiest, so the final starts afresh.
    finalists = sorted((number for number in rivals if total(number) < total(0)), key=total)[:_FINALISTS]
    if finalists:
        field, rounds = [0, *finalists], _SHORT_FINAL_ROUNDS if total(0) > _SLOW else _FINAL_ROUNDS
        samples.update({number: [] for number in field})
        for turn in range(rounds):
            run_round(field[::-1] if turn % 2 else field)
    winners = [number for number in finalists if _beats(samples[number], samples[0])]
    return Result(min(winners, key=total, default=0), [_medians(each) for each in samples.values()])


def _medians(samples: Sequence[Times]) -> Times:
    return tuple(map(statistics.median, zip(*samples)))


def _beats(rival: Sequence[Times], guess: Sequence[Times]) -> bool:
    """Whether it wins nearly every round, by enough, and is slower in no state of the cache."""
    lost_rounds = sum(sum(ours) >= sum(theirs) for ours, theirs in zip(rival, guess))
    ours, theirs = _medians(rival), _medians(guess)
    is_never_slower = all(own <= other * (1 + _MOST_LOSS) for own, other in zip(ours, theirs))
    is_steady = lost_rounds <= len(rival) // _FINAL_ROUNDS
    return is_steady and sum(ours) < sum(theirs) * (1 - _LEAST_GAIN) and is_never_slower

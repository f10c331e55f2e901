"""A kernel's launchers, with the plans that won a measurement in place of the best guesses."""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from meshfuse.graph.symbolic import power_of_two
from meshfuse.kernel.attention import as_attention
from meshfuse.kernel.ir import Launchable
from meshfuse.kernel.scalars import Buffer
from meshfuse.support import torch_runtime
from meshfuse.support.concurrency import fork_safe_lock
from meshfuse.support.log import logger
from meshfuse.targets import background, planning
from meshfuse.targets.background import Job
from meshfuse.targets.launch import Launchers, scratch_offsets
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import Source, Target, Variant
from meshfuse.targets.tuning.findings import log_findings
from meshfuse.targets.tuning.race import race
from meshfuse.targets.tuning.scratch import ScratchData, without_checks
from meshfuse.targets.tuning.winners import Record, Winner, is_in_a_job

_MOST_LARGE_PRODUCTS = 4  # candidates; they come ranked, and each takes long to compile
_REMEMBERED_LISTS = 4
_ALIGNED = frozenset[Buffer]()
_one_race_at_a_time = fork_safe_lock()


class MeasuredLaunchers(Launchers):
    """Sizes that have the same best guess, and round up to the same powers of two, share one measurement."""

    def __init__(self, name: str, kernel: Launchable, target: Target, settled: frozenset[Buffer] = frozenset()) -> None:
        super().__init__(name, kernel, target, settled)
        self._winners: dict[Record, Winner] = {}
        self._source_of = functools.cache(functools.partial(target.emit, name))
        self._listed = functools.lru_cache(_REMEMBERED_LISTS)(lambda sizes, _machine: list(self._candidates(sizes)))

    @property
    def schedule(self) -> str:
        measured = self._winner(self.traced_sizes, self._guess(self.traced_sizes)[0]).measured
        return super().schedule + (f", the fastest of {measured} measured" if measured else "")

    def prepare(self) -> Job[Any]:
        """Starts to compile the candidates. The job times them, on the thread that asks for its result."""
        sizes = self.traced_sizes
        entrants = [] if self._record(sizes, self._guess(sizes)[0]).exists else self._entrants(sizes)
        if not entrants:
            return super().prepare()
        for variant, _ in entrants:
            self.build(variant)
        return Job(lambda: self.build(self.typical).result())

    def _emit(self, variant: Variant) -> Source:
        return self._source_of(variant)

    def _guess(self, sizes: tuple[int, ...]) -> tuple[Variant, Plan]:
        return super()._plan(sizes, _ALIGNED)

    def _plan(self, sizes: tuple[int, ...], misaligned: frozenset[Buffer]) -> tuple[Variant, Plan]:
        if misaligned:  # what was measured does not apply
            return super()._plan(sizes, misaligned)
        guess = self._guess(sizes)
        winner = self._winner(sizes, guess[0])
        if not winner.schedules:
            return guess
        alike = (each for each in self._candidates(sizes) if _schedules(each[0]) == winner.schedules)
        return next(itertools.islice(alike, winner.repeat, None), guess)

    def _winner(self, sizes: tuple[int, ...], guess: Variant) -> Winner:
        record = self._record(sizes, guess)
        if record not in self._winners:
            self._winners.setdefault(record, record.winner(lambda: self._measure(sizes)))
        return self._winners[record]

    def _record(self, sizes: tuple[int, ...], guess: Variant) -> Record:
        """In a job, kernels that add up in the same order by default share a record, and so still do.

        One rank's kernel may differ from another's, as by an offset, and yet compute a replicated value.
        """
        parts, extents = self.kernel.parts, self._extents(sizes)
        is_for_all_ranks = is_in_a_job() and any(part.reduced or part.inner_axes for part in parts)
        machine = self.target.stopwatch().machine
        facts: list[Any] = [machine, is_for_all_ranks]
        if is_for_all_ranks:
            facts += sorted(str(reduction.combiner) for part in parts for reduction in part.reductions)
        else:
            facts += [self._emit(guess).prelude, self._emit(guess).text]
        if sizes:
            facts += [*map(power_of_two, extents), _schedules(guess)]
        else:
            facts += [*extents, *(_schedules(variant) for variant, _ in self._listed(sizes, machine))]
        return Record(hashlib.sha256(repr(facts).encode()).hexdigest(), is_for_all_ranks)

    def _extents(self, sizes: tuple[int, ...]) -> list[int]:
        plan = Plan({symbol.name: size for symbol, size in zip(self.kernel.symbols, sizes)})
        return [plan.size(axis.extent) for part in self.kernel.parts for axis in (*part.axes, *part.inner_axes)]

    def _candidates(self, sizes: tuple[int, ...]) -> Iterator[tuple[Variant, Plan]]:
        """The first few, from the best guess on. The parts of a group all take the same step away from theirs."""
        parts, start = self._specialized(sizes, _ALIGNED)
        is_large_product = any(part.contractions for part in parts)
        most = _MOST_LARGE_PRODUCTS if is_large_product else self.target.stopwatch().most_candidates
        if self._is_empty(sizes):
            plans = iter([self._guess(sizes)[1]])
        elif len(parts) == 1 and (attention := as_attention(parts[0])):
            # Its other plans read the hidden tokens too, of which there may be far more than in made-up data.
            plans = self.target.planner().attention(attention, start)
        elif len(parts) == 1:
            plans = self.target.planner().candidates(parts[0], start)
        else:
            choices = (functools.partial(_of_the_guessed_kind, number) for number in range(most))
            plans = (self._plan_by(choose, sizes, _ALIGNED)[1] for choose in choices)
        return ((self._variant(parts, plan), plan) for plan in itertools.islice(planning.distinct(plans), most))

    def _entrants(self, sizes: tuple[int, ...]) -> list[tuple[Variant, Plan]]:
        """The candidates as they are timed, or none if timing would decide nothing."""
        candidates = self._listed(sizes, self.target.stopwatch().machine)
        if len(candidates) == 1 or not ScratchData(self.kernel, sizes).is_meaningful:
            return []
        return [(without_checks(variant), plan) for variant, plan in candidates]

    def _measure(self, sizes: tuple[int, ...]) -> Winner:
        entrants = self._entrants(sizes)
        if not entrants:
            return Winner()
        data, stopwatch = ScratchData(self.kernel, sizes), self.target.stopwatch()
        own_scratch = max(scratch_offsets(variant, [plan])[-1] for variant, plan in entrants)
        if obstacle := stopwatch.obstacle(data.nbytes + own_scratch):
            logger.info("%s keeps its best guess, unmeasured: %s", self.name, obstacle)
            return Winner()
        for variant, _ in entrants:
            self.build(variant)
        background.wait_until_idle()  # compiling would disturb the clock
        launchers = list(itertools.starmap(self._launcher_of, entrants))
        with (
            _one_race_at_a_time,
            torch_runtime.without_dispatch_modes(),  # this may be in the middle of a trace
            torch_runtime.without_function_modes(),
            stopwatch.timing(data.nbytes) as timer,
        ):
            arguments, _owners = data.make(self.target)
            result = race([functools.partial(launch, *arguments) for launch in launchers], timer)
        log_findings(self.name, self.kernel, self._extents(sizes), [plan for _, plan in entrants], result)
        if result.winner == 0:
            return Winner(measured=len(entrants))
        *earlier, schedules = (_schedules(variant) for variant, _ in entrants[: result.winner + 1])
        return Winner(schedules, earlier.count(schedules), len(entrants))


def _schedules(variant: Variant) -> str:
    return repr([schedule for _, schedule in variant.launches])


def _of_the_guessed_kind(number: int, plans: Iterator[Plan]) -> Plan:
    """The plan with that number among them, or else the last. Other kinds could not share a group's launch."""

    def kinds(plan: Plan) -> list[type]:
        return [type(schedule) for _, schedule in plan.launches]

    guess = next(plans)
    alike = itertools.chain([guess], (plan for plan in plans if kinds(plan) == kinds(guess)))
    return list(itertools.islice(planning.distinct(alike), number + 1))[-1]

"""From a kernel to a Python function that launches it."""

import contextlib
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from meshfuse.graph.symbolic import Symbol
from meshfuse.kernel.ir import Kernel, Launchable
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.specialize import LARGEST_FACTOR, largest_index, specialize, useful_factors
from meshfuse.kernel.verify import verify
from meshfuse.support.concurrency import cached_property
from meshfuse.targets import planning
from meshfuse.targets.background import Job
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import Source, Target, Variant

Launcher = Callable[..., None]

_MAX_REMEMBERED_SIZES = 128
_SCRATCH_ALIGNMENT = 256
_INT32_LIMIT = 2**31 - 2**24  # the last block of a grid may run a little past the end


def _reraise(error: Exception) -> None:
    raise error


def _do_nothing(*arguments: Any) -> None:
    pass


def field_codes(variant: Variant) -> str:
    """How `struct` packs the variant's buffers."""
    return "".join("Q" if not b.by_value else "d" if b.dtype.is_floating_point else "q" for b in variant.all_buffers)


def scratch_offsets(variant: Variant, plans: Sequence[Plan]) -> list[int]:
    """Where each scratch buffer of each plan starts in one allocation, and then its size."""
    lengths = (plan.size(count) * buffer.dtype.itemsize for plan in plans for buffer, count in variant.scratch)
    return list(itertools.accumulate((length + -length % _SCRATCH_ALIGNMENT for length in lengths), initial=0))


class Launchers(dict[tuple[int, ...], Launcher]):
    """A kernel's launchers, by the values of its symbols. Each takes the addresses of the kernel's buffers."""

    def __init__(self, name: str, kernel: Launchable, target: Target, settled: frozenset[Buffer] = frozenset()) -> None:
        super().__init__()
        self.name, self.kernel, self.target, self.settled = name, kernel, target, settled
        self.members: Sequence[tuple[int, ...]] = ()  # see `BatchLaunchers`
        self.on_bug: Callable[[Exception], None] = _reraise
        self.variants: dict[Variant, Job[tuple[Source, Any]]] = {}

    def __missing__(self, sizes: tuple[int, ...]) -> Launcher:
        if len(self) >= _MAX_REMEMBERED_SIZES:
            self.clear()
        follows_threads = self.target.plans_for_threads and any(part.reduced for part in self.kernel.parts)
        self[sizes] = launcher = self._following_threads(sizes) if follows_threads else self._for_sizes(sizes)
        return launcher

    def _following_threads(self, sizes: tuple[int, ...]) -> Launcher:
        """Plans again when the number of threads changes, so that a sum's order does not depend on an earlier call."""
        for_threads, threads = functools.cache(lambda _: self._for_sizes(sizes)), torch.get_num_threads
        return lambda *addresses: for_threads(threads())(*addresses)

    def _for_sizes(self, sizes: tuple[int, ...]) -> Launcher:
        return self._checking_alignment(sizes)

    @property
    def traced_sizes(self) -> tuple[int, ...]:
        return tuple(symbol.hint for symbol in self.kernel.symbols)

    @cached_property
    def typical(self) -> Variant:
        """The variant for the sizes that were traced."""
        return self._plan(self.traced_sizes, frozenset())[0]

    @cached_property
    def _checked_buffers(self) -> set[Buffer]:
        """Those whose alignment a launch checks. Any other counts as misaligned."""
        return set().union(*map(self.target.buffers_to_align, self.kernel.parts))

    @property
    def schedule(self) -> str:
        joint = ", beside " if self.typical.is_side_by_side else ", then "
        return joint.join(str(schedule) for _, schedule in self.typical.launches)

    @property
    def source(self) -> Source:
        """Of the typical variant."""
        job = self.variants.get(self.typical)
        return job.result()[0] if job else self._emit(self.typical)

    def prepare(self) -> Job[Any]:
        """Starts what the first launch will need."""
        return self.build(self.typical)

    def build(self, variant: Variant) -> Job[tuple[Source, Any]]:
        job = Job(functools.partial(self._build, variant))
        if self.variants.setdefault(variant, job) is job:
            job.start()
        return self.variants[variant]

    def _build(self, variant: Variant) -> tuple[Source, Any]:
        for kernel, _ in variant.launches:
            verify(kernel)
        source = self._emit(variant)
        return source, self.target.build(source)

    def _emit(self, variant: Variant) -> Source:
        return self.target.emit(self.name, variant)

    def _plan(self, sizes: tuple[int, ...], misaligned: frozenset[Buffer]) -> tuple[Variant, Plan]:
        return self._plan_by(planning.choose, sizes, misaligned)

    def _plan_by(
        self, choose: Callable[[Iterator[Plan]], Plan], sizes: tuple[int, ...], misaligned: frozenset[Buffer]
    ) -> tuple[Variant, Plan]:
        parts, plan = self._specialized(sizes, misaligned)
        work = [max(plan.extent(part.axes), 1) for part in parts]
        for part, own_work in zip(parts, work):
            plan = choose(self.target.planner(own_work / sum(work)).candidates(part, plan))
        return self._variant(parts, plan), plan

    def _specialized(self, sizes: tuple[int, ...], misaligned: frozenset[Buffer]) -> tuple[list[Kernel], Plan]:
        """The kernel's parts as they are for these sizes, and a plan that has no launch yet."""
        kernel, factors = self.kernel, self._factors(sizes)
        values = {symbol.name: size // factors[symbol] for symbol, size in zip(kernel.symbols, sizes)}
        parts = [specialize(part, tuple(map(factors.__getitem__, part.symbols))) for part in kernel.parts]
        return parts, Plan(values, misaligned=misaligned)

    def _variant(self, parts: Sequence[Kernel], plan: Plan) -> Variant:
        largest = max(largest_index(part, plan.values) for part in parts)
        return Variant(
            plan.launches,
            tuple(self.kernel.buffers),
            plan.scratch,
            tuple(plan.values),
            index_dtype=torch.int32 if largest < _INT32_LIMIT else torch.int64,
            misaligned=plan.misaligned | (frozenset(self.kernel.buffers) - self._checked_buffers),
            settled=self.settled,
            is_side_by_side=len(plan.launches) == len(parts) > 1,
        )

    def _factors(self, sizes: tuple[int, ...]) -> dict[Symbol, int]:
        """For each symbol, the power of two that the kernel is told it is a multiple of."""
        possible = {s: math.gcd(size, LARGEST_FACTOR) if size else 1 for s, size in zip(self.kernel.symbols, sizes)}
        factors = dict.fromkeys(possible, 1)
        for part in (part for part in self.kernel.parts if part.symbols):
            useful = useful_factors(part, tuple(map(possible.__getitem__, part.symbols)), self.target.lanes(part))
            factors |= {symbol: max(factor, factors[symbol]) for symbol, factor in zip(part.symbols, useful)}
        return factors

    def _checking_alignment(self, sizes: tuple[int, ...]) -> Launcher:
        buffers, low_bits = self.kernel.buffers, self.target.alignment - 1
        checked = [buffer in self._checked_buffers for buffer in buffers]
        variants = functools.cache(functools.partial(self._launcher, sizes))
        aligned = variants(frozenset())
        reduce, either, compress = functools.reduce, operator.or_, itertools.compress

        def launch(*addresses: Any) -> None:
            if not reduce(either, compress(addresses, checked)) & low_bits:
                return aligned(*addresses)
            pairs = compress(zip(buffers, addresses), checked)
            return variants(frozenset(buffer for buffer, address in pairs if address & low_bits))(*addresses)

        return launch if any(checked) else aligned

    def _launcher(self, sizes: tuple[int, ...], misaligned: frozenset[Buffer]) -> Launcher:
        with self._reporting_bugs():
            return _do_nothing if self._is_empty(sizes) else self._launcher_of(*self._plan(sizes, misaligned))

    def _launcher_of(self, variant: Variant, plan: Plan) -> Launcher:
        source, built = self.build(variant).result()
        run = self.target.launcher(built, source, plan)
        pack = struct.Struct(field_codes(variant)).pack
        packed_sizes = struct.pack(f"{len(plan.values)}q", *plan.values.values())
        if not variant.scratch:
            return lambda *addresses: run(pack(*addresses) + packed_sizes)
        *offsets, total = scratch_offsets(variant, [plan])
        allocate = self.target.allocate

        def launch_with_scratch(*addresses: Any) -> None:
            scratch = allocate(total)
            start = scratch.data_ptr()
            run(pack(*addresses, *[start + offset for offset in offsets]) + packed_sizes)

        return launch_with_scratch

    @contextlib.contextmanager
    def _reporting_bugs(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.on_bug(error)
            raise

    def _is_empty(self, sizes: tuple[int, ...]) -> bool:
        plan = Plan({symbol.name: size for symbol, size in zip(self.kernel.symbols, sizes)})
        return all(plan.extent(tuple(store.axes)) == 0 for store in self.kernel.stores)

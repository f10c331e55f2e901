"""Lists the legal plans of a kernel, best guess first, and chooses one.

The order in which kinds of schedule are tried is the same for every target, and is here. A target's planner supplies
the schedules of each kind. Planning is pure: it depends on the kernel, its sizes and the planner's own fields alone.
After its guesses, each list goes on with variations of them, the most promising first.
"""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from meshfuse.graph.symbolic import hint
from meshfuse.kernel.attention import Attending, as_attention
from meshfuse.kernel.axes import unroll_tiny_axes
from meshfuse.kernel.interleave import MOST_TURNS
from meshfuse.kernel.ir import Access, Kernel, Store, extent_of
from meshfuse.kernel.products import Product, as_product, unpacked
from meshfuse.kernel.scans import in_scan_order, is_one_round_of_scans, scan_in_pieces, separate_first_round
from meshfuse.kernel.scopes import Kind
from meshfuse.kernel.selection import Selection
from meshfuse.kernel.split import Scratch, Split, separate_columns, separate_scope, transpose_around
from meshfuse.loops.tiles import crosswise_accesses, crosswise_axes, innermost_axes
from meshfuse.targets.plan import Plan
from meshfuse.targets.splitting import scattered_axes

_WORTH_TRANSPOSING = 1 << 18  # elements; a smaller tensor stays in the cache, in whatever order it is read


def choose(candidates: Iterator[Plan]) -> Plan:
    """The best guess. Candidates are made lazily, so the others cost nothing."""
    return next(candidates)


def distinct(candidates: Iterable[Plan]) -> Iterator[Plan]:
    """Leaves out repeats, as where a variation comes to the same numbers as the guess."""
    seen = set()
    for plan in candidates:
        identity = plan.launches, tuple(plan.values.items())
        if identity not in seen:
            seen.add(identity)
            yield plan


def alternating(*lists: Iterator[Plan]) -> Iterator[Plan]:
    """One plan from each list in turn, so that the first few are of every kind."""
    waiting = deque(lists)
    while waiting:
        plans = waiting.popleft()
        if plan := next(plans, None):
            yield plan
            waiting.append(plans)


def scaled(count: int, factor: float) -> int:
    """At least 1."""
    return max(int(count * factor), 1)


def against_the_grain(kernel: Kernel, plan: Plan) -> tuple[Access, ...]:
    """The whole tensors of a large reduction that are contiguous along another axis than its innermost."""
    is_large_reduction = kernel.reduced and plan.extent(kernel.axes) >= _WORTH_TRANSPOSING
    across = crosswise_axes(kernel, plan.size) if is_large_reduction else ()
    accesses = crosswise_accesses(kernel, across) if across else []
    return tuple(a for a in accesses if (isinstance(a, Store) or a.stage == 0) and len(a.axes) == len(kernel.axes))


def _is_a_wide_transpose(kernel: Kernel) -> bool:
    """Whether tiles suit a map, although one of their sides may end in a tiny axis."""
    across = () if kernel.reduced else crosswise_axes(kernel)
    return bool(across) and all(hint(extent_of(side)) > MOST_TURNS for side in (across, innermost_axes(kernel)))


class Planner(ABC):
    """Each method that yields plans extends `plan` by the launches of one kernel.

    A kernel `may_split` unless it is itself the second launch of a reduction that was cut into pieces.
    """

    def candidates(self, kernel: Kernel, plan: Plan, may_split: bool = True) -> Iterator[Plan]:
        if kernel.kind.is_ordered:
            yield from self._in_order(kernel, plan, may_split)
            return
        if product := as_product(unpacked(kernel)):
            yield from self.products(product, plan)
        if attention := as_attention(kernel):
            yield from self.attention(attention, plan)
        if kernel.kind is Kind.NESTED:
            yield self.in_turn(*separate_scope(kernel, plan.prefix), plan)
            return
        kernel = self.simplified(kernel)
        copying, as_it_lies = self.after_copying(kernel, plan), self._as_it_lies(kernel, plan, may_split)
        if self.reads_well_against_the_grain(kernel, plan):
            yield from alternating(as_it_lies, copying)
        else:
            yield from itertools.chain(copying, as_it_lies)

    def _as_it_lies(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        """The plans of a map or a reduction that copy none of its tensors to another layout."""
        if kernel.kind is Kind.MAP:
            yield from self.maps(kernel, plan)
        elif kernel.kind is Kind.ROWS_AND_COLUMNS:
            yield from self.rows_and_columns(kernel, plan)
            yield self.columns_apart(kernel, plan)
        elif not self.runs_along_rows(kernel):
            yield from self.columns(kernel, plan, may_split)
        elif may_split and scattered_axes(kernel, plan):
            yield from alternating(self.columns(kernel, plan, may_split), self.rows(kernel, plan, may_split))
        else:
            yield from self.rows(kernel, plan, may_split)

    def _in_order(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        match kernel.kind:
            case Kind.SELECTION:
                yield from self.selection(Selection(kernel), plan)
            case Kind.LARGE_PRODUCT:
                yield from self.large_products(kernel, plan)
            case Kind.SEGMENTS:
                yield from self.segments(kernel, plan)
            case Kind.ACCUMULATION:
                yield from self.accumulation(kernel, plan)
            case _:
                kernel = in_scan_order(kernel)
                if may_split and (length := self.scanned_piece(kernel, plan)):
                    if is_one_round_of_scans(kernel):
                        yield self.in_turn(*scan_in_pieces(kernel, length, plan.prefix), plan, may_split=False)
                    else:
                        yield self.in_turn(*separate_first_round(kernel, plan.prefix), plan)
                yield from self.scans(kernel, plan)

    def simplified(self, kernel: Kernel) -> Kernel:
        """A map or a reduction that computes the same, in the form that this target runs best."""
        return kernel if _is_a_wide_transpose(kernel) else self.unrolled(kernel)

    def unrolled(self, kernel: Kernel) -> Kernel:
        return unroll_tiny_axes(kernel)

    def runs_along_rows(self, kernel: Kernel) -> bool:
        """Whether vectors should run along a row, and not across neighbouring rows."""
        return kernel.reduces_innermost

    def reads_well_against_the_grain(self, kernel: Kernel, plan: Plan) -> bool:
        """Whether the best guess is to do without the copy that `after_copying` makes."""
        return False

    def after_copying(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        """If a large reduction walks a tensor against its grain, copying it in tiles is the faster way."""
        if accesses := against_the_grain(kernel, plan):
            yield self.in_turn(*transpose_around(kernel, accesses, plan.prefix), plan)

    @abstractmethod
    def products(self, product: Product, plan: Plan) -> Iterator[Plan]:
        """Those that read each weight once. A product is also a reduction like any other, with those plans too."""

    def large_products(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        """Only a target with `product_costs` is given such a kernel."""
        raise NotImplementedError

    @abstractmethod
    def attention(self, attention: Attending, plan: Plan) -> Iterator[Plan]:
        """Those that read each key and value once."""

    @abstractmethod
    def maps(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]: ...

    @abstractmethod
    def rows(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]: ...

    @abstractmethod
    def columns(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]: ...

    @abstractmethod
    def rows_and_columns(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        """Those that do both in one reading, if there are any."""

    @abstractmethod
    def scans(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        """Those in which one team of threads walks each row from its start to its end."""

    @abstractmethod
    def scanned_piece(self, kernel: Kernel, plan: Plan) -> int | None:
        """The length to cut a scan's rows to, if whole ones would leave much of the machine idle."""

    @abstractmethod
    def selection(self, selection: Selection, plan: Plan) -> Iterator[Plan]: ...

    @abstractmethod
    def segments(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]: ...

    @abstractmethod
    def accumulation(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]: ...

    def in_turn(self, parts: Sequence[Kernel], scratch: Scratch, plan: Plan, may_split: bool = True) -> Plan:
        """Runs the kernels that one was taken apart into, each by its best guess."""
        plan = plan.with_scratch(scratch)
        for part in parts:
            plan = next(self.candidates(part, plan, may_split))
        return plan

    def columns_apart(self, kernel: Kernel, plan: Plan) -> Plan:
        """Runs a kernel that reduces both ways as one launch for its rows, and others for its columns."""
        return self.in_turn(*separate_columns(kernel, f"{plan.prefix}passed_"), plan)

    def after_pieces(self, split: Split, plan: Plan) -> Plan:
        """Adds the launches that follow a plan's launch of `split.partial`."""
        plan = next(self.candidates(split.finish, plan.with_scratch(split.scratch), may_split=False))
        return next(self.candidates(split.rest, plan)) if split.rest else plan

"""Makes one launch of many small, independent launches that differ only in length, as an optimizer's do."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.symbolic import Axis, Symbol
from meshfuse.host.ir import (
    Allocate,
    Call,
    HostProgram,
    Launch,
    NamedKernel,
    Statement,
    Take,
    walk,
    with_each_launch,
    without_unused_kernels,
)
from meshfuse.kernel.ir import Group, Kernel, extent_of
from meshfuse.kernel.products import has_products
from meshfuse.kernel.scalars import Rewriter

# A call's result may be a view of any tensor that is overwritten, so this one name stands for all of them.
_ANY_OVERWRITTEN = "any overwritten tensor"
_SMALL = 1 << 22  # elements that take about as long to process as a launch takes to start
_SMALLEST_BATCH = 3
_LENGTH = Symbol("length", minimum=1, hint=1 << 16)


@dataclass(frozen=True)
class _Shape:
    """What the members of a batch have in common."""

    kernel: Kernel
    device: object


def batch_launches(program: HostProgram) -> HostProgram:
    batcher = _Batcher(program)
    statements: list[Statement] = []
    for is_run, group in itertools.groupby(program.statements, lambda s: isinstance(s, Allocate | Launch)):
        run = list(group)
        statements += batcher.batched(run) if is_run else run
    if len(batcher.kernels) == len(program.kernels):
        return program
    batched = replace(program, kernels=tuple(batcher.kernels), statements=tuple(statements))
    return _renumbered(batched, [batcher.fate.get(id(launch), launch) for launch in _launches(program)])


def _launches(program: HostProgram) -> list[Launch]:
    return [statement for statement in walk(program.statements) if isinstance(statement, Launch)]


def _renumbered(program: HostProgram, fates: Sequence[Launch]) -> HostProgram:
    """`fates` has what became of each former launch."""
    places = {id(launch): place for place, launch in enumerate(_launches(program))}

    def renumber(launch: Launch) -> Launch:
        boundaries = {places[id(fates[other])]: reason for other, reason in launch.boundaries}
        return replace(launch, boundaries=tuple(boundaries.items()))

    return without_unused_kernels(with_each_launch(renumber, program))


def _of_any_length(named: NamedKernel) -> tuple[_Shape, tuple[int, ...]] | None:
    """A small kernel with its length as an argument, and the value of that argument."""
    if isinstance(named.kernel, Group) or has_products(named.kernel) or named.kernel.kind.is_ordered:
        return None
    kernel, elements = named.kernel, extent_of(named.kernel.axes)
    if kernel.symbols or not isinstance(elements, int) or elements > _SMALL:
        return None
    if len(kernel.axes) != 1:
        return _Shape(kernel, named.device), ()
    (axis,) = kernel.axes
    return _Shape(kernel.rewritten(Rewriter({axis: Axis(axis.name, _LENGTH)})), named.device), (elements,)


class _Batcher:
    def __init__(self, program: HostProgram) -> None:
        self.kernels = list(program.kernels)
        self.general = dict(enumerate(map(_of_any_length, program.kernels)))
        self.fate: dict[int, Launch] = {}  # the batch that each launch went into, by its id
        self.call_results = {s.name for s in program.statements if isinstance(s, Call | Take)}

    def batched(self, run: list[Statement]) -> Sequence[Statement]:
        launches = [statement for statement in run if isinstance(statement, Launch)]
        shapes = [general[0] if (general := self.general[launch.kernel]) else None for launch in launches]
        counts = Counter(shapes)
        shapes = [shape if counts[shape] >= _SMALLEST_BATCH else None for shape in shapes]
        # A launch that belongs to no batch keeps its place. Batches come at the end of their level.
        levels: dict[int, dict[_Shape | None, list[Launch]]] = defaultdict(lambda: {None: []})
        for launch, shape, level in zip(launches, shapes, self._postponed(launches, shapes)):
            levels[level].setdefault(shape, []).append(launch)
        groups = [(shape, group) for level in sorted(levels) for shape, group in levels[level].items()]
        if not any(shape and len(group) >= _SMALLEST_BATCH for shape, group in groups):
            return run
        allocations = {statement.name: statement for statement in run if isinstance(statement, Allocate)}
        statements: list[Statement] = []
        for shape, group in groups:
            for launch in [self._batch(shape, group)] if shape and len(group) >= _SMALLEST_BATCH else group:
                statements += [allocations.pop(name) for name in launch.reads if name in allocations]
                statements.append(launch)
        return [*statements, *allocations.values()]

    def _postponed(self, launches: Sequence[Launch], shapes: Sequence[_Shape | None]) -> list[int]:
        """The levels, with each launch for single numbers moved to the last if nothing waits for it, as a counter's."""
        levels = list(self._levels(launches, shapes))
        last = max(levels, default=0)
        read_later, written_later = set[str](), set[str]()
        for number in reversed(range(len(launches))):
            reads, writes = self._names_used(launches[number])
            stores = self.kernels[launches[number].kernel].kernel.stores
            is_tiny = shapes[number] and not any(store.axes for store in stores)
            if is_tiny and read_later.isdisjoint(writes) and written_later.isdisjoint(reads):
                levels[number] = last
            read_later.update(reads)
            written_later.update(writes)
        return levels

    def _names_used(self, launch: Launch) -> tuple[list[str], list[str]]:
        """All of them, and those that it writes."""
        kernel = self.kernels[launch.kernel].kernel
        stored = {store.buffer for store in kernel.stores}
        writes = [argument.name for argument, buffer in zip(launch.arguments, kernel.buffers) if buffer in stored]
        reads = list(launch.reads)
        if not self.call_results.isdisjoint(reads):
            reads.append(_ANY_OVERWRITTEN)
        if launch.overwrites:
            writes.append(_ANY_OVERWRITTEN)
        return reads, writes

    def _levels(self, launches: Sequence[Launch], shapes: Sequence[_Shape | None]) -> Iterator[int]:
        """For each launch, how many batches have to run one after another before it can."""
        after_write: dict[str, int] = defaultdict(int)
        after_use: dict[str, int] = defaultdict(int)
        for launch, shape in zip(launches, shapes):
            reads, writes = self._names_used(launch)
            level = max([*(after_write[name] for name in reads), *(after_use[name] for name in writes)])
            yield level
            ready = level if shape is None else level + 1
            for name in reads:
                after_use[name] = max(after_use[name], ready)
            for name in writes:
                after_write[name] = max(after_write[name], ready)

    def _batch(self, shape: _Shape, members: Sequence[Launch]) -> Launch:
        sizes = tuple(general[1] for member in members if (general := self.general[member.kernel]))
        named = replace(self.kernels[members[0].kernel], kernel=shape.kernel, members=sizes)
        if named not in self.kernels:
            self.kernels.append(named)
        batch = Launch(
            self.kernels.index(named),
            (),
            tuple(argument for member in members for argument in member.arguments),
            tuple(dict.fromkeys(origin for member in members for origin in member.origins)),
            tuple(boundary for member in members for boundary in member.boundaries),
            any(member.overwrites for member in members),
        )
        self.fate.update({id(member): batch for member in members})
        return batch

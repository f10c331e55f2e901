"""Turns one kernel into several launches, where no single team of threads should own a whole row or column.

A *piece* is one team's share of a reduction. Pieces leave their states in scratch memory, and a second launch merges
them in a fixed order, so there are no atomics and results repeat.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.symbolic import Axis, Size, substitute
from meshfuse.kernel.axes import coalesce, in_memory_order
from meshfuse.kernel.ir import Access, Kernel, Store, extent_of, flat_position, footprint, scalars_of
from meshfuse.kernel.scalars import TRUE, Buffer, Load, Part, Reduction, Rewriter, Scalar, load, looked_up_in, walk

Scratch = tuple[tuple[Buffer, Size], ...]  # each buffer with its number of elements


@dataclass(frozen=True)
class Split:
    partial: Kernel  # its stores of states are indexed by `piece_axis`, which its schedule binds
    finish: Kernel
    rest: Kernel | None
    scratch: Scratch


def piece_axis(pieces: Size) -> Axis:
    return Axis("piece", pieces)


def _defer(
    reductions: Sequence[Reduction], axes: Sequence[Axis], kept: Sequence[Axis], pieces: Size, prefix: str
) -> tuple[list[Store], Rewriter, Scratch]:
    """Stores of each piece's states along `axes`, and a rewriter that makes the reductions merge those states."""
    offset = flat_position((piece_axis(pieces), *axes))
    stores: list[Store] = []
    merging: dict[Scalar, Scalar] = {}
    for reduction in reductions:
        partial = Reduction(reduction.combiner, reduction.operands, reduction.over - frozenset(kept))
        buffers = [Buffer(f"{prefix}state{len(stores) + n}", dtype) for n, dtype in enumerate(reduction.dtypes)]
        stores += [Store(buffer, offset, Part(partial, n), frozenset(axes)) for n, buffer in enumerate(buffers)]
        states = tuple(load(buffer, offset) for buffer in buffers)
        merging[reduction] = Reduction(reduction.combiner.of_states, states, frozenset((piece_axis(pieces), *kept)))
    return stores, Rewriter(known=merging), tuple((store.buffer, pieces * extent_of(axes)) for store in stores)


def _per_row_inputs(kernel: Kernel, stores: Sequence[Store], stage: int, prefix: str) -> list[Store]:
    """Stores of the per-row values, from reductions up to `stage`, that `stores` need."""

    def is_wanted(scalar: Scalar) -> bool:
        is_per_row = scalar.axes <= frozenset(kernel.parallel) and not isinstance(scalar, Reduction)
        return (
            is_per_row
            and 0 < scalar.stage <= stage
            and not any(
                part in kernel.column_reductions for part in (walk([scalar]) if kernel.column_reductions else ())
            )
        )

    values = filter(is_wanted, walk(scalars_of(stores), is_wanted))
    offset, axes = flat_position(kernel.parallel), frozenset(kernel.parallel)
    return [Store(Buffer(f"{prefix}row{n}", value.dtype), offset, value, axes) for n, value in enumerate(values)]


def reading(kernel: Kernel, stores: Sequence[Store], saved: Sequence[Store]) -> Kernel:
    """The kernel that makes `stores`, loading the values that were `saved`."""
    rewrite = Rewriter(known={store.value: load(store.buffer, store.offset) for store in saved})
    return kernel.with_stores([store.rewritten(rewrite) for store in stores])


@functools.lru_cache(maxsize=256)
def split_rows(kernel: Kernel, pieces: Size, kept: tuple[Axis, ...], prefix: str) -> Split:
    """Split the first stage of reductions. Pieces leave the reduced axes in `kept` to the second launch."""
    first = [reduction for reduction in kernel.reductions if reduction.stage == 1]
    unreduced = tuple(axis for axis in kernel.axes if axis in kernel.parallel or axis in kept)
    states, merge, scratch = _defer(first, unreduced, kept, pieces, prefix)
    finished = kernel.row_stores if len(first) == len(kernel.reductions) else []
    later = [store for store in kernel.stores if store not in finished]
    early = later if all(store.stage == 0 and store in kernel.element_stores for store in later) else []
    later = [store for store in later if store not in early]
    saved = _per_row_inputs(kernel, later, 1, prefix)
    piece = piece_axis(pieces)
    partial = Kernel(kernel.axes, tuple(axis for axis in kernel.reduced if axis not in kept), (*early, *states))
    finish_stores = tuple(store.rewritten(merge) for store in (*finished, *saved))
    finish = Kernel((piece, *unreduced), (piece, *kept), finish_stores)
    scratch += tuple((store.buffer, extent_of(kernel.parallel)) for store in saved)
    return Split(
        coalesce(partial), coalesce(finish), coalesce(reading(kernel, later, saved)) if later else None, scratch
    )


@functools.lru_cache(maxsize=256)
def split_outermost(kernel: Kernel, pieces: Size, prefix: str) -> Split:
    """Split the reductions along the rows, none of which needs another, in a kernel that stores only once a row."""
    states, merge, scratch = _defer(kernel.row_reductions, kernel.parallel, (), pieces, prefix)
    piece = piece_axis(pieces)
    finish = Kernel((piece, *kernel.parallel), (piece,), tuple(store.rewritten(merge) for store in kernel.stores))
    return Split(Kernel(kernel.axes, kernel.reduced, tuple(states)), coalesce(finish), None, scratch)


@functools.lru_cache(maxsize=256)
def carry_columns(kernel: Kernel, pieces: Size, prefix: str) -> Split:
    """Each piece walks some of the rows and carries its share of the column reductions along."""
    columns, piece = kernel.sheets + kernel.reduced, piece_axis(pieces)
    states, merge, scratch = _defer(kernel.column_reductions, columns, (), pieces, prefix)
    partial = Kernel(kernel.axes, kernel.reduced, (*kernel.element_stores, *kernel.row_stores, *states))
    finish = Kernel((piece, *columns), (piece,), tuple(store.rewritten(merge) for store in kernel.column_stores))
    return Split(partial, coalesce(finish), None, scratch)


@functools.lru_cache(maxsize=256)
def separate_columns(kernel: Kernel, prefix: str) -> tuple[list[Kernel], Scratch]:
    """One kernel for the rows and one for the columns, for rows too long to carry columns along.

    The second reads the first one's results, unless computing them again reads less.
    """
    last_stage = max(reduction.stage for reduction in kernel.row_reductions)
    saved = _per_row_inputs(kernel, kernel.column_stores, last_stage, prefix)
    choices = (reading(kernel, kernel.column_stores, [*known, *saved]) for known in (_readable(kernel), []))
    columns = min(choices, key=lambda choice: sum(map(footprint, choice.loads)))
    saved = [store for store in saved if store.buffer in columns.buffers]
    rows = kernel.with_stores([*kernel.element_stores, *kernel.row_stores, *saved])
    scratch = tuple((store.buffer, extent_of(kernel.parallel)) for store in saved)
    return [coalesce(rows), coalesce(columns)], scratch


@functools.lru_cache(maxsize=256)
def store_first(kernel: Kernel) -> list[Kernel] | None:
    """A map that makes the kernel's elements, and its reductions from those, if they need nothing else."""
    if not kernel.element_stores or any(store.stage for store in kernel.element_stores):
        return None
    totals = reading(kernel, kernel.row_stores, _readable(kernel))
    if not totals.stores or not {load.buffer for load in totals.loads} <= {store.buffer for store in kernel.stores}:
        return None
    return [coalesce(kernel.with_stores(kernel.element_stores)), coalesce(totals)]


def _readable(kernel: Kernel) -> list[Store]:
    """The stores whose every value a later launch finds in its place."""
    return [store for store in kernel.element_stores if store.mask is TRUE and not looked_up_in(store.offset)]


@functools.lru_cache(maxsize=256)
def separate_scope(kernel: Kernel, prefix: str) -> tuple[list[Kernel], Scratch]:
    """A kernel that stores the result of one innermost reduction, and the kernel that reads it back."""
    scope = next(scope for scope in kernel.scopes if not scope.over <= frozenset(kernel.axes))
    reduction, every_axis = scope.reductions[0], (*kernel.axes, *kernel.inner_axes)
    parallel = tuple(axis for axis in every_axis if axis in reduction.axes)
    reduced = tuple(axis for axis in every_axis if axis in scope.over)
    offset, axes = flat_position(parallel), frozenset(parallel)
    parts = [scalar for scalar in kernel.scalars if isinstance(scalar, Part) and scalar.reduction is reduction]
    saved = [Store(Buffer(f"{prefix}inner{n}", part.dtype), offset, part, axes) for n, part in enumerate(parts)]
    first = in_memory_order(Kernel((*parallel, *reduced), reduced, tuple(saved)))
    scratch = tuple((store.buffer, extent_of(parallel)) for store in saved)
    return [coalesce(first), coalesce(reading(kernel, kernel.stores, saved))], scratch


@functools.lru_cache(maxsize=256)
def transpose_around(kernel: Kernel, accesses: tuple[Access, ...], prefix: str) -> tuple[list[Kernel], Scratch]:
    """The kernel with copies, in its own order, in place of `accesses`, between the maps that fill and empty those."""
    offset, axes = flat_position(kernel.axes), frozenset(kernel.axes)
    copies = {access: Buffer(f"{prefix}copy{n}", access.buffer.dtype) for n, access in enumerate(accesses)}
    before = [Store(copy, offset, access, axes) for access, copy in copies.items() if isinstance(access, Load)]
    after = [replace(each, value=load(copies[each], offset)) for each in kernel.stores if each in copies]
    stores = [replace(each, buffer=copies[each], offset=offset) if each in copies else each for each in kernel.stores]
    parts = [kernel.with_stores(before)] if before else []
    parts += [reading(kernel, stores, before), *([in_memory_order(kernel.with_stores(after))] if after else [])]
    return [*map(coalesce, parts)], tuple((copy, extent_of(kernel.axes)) for copy in copies.values())


@functools.lru_cache(maxsize=256)
def tabulate(kernel: Kernel, axes: tuple[Axis, ...], prefix: str) -> tuple[list[Kernel], Scratch]:
    """A map that stores the values that vary along no other axes than these, and the kernel that reads them back."""

    def is_wanted(scalar: Scalar) -> bool:
        return scalar.stage == 0 and scalar.axes <= frozenset(axes)

    values = [value for value in walk(scalars_of(kernel.stores), is_wanted) if is_wanted(value) and value.axes]
    offset = flat_position(axes)
    tables = [Store(Buffer(f"{prefix}table{n}", x.dtype), offset, x, frozenset(axes)) for n, x in enumerate(values)]
    scratch = tuple((table.buffer, extent_of(axes)) for table in tables)
    # A value is read along no more axes than it has, beside the last two, or one of a row would come to vary in it.
    unused = (dict.fromkeys(set(axes[:-2]) - table.value.axes, 0) for table in tables)
    read = [replace(table, offset=substitute(offset, zeros)) for table, zeros in zip(tables, unused)]
    return [coalesce(kernel.with_stores(tables)), coalesce(reading(kernel, kernel.stores, read))], scratch

"""Takes a kernel with scans apart, where its rows are too few and too long for one team of threads to own each.

A row is cut into pieces. One launch finds the total of each piece, a second scans those totals, and a third scans
each piece, starting from what came before it. The order of every merge is fixed, so results repeat.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.symbolic import Axis, Size, ceil_div, substitute, unflatten
from meshfuse.kernel.axes import coalesce
from meshfuse.kernel.ir import Kernel, Store, digits_of, extent_of, flat_position
from meshfuse.kernel.scalars import (
    Buffer,
    Checked,
    Load,
    Part,
    Prefix,
    Reduction,
    Rewriter,
    Scalar,
    axes_of,
    load,
    non_negative,
)
from meshfuse.kernel.split import Scratch, reading


def in_scan_order(kernel: Kernel) -> Kernel:
    """With the axes of a row in the order of its scans, which may not be that of memory."""
    order = digits_of(kernel.prefixes[0].along)
    following = iter(order)
    axes = tuple(next(following) if axis in order else axis for axis in kernel.axes)
    return Kernel(axes, tuple(order), kernel.stores)


def is_one_round_of_scans(kernel: Kernel) -> bool:
    """Whether it has no reductions, and none of its scans needs another."""
    return not kernel.reductions and not any(part.has_prefix for prefix in kernel.prefixes for part in prefix.state)


@functools.lru_cache(maxsize=256)
def separate_first_round(kernel: Kernel, prefix: str) -> tuple[list[Kernel], Scratch]:
    """A kernel that stores the reductions that need no scan, or else the first scans, and one that reads them back."""
    values: list[Scalar] = [scalar for scalar in kernel.scalars if isinstance(scalar, Part) and not scalar.has_prefix]
    axes = kernel.parallel if values else kernel.axes
    values = values or [scan for scan in kernel.prefixes if not any(part.has_prefix for part in scan.state)]
    saved = _stores_of(values, axes, f"{prefix}round")
    scratch = tuple((store.buffer, extent_of(axes)) for store in saved)
    return [coalesce(kernel.with_stores(saved)), coalesce(reading(kernel, kernel.stores, saved))], scratch


def _stores_of(values: Sequence[Scalar], axes: Sequence[Axis], name: str) -> list[Store]:
    offset = flat_position(axes)
    return [Store(Buffer(f"{name}{n}", value.dtype), offset, value, frozenset(axes)) for n, value in enumerate(values)]


@functools.lru_cache(maxsize=256)
def scan_in_pieces(kernel: Kernel, length: int, prefix: str) -> tuple[list[Kernel], Scratch]:
    """The three launches, for one round of scans and pieces of `length` positions. A fourth stores what is per row."""
    per_row = tuple(store for store in kernel.stores if store.axes != frozenset(kernel.axes))
    kernel = replace(kernel, stores=tuple(store for store in kernel.stores if store not in per_row))
    piece, within = Axis("stretch", ceil_div(extent_of(kernel.reduced), length)), Axis("within", length)
    at = len(kernel.parallel) if kernel.reduces_innermost else kernel.axes.index(kernel.reduced[0])
    axes = (*kernel.parallel[:at], piece, within, *kernel.parallel[at:])
    pieces = tuple(axis for axis in axes if axis != within)
    stores = _in_pieces(kernel, piece * length + within)
    scans = dict.fromkeys(scan.parts[0] for scan in Kernel(axes, (within,), stores).prefixes)

    totals: list[Store] = []
    carries: list[Store] = []
    continued: dict[Scalar, Scalar] = {}
    for number, scan in enumerate(scans):
        local = Prefix(scan.combiner, scan.state, within, 0).parts
        own_totals = _totals_of(local[0], pieces, within, f"{prefix}total{number}_")
        running = Prefix(scan.combiner, tuple(load(store.buffer, store.offset) for store in own_totals), piece, 0)
        own_carries = _stores_of(running.parts, pieces, f"{prefix}carry{number}_")
        continued.update(zip(scan.parts, scan.combiner.merge(_before(piece, own_carries, scan.combiner), local)))
        totals, carries = totals + own_totals, carries + own_carries
    rewrite = Rewriter(known=continued)
    kernels = [
        Kernel(axes, (within,), tuple(totals)),
        Kernel(pieces, (piece,), tuple(carries)),
        Kernel(axes, (within,), tuple(store.rewritten(rewrite) for store in stores)),
    ]
    if per_row:  # last, since it may overwrite what the scans read
        kernels.append(coalesce(Kernel(kernel.parallel, (), per_row)))
    return kernels, tuple((store.buffer, extent_of(pieces)) for store in totals + carries)


def _in_pieces(kernel: Kernel, position: Size) -> tuple[Store, ...]:
    """The stores, at this position along the row. The last piece may overhang it, and is masked there."""
    inside = non_negative(extent_of(kernel.reduced) - 1 - position)

    def masked(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load | Checked) and scalar.axes & axes_of(position):
            return _with_mask(scalar, scalar.mask & inside)
        return scalar

    extents = [axis.extent for axis in kernel.reduced]
    rewrite = Rewriter(dict(zip(kernel.reduced, unflatten(position, extents))), replace=masked)
    stores = (store.rewritten(rewrite) for store in kernel.stores)
    return tuple(replace(store, mask=store.mask & inside) for store in stores)


def _with_mask(scalar: Load | Checked, mask: Scalar) -> Scalar:
    if isinstance(scalar, Load):
        return load(scalar.buffer, scalar.offset, mask)
    return Checked(scalar.value, scalar.valid, scalar.instead, mask, scalar.message)


def _totals_of(scan: Prefix, pieces: Sequence[Axis], within: Axis, name: str) -> list[Store]:
    """The last piece's total takes in its overhang, and is never used."""
    if scan.combiner.commutes:
        total = Reduction(scan.combiner, scan.state, frozenset([within]))
        return _stores_of([Part(total, number) for number in range(len(scan.state))], pieces, name)
    is_last = non_negative(within - (within.extent - 1))
    return [replace(store, axes=store.axes | {within}, mask=is_last) for store in _stores_of(scan.parts, pieces, name)]


def _before(piece: Axis, carries: Sequence[Store], combiner: Combiner) -> tuple[Scalar, ...]:
    """The state of all the pieces before this one."""
    has_any = non_negative(piece - 1)
    parts = [load(store.buffer, substitute(store.offset, {piece: piece - 1}), has_any) for store in carries]
    identity = combiner.identity(tuple(part.dtype for part in parts))
    return tuple(part.where(has_any, neutral) for part, neutral in zip(parts, identity))

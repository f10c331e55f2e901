"""Merges two kernels into one, or says why it cannot.

Finding how their axes correspond is a guess, from a buffer that both touch. The merge is sound because of what is
checked afterwards: each value passed between them is read at exactly the position that computed it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshfuse.graph.combiners import SoftAverage
from meshfuse.graph.symbolic import (
    Axis,
    Size,
    bounds,
    exact_quotient,
    hint,
    is_fixed_below,
    is_nonnegative,
    linear_parts,
    substitute,
)
from meshfuse.kernel.axes import MAX_FOLDS, SHORTEST_FOLDED_RUN, align, fold, fold_at_seams
from meshfuse.kernel.ir import (
    Access,
    Kernel,
    Store,
    digits_of,
    extent_of,
    flat_position,
    footprint,
    scalars_of,
    stride_along,
)
from meshfuse.kernel.products import as_product, has_products
from meshfuse.kernel.scalars import (
    TRUE,
    Buffer,
    Load,
    Part,
    Prefix,
    Ranked,
    Reduction,
    Rewriter,
    Scalar,
    looked_up_in,
    walk,
)
from meshfuse.kernel.scopes import Kind

MAX_SCALARS = 400
MAX_DEPTH = 120
MAX_BUFFERS = 64
MAX_REDUCTIONS = 12
_SHORTEST_SHEET = 32  # rows
_SMALL_KERNEL = 1 << 14  # elements up to which a launch costs more than a bad layout


@dataclass(frozen=True)
class Refusal:
    reason: str


_CROSSED = Refusal("their layouts disagree")


@dataclass(frozen=True)
class Memory:
    """What merging must know of where buffers lie.

    Each buffer is one version of a tensor. Versions that are written in place have the same storage.
    """

    storage_of: Callable[[Buffer], object]
    is_partial: Callable[[Buffer], bool]  # its store leaves some elements as they were
    is_alias: Callable[[Buffer], bool]  # it may lie anywhere in its storage


def merge(earlier: Kernel, later: Kernel, memory: Memory) -> Kernel | Refusal:
    """One kernel that does the work of both, or why there is none."""
    if (
        len(earlier.scalars) + len(later.scalars) > MAX_SCALARS
        or len(earlier.buffers) + len(later.buffers) > MAX_BUFFERS
    ):
        return Refusal("the kernel would be too large")
    if {earlier.kind, later.kind} & {Kind.ACCUMULATION, Kind.SEGMENTS} and (earlier.kind, later.kind) != (
        Kind.SEGMENTS,
        Kind.MAP,
    ):
        return Refusal("only maps fuse with an accumulating scatter")
    merged = _merge_somehow(earlier, later, memory)
    if isinstance(merged, Refusal) and merged is not _CROSSED and (folded := _folded_alike(earlier, later)):
        again = _merge_somehow(*folded, memory)
        return again if isinstance(again, Kernel) else merged
    return merged


def _folded_alike(earlier: Kernel, later: Kernel) -> tuple[Kernel, Kernel] | None:
    """Both kernels with all the parts of a row at one position, if the later pairs them as RoPE and a GLU do."""
    is_read = not {store.buffer for store in earlier.stores}.isdisjoint(later.buffers)
    if not is_read or any(not each.axes or each.kind.is_ordered or has_products(each) for each in (earlier, later)):
        return None
    folded, axis = fold_at_seams(later), earlier.axes[-1]
    run = folded.axes[-1].extent
    if axis.extent == run:
        return None if folded is later else (earlier, folded)
    count = exact_quotient(axis.extent, run)
    if not isinstance(count, int) or not 1 < count <= MAX_FOLDS or is_fixed_below(run, SHORTEST_FOLDED_RUN):
        return None
    return None if earlier.column_reductions else (fold(earlier, axis, count, run), folded)


def _merge_somehow(earlier: Kernel, later: Kernel, memory: Memory) -> Kernel | Refusal:
    refusal = Refusal("they walk over different shapes")
    for indices in _correspondences(earlier, later):
        merged = _merge_along(earlier, later, indices, memory)
        if isinstance(merged, Kernel) or merged is _CROSSED:  # another way would only walk one tensor in two orders
            return merged
        refusal = merged
    return refusal


def _is_plain(access: Access, kernel: Kernel) -> bool:
    return all(atom in kernel.axes for monomial in linear_parts(access.offset) for atom in monomial)


def _runs_backwards(access: Access, axis: Axis) -> bool:
    return hint(stride_along(access, axis) or 0) < 0


def _correspondences(earlier: Kernel, later: Kernel) -> Iterator[dict[Axis, Size]]:
    """Ways to identify the axes of the two kernels, the likeliest first."""
    pairs = [(ours, theirs) for ours in earlier.accesses for theirs in later.loads if ours.buffer == theirs.buffer]
    pairs.sort(key=lambda pair: (-min(map(footprint, pair)), not isinstance(pair[0], Store)))
    tried = []
    for ours, theirs in pairs[:4]:
        if not _is_plain(ours, earlier) or not _is_plain(theirs, later):
            continue
        left, right = digits_of(ours.offset), digits_of(theirs.offset)
        left_over, right_over = [a for a in earlier.axes if a not in left], [a for a in later.axes if a not in right]
        shared, others = align(left, right), align(left_over, right_over) if left_over and right_over else {}
        if shared and earlier.prefixes:  # a scan from the end is written as a scan between two flips
            shared |= {
                axis: axis.extent - 1 - shared[axis]
                for axis in right
                if _runs_backwards(theirs, axis) and axis in shared
            }
        if shared is not None and others is not None and shared | others not in tried:
            tried.append(shared | others)
            yield shared | others


def _merge_along(earlier: Kernel, later: Kernel, indices: dict[Axis, Size], memory: Memory) -> Kernel | Refusal:
    if any(axis in indices for axis in earlier.axes):
        earlier = earlier.rewritten(Rewriter(indices))
    produced = {store.buffer for store in earlier.stores}
    values = {(store.buffer, store.offset): store.value for store in earlier.stores}

    def forward(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load) and scalar.buffer in produced and not memory.is_partial(scalar.buffer):
            return values.get((scalar.buffer, scalar.offset), scalar)
        return scalar

    later = later.rewritten(Rewriter(indices, replace=forward))
    if any(load.buffer in produced for load in later.loads):
        return Refusal("an element needs others than its own from the kernel before")
    axes = max(earlier.axes, later.axes, key=len)
    kernel = Kernel(axes, (), earlier.stores + later.stores)
    overs = kernel.spans
    along_rows = next((over for over in overs if over and axes[-1] in over), overs[0] if overs else frozenset())
    merged = Kernel(axes, tuple(axis for axis in axes if axis in along_rows), kernel.stores)
    is_full_size = len(earlier.axes) == len(later.axes)
    is_small = is_fixed_below(extent_of(axes), _SMALL_KERNEL + 1)
    if any(overs) and is_full_size and earlier.axes[-1] != later.axes[-1] and not is_small:
        return _CROSSED
    return (
        _out_of_order(merged)
        or _misfit(merged)
        or _spoilt_product(earlier, later, merged)
        or _hazard(merged, memory)
        or merged
    )


def _spoilt_product(earlier: Kernel, later: Kernel, merged: Kernel) -> Refusal | None:
    """Why the merged kernel would lose the schedule that reads weights, keys or values once."""
    if any(isinstance(reduction.combiner, SoftAverage) for reduction in merged.reductions):
        is_kept = len(merged.reductions) == 1 and len(merged.row_stores) == len(merged.stores)
        return None if is_kept else Refusal("only a map of its results fuses with attention")
    products = [product for product in map(as_product, (earlier, later)) if product]
    both = as_product(merged) if products else None
    if products and (both is None or any(extent_of(each.rows) != extent_of(both.rows) for each in products)):
        return Refusal("only a map of its results fuses with a product")
    return None


def _out_of_order(kernel: Kernel) -> Refusal | None:
    """Why no schedule could keep the order that the kernel's scans or its selection need."""
    if not kernel.kind.is_ordered:
        return None
    if len(kernel.spans) > 1 or (kernel.column_stores and kernel.reduced) or has_products(kernel):
        return Refusal("they reduce different axes")
    alongs = {prefix.along for prefix in kernel.prefixes}
    if len(alongs) > 1 or any(along != flat_position(digits_of(along)) for along in alongs):
        return Refusal("they scan in different orders")
    keys = walk(part for ranked in kernel.rankings for part in ranked.key)
    selections = {(ranked.key, ranked.over, ranked.rank) for ranked in kernel.rankings}
    if len(selections) > 1 or any(isinstance(scalar, Part | Prefix | Ranked) for scalar in keys):
        return Refusal("a selection needs all of its keys first")
    if any(
        ranked.rank - flat_position(kernel.reduced) != substitute(ranked.rank, dict.fromkeys(kernel.reduced, 0))
        for ranked in kernel.rankings
    ):
        return Refusal("they scan in different orders")
    return None


def _misfit(kernel: Kernel) -> Refusal | None:
    """Why the stores and reductions do not form rows and columns."""
    if len(kernel.reductions) > MAX_REDUCTIONS or max(store.value.depth for store in kernel.stores) > MAX_DEPTH:
        return Refusal("the kernel would be too large")
    if any(reduction.over != frozenset(kernel.down) for reduction in kernel.column_reductions):
        return Refusal("they reduce different axes")
    if kernel.sheets and not _repays_sheets(kernel):
        return Refusal("they reduce different axes")
    if len(kernel.element_stores) + len(kernel.row_stores) + len(kernel.column_stores) != len(kernel.stores):
        return Refusal("they walk over different shapes")
    columns = set(kernel.column_reductions)
    if kernel.column_stores and not columns:
        return Refusal("they walk over different shapes")
    if columns:
        before_the_end = scalars_of(kernel.element_stores + kernel.row_stores)
        before_the_end += [operand for reduction in kernel.reductions for operand in reduction.operands]
        if not columns.isdisjoint(walk(before_the_end)):
            return Refusal("a sum down the columns is not ready until every row is done")
        after = walk(scalars_of(kernel.column_stores), lambda scalar: isinstance(scalar, Reduction))
        if any(isinstance(scalar, Part) and scalar.reduction not in columns for scalar in after):
            return Refusal("they reduce different axes")
    return None


def _repays_sheets(kernel: Kernel) -> bool:
    """Whether columns can be carried along the rows of each sheet, and enough of them to leave few partial sums."""
    has_plain_rows = kernel.reduces_innermost and len(kernel.reduced) == 1
    return has_plain_rows and hint(extent_of(kernel.down)) >= _SHORTEST_SHEET


def _are_disjoint(left: Access, right: Access) -> bool:
    (left_low, left_high), (right_low, right_high) = bounds(left.offset), bounds(right.offset)
    gaps = ((left_high, right_low), (right_high, left_low))
    return any(high is not None and low is not None and is_nonnegative(low - high - 1) for high, low in gaps)


def overwrites_safely(kernel: Kernel, memory: Memory) -> bool:
    return _hazard(kernel, memory) is None


def _hazard(kernel: Kernel, memory: Memory) -> Refusal | None:
    """Why an in-place store might overwrite an element that another position has yet to read."""
    storages = [memory.storage_of(store.buffer) for store in kernel.stores]
    if len(set(storages)) < len({store.buffer for store in kernel.stores}):
        return Refusal("both write the same tensor in place")
    for store, storage in zip(kernel.stores, storages):
        for load in kernel.loads:
            if memory.storage_of(load.buffer) != storage:
                continue
            if memory.is_alias(load.buffer) or not (_are_disjoint(load, store) or _reads_own(kernel, load, store)):
                return Refusal("an update in place would overwrite what is still to be read")
    return None


def _reads_own(kernel: Kernel, load: Load, store: Store) -> bool:
    """Whether only the position that overwrites an element reads it, and in the same launch."""
    if load.offset != store.offset or looked_up_in(store.offset) or store.mask is not TRUE or kernel.column_reductions:
        return False
    if store in kernel.element_stores:
        return True
    per_element = scalars_of(kernel.element_stores) + [o for reduction in kernel.reductions for o in reduction.operands]
    return load not in walk(per_element)

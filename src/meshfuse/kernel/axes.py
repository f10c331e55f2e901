"""Changes to a kernel's axes that leave what it computes alone."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.combiners import SoftAverage, one_by_one
from meshfuse.graph.symbolic import (
    Axis,
    Quotient,
    Remainder,
    Size,
    atoms_of,
    exact_quotient,
    hint,
    is_fixed_below,
    linear_parts,
    substitute,
)
from meshfuse.kernel.interleave import MOST_TURNS
from meshfuse.kernel.ir import Access, Kernel, Store, digits_of, extent_of, flat_position, footprint, stride_along
from meshfuse.kernel.scalars import Load, NonNegative, Part, Reduction, Rewriter, Scalar, axes_of

MAX_FOLDS = 4
SHORTEST_FOLDED_RUN = 8
_MAX_UNROLLED = 800  # scalars
_MOST_TAPS = 27
_MAX_WINDOWED = 2400  # scalars, counting those that the taps share once for each


def tidy(kernel: Kernel) -> Kernel:
    """As few axes, conditions and divisions as will do."""
    return coalesce(fold_at_seams(split_at_reshapes(kernel)))


def in_memory_order(kernel: Kernel) -> Kernel:
    """Order the axes as the largest access does. A map follows its stores, and a reduction most of its tensors."""
    if len(kernel.axes) < 2:
        return kernel

    def innermost(access: Access) -> tuple[Axis, ...]:
        return tuple(digits_of(access.offset)[-1:])

    whole = [access for access in kernel.accesses if axes_of(access.offset) >= set(kernel.axes)]
    votes = Counter(innermost(access) for access in whole if kernel.reduced)

    def importance(access: Access) -> tuple[int, int, bool, int]:
        is_preferred = isinstance(access, Store) != bool(kernel.reduced)
        return len(axes_of(access.offset)), votes[innermost(access)], is_preferred, footprint(access)

    leading = [axis for axis in digits_of(max(kernel.accesses, key=importance).offset) if axis in kernel.axes]
    ranked = iter(leading)
    axes = tuple(next(ranked) if axis in leading else axis for axis in kernel.axes)
    return Kernel(axes, tuple(axis for axis in axes if axis in kernel.reduced), kernel.stores)


def split_axis(axis: Axis, outer_extent: Size, inner_extent: Size) -> tuple[Axis, Axis]:
    return Axis(f"{axis.name}o", outer_extent), Axis(f"{axis.name}i", inner_extent)


def split_at_reshapes(kernel: Kernel) -> Kernel:
    """Where an index divides an axis by a factor of its extent, make two axes of it. The division then vanishes."""
    for atom in (atom for index in kernel.indices for atom in atoms_of(index)):
        if not isinstance(atom, Quotient | Remainder):
            continue
        for monomial, coefficient in linear_parts(atom.left).items():
            if len(monomial) != 1 or not isinstance(axis := monomial[0], Axis):
                continue
            inner = exact_quotient(atom.right, coefficient)
            outer = inner and exact_quotient(axis.extent, inner)
            if not inner or not outer or 1 in (inner, outer) or hint(inner) <= 0:
                continue
            # Philox divides by 4, which is too short an axis for a vector, and which a vector's lanes undo anyway.
            if not _only_numbers_elements(kernel, atom):
                high, low = split_axis(axis, outer, inner)
                return split_at_reshapes(kernel.rewritten(Rewriter({axis: high * inner + low})))
    return kernel


def _only_numbers_elements(kernel: Kernel, atom: Quotient | Remainder) -> bool:
    return not any(atom in atoms_of(access.offset) for access in kernel.accesses)


def coalesce(kernel: Kernel) -> Kernel:
    """Join neighbouring axes that every index walks as one."""
    sums = [*kernel.indices, *(part for index in kernel.indices for atom in atoms_of(index) for part in atom.operands)]
    strides = [linear_parts(index) for index in set(sums)]
    indices: dict[Axis, Size] = {}
    for group in (kernel.parallel, kernel.reduced):
        runs = [[axis] for axis in group[:1]]
        for outer, inner in itertools.pairwise(group):
            if all(parts.get((outer,), 0) == parts.get((inner,), 0) * inner.extent for parts in strides):
                runs[-1].append(inner)
            else:
                runs.append([inner])
        for *outers, innermost in runs:
            extent = innermost.extent
            for outer in outers:
                indices[outer], extent = 0, extent * outer.extent
            if outers:
                indices[innermost] = Axis(innermost.name, extent)
    return kernel.rewritten(Rewriter(indices)) if indices else kernel


def fold_at_seams(kernel: Kernel, shortest_run: int = SHORTEST_FOLDED_RUN) -> Kernel:
    """Where a cat joins equal parts of an axis, let one position compute its element of every part.

    No condition remains, and what the parts share is computed once: both halves of RoPE come from one read.
    The innermost axis keeps at least `shortest_run` elements, for the sake of its vectors.
    """
    if kernel.kind.is_ordered:
        return kernel
    if any(isinstance(reduction.combiner, SoftAverage) for reduction in kernel.reductions):
        return kernel  # its schedules take one score at a time
    for axis in kernel.axes:
        seams = _seams(kernel, axis)
        for count in range(2, MAX_FOLDS + 1) if seams else ():
            run = exact_quotient(axis.extent, count)
            if run is None or any(exact_quotient(seam, run) is None for seam in seams):
                continue
            if axis != kernel.axes[-1] or not is_fixed_below(run, shortest_run):
                return fold(kernel, axis, count, run) if run != 1 or axis not in kernel.reduced else kernel
    return kernel


def _seams(kernel: Kernel, axis: Axis) -> list[Size]:
    seams = []
    for scalar in kernel.scalars:
        if isinstance(scalar, NonNegative) and scalar.axes == {axis}:
            slope, start = linear_parts(scalar.index).get((axis,)), substitute(scalar.index, {axis: 0})
            if slope in (1, -1):
                seams.append(-start if slope == 1 else start + 1)
    return seams


def fold(kernel: Kernel, axis: Axis, count: int, run: Size) -> Kernel:
    """Cuts an axis into `count` runs, and lets one position do the work of its place in each."""
    folded = 0 if run == 1 else Axis(f"{axis.name}f", run)
    merged: dict[Scalar, Scalar] = {}

    def copies() -> list[Rewriter]:
        return [Rewriter({axis: folded + run * number}, merged) for number in range(count)]

    for reduction in kernel.reductions:
        if axis in reduction.over:
            elements = [tuple(map(copy, reduction.operands)) for copy in copies()]
            if over := copies()[0].axes(reduction.over):
                merged[reduction] = Reduction(*reduction.combiner.joined(elements), over)
            else:
                state = reduction.combiner.of_batch(elements, one_by_one)
                merged.update({Part(reduction, number): part for number, part in enumerate(state)})
    rewriters = copies()
    stores = dict.fromkeys(store.rewritten(copy) for store in kernel.stores for copy in rewriters)
    return replace(kernel.rewritten(rewriters[0]), stores=tuple(stores))


def unroll(kernel: Kernel, axis: Axis) -> Kernel:
    """Write out every position along an axis of fixed extent."""
    return fold(kernel, axis, hint(axis.extent), 1)


@functools.lru_cache(maxsize=256)
def unroll_tiny_axes(kernel: Kernel) -> Kernel:
    """Write out rows of a few elements, and a tiny axis that memory runs along. Neither could fill a vector."""

    def is_tiny(extent: Size) -> bool:
        return isinstance(extent, int) and 0 < extent <= MOST_TURNS and len(kernel.scalars) * extent <= _MAX_UNROLLED

    def is_innermost_in_memory(axis: Axis) -> bool:
        return any(stride_along(access, axis) == 1 for access in kernel.dominant_accesses)

    was_windowed = has_small_windows(kernel)
    if kernel.reduced:
        is_short = is_tiny(extent_of(kernel.reduced)) or was_windowed
        axes = kernel.reduced if is_short and not kernel.column_reductions else ()
    else:
        tiny = [axis for axis in kernel.axes if is_tiny(axis.extent) and is_innermost_in_memory(axis)]
        axes = tuple(tiny[-1:]) if len(kernel.axes) > 1 else ()
    for axis in axes:
        kernel = unroll(kernel, axis)
    if not axes:
        return kernel
    return unroll_tiny_axes(coalesce(in_memory_order(kernel))) if was_windowed else coalesce(kernel)


def has_small_windows(kernel: Kernel) -> bool:
    """Whether its rows are a few taps each: elements that lie apart in memory, or that other rows take too."""
    taps = extent_of(kernel.reduced)
    if (
        not kernel.reduced
        or not isinstance(taps, int)
        or not 0 < taps <= _MOST_TAPS
        or len(kernel.scalars) * taps > _MAX_WINDOWED
    ):
        return False
    loads = (load for load in kernel.dominant_accesses if isinstance(load, Load))
    return len(kernel.reduced) > 1 or any(load.offset != flat_position(digits_of(load.offset)) for load in loads)


def align(left: Sequence[Axis], right: Sequence[Axis]) -> dict[Axis, Size] | None:
    """Substitutions that make two nests of axes walk the same positions in the same order, splitting where needed."""
    lefts, rights = list(left), list(right)
    steps: list[tuple[Axis, Size]] = []
    while lefts and rights:
        ours, theirs = lefts[-1], rights[-1]
        if ours.extent == theirs.extent:
            steps.append((rights.pop(), lefts.pop()))
            continue
        for nest, longer, shorter in ((lefts, ours, theirs), (rights, theirs, ours)):
            if (outer := exact_quotient(longer.extent, shorter.extent)) is not None:
                high, low = split_axis(longer, outer, shorter.extent)
                nest[-1:] = high, low
                steps.append((longer, high * shorter.extent + low))
                break
        else:
            return None
    if lefts or rights:
        return None
    indices: dict[Axis, Size] = {}
    for axis, index in reversed(steps):
        indices[axis] = substitute(index, indices)
    return indices

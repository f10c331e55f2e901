"""Chooses how a kernel's work is laid over threads and vectors. A schedule is plain data."""

from dataclasses import dataclass

import torch

from meshfuse.graph.symbolic import Axis, Size, is_multiple
from meshfuse.kernel.axes import unroll_tiny_axes
from meshfuse.kernel.ir import Kernel, Store, extent_of, stride_along
from meshfuse.kernel.scalars import Apply, Load, Scalar, axes_of
from meshfuse.kernel.split import carry_columns, split_rows, tabulate
from meshfuse.loops.row_passes import cost_of, handed_on, merge_passes
from meshfuse.loops.tiles import crosswise_axes
from meshfuse.targets.splitting import (
    plan_after_pieces,
    plan_in_turn,
    plan_separately,
    plan_transposed,
    scattered_axes,
    widened_columns,
)
from meshfuse.targets.target import Plan

CHUNK = 4096  # elements of the innermost axis in one task
COLUMN_TILE = 2048  # columns whose states stay in the first-level cache
CACHED_ROW = 32768  # elements of a row that stays in the second-level cache between passes
NON_TEMPORAL_BYTES = 16 << 20  # a result this large would push everything else out of the cache
KEPT_BYTES = 1 << 20  # half of the smallest stack that glibc gives a thread by default
PEELED_ROW = 2048  # elements of a row that repay a masked vector at each end
WORK_PER_THREAD = 100_000  # element-instructions that repay waking a thread
SHORTEST_VECTOR = 6
WIDEST_VECTOR = 16
WORTH_KEEPING = 10  # instructions


@dataclass(frozen=True)
class Map:
    """Vectors run along the last `vector_axes` axes, taken as one."""

    vector_axes: int
    non_temporal: bool
    peels: bool = False

    def __str__(self) -> str:
        return "a map in vectors" + ", stored past the cache" * self.non_temporal + ", ends peeled" * self.peels


@dataclass(frozen=True)
class Tiles:
    across: tuple[Axis, ...]
    non_temporal: bool

    def __str__(self) -> str:
        return "a map in square tiles, transposed in registers"


@dataclass(frozen=True)
class Rows:
    """A thread owns a row, or one of its pieces, or some of the rows with its own sums of their columns."""

    room: int  # elements on the stack for each costly value that later passes need, or 0 to compute it again
    non_temporal: bool
    peels: bool = False
    pieces: Size | None = None
    carriers: Size | None = None

    def __str__(self) -> str:
        words = ["rows, one thread to a row"]
        words += ["costly values kept between passes"] if self.room else []
        words += ["stored past the cache"] if self.non_temporal else []
        words += ["ends peeled"] if self.peels else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        words += [f"column sums carried in {self.carriers} parts"] if self.carriers else []
        return ", ".join(words)


@dataclass(frozen=True)
class Columns:
    """A thread owns a tile of neighbouring rows, and walks down them together."""

    pieces: Size | None = None

    def __str__(self) -> str:
        return "columns, one thread to a tile" + (f", cut into {self.pieces} pieces" if self.pieces else "")


def threads_for(kernel: Kernel, *plans: Plan) -> int:
    """How many threads the kernel has work for."""
    cost = 2 * len(kernel.accesses) + sum(s.primitive.cost for s in kernel.scalars if isinstance(s, Apply) and s.axes)
    return max(sum(plan.extent(kernel.axes) for plan in plans) * cost // WORK_PER_THREAD, 1)


def plan_kernel(kernel: Kernel, plan: Plan, may_split: bool = True) -> None:
    kernel = unroll_tiny_axes(kernel)
    if plan_transposed(kernel, plan, plan_kernel):
        return
    if axes := _axes_to_tabulate(kernel, plan):
        plan_in_turn(*tabulate(kernel, axes, plan.prefix), plan, plan_kernel)
    elif not kernel.reduced:
        plan.add(kernel, _map(kernel, plan))
    elif kernel.column_reductions:
        _plan_rows_and_columns(kernel, plan)
    elif _runs_along_rows(kernel) and not (may_split and scattered_axes(kernel, plan)):
        _plan_rows(kernel, plan, may_split)
    else:
        _plan_columns(merge_passes(kernel), plan, may_split)


def _axes_to_tabulate(kernel: Kernel, plan: Plan) -> tuple[Axis, ...]:
    """Vectors can run on across a short innermost axis, such as a group's channels, once the small operands have been
    spread along it and its neighbour."""
    if len(kernel.axes) < 3 or not {*kernel.axes[-2:]}.isdisjoint(kernel.reduced):
        return ()
    outer, inner = kernel.axes[-2:]
    if not isinstance(inner.extent, int) or inner.extent % WIDEST_VECTOR == 0 or inner.extent > 8 * WIDEST_VECTOR:
        return ()
    apart = [a for a in kernel.accesses if stride_along(a, outer) != inner.extent * (stride_along(a, inner) or 0)]
    used = {outer, inner}.union(*(axes_of(access.offset) for access in apart))
    axes = tuple(axis for axis in kernel.axes if axis in used)
    is_small = plan.extent(axes) * 8 <= plan.extent(kernel.axes) and plan.extent(kernel.axes) >= WORK_PER_THREAD
    can_be_read_first = all(isinstance(access, Load) and not access.stage and access.axes <= used for access in apart)
    return axes if apart and is_small and can_be_read_first else ()


def _is_tiny(extent: Size) -> bool:
    return isinstance(extent, int) and extent < SHORTEST_VECTOR


def _runs_along_rows(kernel: Kernel) -> bool:
    """Rows of a few elements would leave most lanes empty, so each lane takes a row of its own instead."""
    return kernel.reduces_innermost and not (_is_tiny(extent_of(kernel.reduced)) and kernel.parallel)


def _overflows_the_cache(kernel: Kernel, plan: Plan) -> bool:
    return (
        plan.extent(kernel.axes) * sum(store.buffer.dtype.itemsize for store in kernel.element_stores)
        >= NON_TEMPORAL_BYTES
    )


def _non_temporal_and_peeled(kernel: Kernel, plan: Plan) -> tuple[bool, bool]:
    """Only aligned stores can go past the cache. Misaligned rows get them by peeling, if they are long."""
    if not _overflows_the_cache(kernel, plan):
        return False, False
    store, inner = kernel.leading_access, kernel.axes[-1]
    if not isinstance(store, Store) or is_multiple(store.offset - inner, WIDEST_VECTOR):
        return True, False
    is_long = plan.size(inner.extent) >= PEELED_ROW
    return is_long, is_long


def _map(kernel: Kernel, plan: Plan) -> Map | Tiles:
    if across := crosswise_axes(kernel):
        return Tiles(across, _overflows_the_cache(kernel, plan))
    if _is_tiny(extent_of(kernel.axes[-1:])):
        return Map(len(kernel.axes), _overflows_the_cache(kernel, plan))
    return Map(1, *_non_temporal_and_peeled(kernel, plan))


def _pieces(kernel: Kernel, plan: Plan, tasks: int) -> int:
    """Into how many pieces to cut each of `tasks`, so that every thread has about as much to do."""
    threads = min(torch.get_num_threads(), threads_for(kernel, plan))
    return 1 if tasks % threads == 0 or tasks >= 4 * threads else threads


def worth_keeping(kernel: Kernel) -> list[Scalar]:
    return [scalar for scalar in handed_on(kernel) if cost_of(scalar) >= WORTH_KEEPING]


def _room(kernel: Kernel, plan: Plan) -> int:
    """How many elements to keep on the stack for each costly value of a row, or 0 to compute them again.

    It is one of two sizes, so that a row's length can vary without compiling.
    """
    element_bytes = sum(scalar.dtype.itemsize for scalar in worth_keeping(kernel))
    if len(kernel.reduced) > 1 or not element_bytes:
        return 0
    most = KEPT_BYTES // element_bytes
    return next((room for room in (min(CACHED_ROW, most), most) if plan.extent(kernel.reduced) <= room), 0)


def _plan_rows(kernel: Kernel, plan: Plan, may_split: bool) -> None:
    is_cached, room = plan.extent(kernel.reduced) <= CACHED_ROW, _room(kernel, plan)
    pieces = _pieces(kernel, plan, plan.extent(kernel.parallel)) if may_split and not is_cached else 1
    if pieces == 1:
        plan.add(
            kernel if is_cached or room else merge_passes(kernel), Rows(room, *_non_temporal_and_peeled(kernel, plan))
        )
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(merge_passes(kernel), size, (), plan.prefix)
    plan.add(split.partial, Rows(0, _overflows_the_cache(split.partial, plan), pieces=size))
    plan_after_pieces(split, plan, plan_kernel)


def _plan_rows_and_columns(kernel: Kernel, plan: Plan) -> None:
    if len(kernel.reduced) > 1 or plan.extent(kernel.reduced) > CACHED_ROW or not _runs_along_rows(kernel):
        plan_separately(kernel, plan, plan_kernel)
        return
    # A carrier sums its rows one after another in float32, so it takes few enough of them not to drift.
    threads = min(torch.get_num_threads(), threads_for(kernel, plan))
    carriers = plan.tuned("carriers", threads * -(-plan.extent(kernel.parallel) // (128 * threads)) or 1)
    split = carry_columns(kernel, carriers, plan.prefix)
    plan.add(split.partial, Rows(_room(kernel, plan), _overflows_the_cache(kernel, plan), carriers=carriers))
    plan_after_pieces(split, plan, plan_kernel)


def _plan_columns(kernel: Kernel, plan: Plan, may_split: bool) -> None:
    kept: tuple[Axis, ...] = ()
    if may_split and (kernel.reduces_innermost or plan.extent(kernel.axes[-1:]) < 4 * WIDEST_VECTOR):
        kernel, kept = widened_columns(kernel, plan, WIDEST_VECTOR)
    tiles = plan.extent(kernel.parallel[:-1]) * -(-plan.extent(kernel.parallel[-1:]) // COLUMN_TILE)
    if kept:
        tiles = plan.extent(kernel.parallel[:-1])
    pieces = _pieces(kernel, plan, tiles) if may_split and plan.extent(kernel.reduced) >= 64 else 1
    if pieces == 1 and not kept:
        plan.add(kernel, Columns())
        return
    size = plan.tuned("pieces", pieces)
    split = split_rows(kernel, size, kept, plan.prefix)
    plan.add(split.partial, Columns(size))
    plan_after_pieces(split, plan, plan_kernel)

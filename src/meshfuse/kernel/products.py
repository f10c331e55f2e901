"""Sees a kernel as a skinny product: a few rows of activations against a large matrix of weights.

Nothing here knows a weight's format. A weight is any scalar, so it may unpack and scale what it loads, or pick its
matrix by an index. An activation may have inner reductions, as a norm does: that is the *prologue*. The kernel's
stores are the *epilogue*.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from meshfuse.graph.combiners import DOT, Dot, SoftAverage
from meshfuse.graph.symbolic import Axis, hint, is_fixed_below, leaves_of
from meshfuse.kernel.axes import coalesce, fold_at_seams, unroll
from meshfuse.kernel.ir import Kernel, Store, digits_of, extent_of, flat_position, scalars_of, stride_along
from meshfuse.kernel.scalars import Buffer, Load, Part, Reduction, Rewriter, Scalar, load, walk
from meshfuse.kernel.scopes import Scope
from meshfuse.kernel.split import Scratch
from meshfuse.support.concurrency import cached_property

_MOST_IN_A_WORD = 16  # weights that one load may be unpacked into


@dataclass(frozen=True)
class Product:
    """Each list of axes runs from the outermost in the weights' memory to the innermost."""

    kernel: Kernel
    batch: tuple[Axis, ...]  # both operands vary along these
    rows: tuple[Axis, ...]  # the weights do not
    columns: tuple[Axis, ...]  # only the weights do
    depth: tuple[Axis, ...]  # the summed ones
    stored_weights: Load  # the load that makes up most of the traffic

    @property
    def dots(self) -> list[Reduction]:
        return self.kernel.row_reductions

    @property
    def dtype(self) -> torch.dtype:
        return self.dots[0].operands[0].dtype

    @cached_property
    def activations(self) -> list[Scalar]:
        return list(dict.fromkeys(scalar for dot in self.dots for scalar in dot.operands[::2]))

    @cached_property
    def weights(self) -> list[Scalar]:
        return list(dict.fromkeys(scalar for dot in self.dots for scalar in dot.operands[1::2]))

    @cached_property
    def weight_loads(self) -> list[Load]:
        return [scalar for scalar in walk(self.weights) if isinstance(scalar, Load)]

    @cached_property
    def prologue(self) -> list[Kernel]:
        """For each inner scope, a kernel of one row that has its reductions."""
        scopes = (scope for scope in self.kernel.scopes if scope.over.isdisjoint(self.kernel.axes))
        return [_row_kernel(self.kernel, scope) for scope in scopes]

    @property
    def runs_along_columns(self) -> bool:
        """Whether neighbouring weights in memory belong to neighbouring columns."""
        return stride_along(self.stored_weights, self.columns[-1]) == 1

    @property
    def loads_activations(self) -> bool:
        """Whether they lie in memory as they are needed."""
        return all(isinstance(x, Load) and stride_along(x, self.depth[-1]) == 1 for x in self.activations)


def has_products(kernel: Kernel) -> bool:
    """Whether it has a product or attention in it."""
    return any(isinstance(reduction.combiner, Dot | SoftAverage) for reduction in kernel.reductions)


def pairs_of(dot: Reduction) -> list[tuple[Scalar, Scalar]]:
    """Each activation with its weight."""
    return list(zip(dot.operands[::2], dot.operands[1::2]))


def axes_in(scalars: Iterable[Scalar]) -> frozenset[Axis]:
    return frozenset().union(*(scalar.axes for scalar in scalars))


def largest_load(scalars: Sequence[Scalar]) -> Load | None:
    """A lookup in a table, such as a codebook, touches few bytes however many positions it has."""

    def touched_bytes(load: Load) -> int:
        own_axes = [leaf for leaf in leaves_of(load.offset) if isinstance(leaf, Axis)]
        return hint(extent_of(own_axes)) * load.dtype.itemsize

    return max((scalar for scalar in walk(scalars) if isinstance(scalar, Load)), key=touched_bytes, default=None)


def in_order_of(load: Load, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes that the load does not vary along, and then the others as its memory has them."""
    order = digits_of(load.offset)
    return tuple(sorted(axes, key=lambda axis: order.index(axis) if axis in order else -1))


@functools.lru_cache(maxsize=256)
def as_product(kernel: Kernel) -> Product | None:
    dots = kernel.row_reductions
    if not dots or any(dot.combiner is not DOT for dot in dots) or len(kernel.row_stores) < len(kernel.stores):
        return None
    activations, weights = ([x for dot in dots for x in dot.operands[side::2]] for side in (0, 1))
    stored_weights = largest_load(weights)
    if stored_weights is None or any(weight.stage for weight in weights) or len({x.dtype for x in weights}) > 1:
        return None
    in_activations, in_weights = axes_in(activations), axes_in(weights)
    parallel = in_order_of(stored_weights, kernel.parallel)
    batch = tuple(axis for axis in parallel if axis in in_weights and axis in in_activations)
    rows = tuple(axis for axis in parallel if axis not in in_weights)
    columns = tuple(axis for axis in parallel if axis in in_weights and axis not in in_activations)
    if not columns or not _has_only_a_prologue(kernel, activations, frozenset(batch + rows)):
        return None
    return Product(kernel, batch, rows, columns, in_order_of(stored_weights, kernel.reduced), stored_weights)


def _has_only_a_prologue(kernel: Kernel, activations: Sequence[Scalar], row_axes: frozenset[Axis]) -> bool:
    """Whether every reduction but the dots gives one value for each row, which only the activations use."""
    others = {scalar for scalar in walk(activations) if isinstance(scalar, Reduction)}
    in_epilogue = walk(scalars_of(kernel.stores), lambda scalar: isinstance(scalar, Reduction))
    is_per_row = all(other.over.isdisjoint(kernel.axes) and other.axes <= row_axes for other in others)
    return is_per_row and all(x in kernel.row_reductions for x in in_epilogue if isinstance(x, Reduction))


def _row_kernel(kernel: Kernel, scope: Scope) -> Kernel:
    """Its stores only name the results, and are never made."""
    axes = tuple(axis for axis in kernel.inner_axes if axis in scope.over)
    parts = [Part(reduction, 0) for reduction in scope.reductions]
    return Kernel(axes, axes, tuple(Store(Buffer("unused", part.dtype), 0, part, frozenset()) for part in parts))


@functools.lru_cache(maxsize=256)
def unpacked(kernel: Kernel) -> Kernel:
    """Writes out each short axis whose weights all come from one load, so that every stored word is read once."""
    product = as_product(kernel)
    if product is None:
        return kernel
    packed = [
        axis
        for axis in (*product.depth, *product.columns)
        if axis not in product.stored_weights.axes and is_fixed_below(axis.extent, _MOST_IN_A_WORD + 1)
    ]
    for changed in (*(coalesce(unroll(kernel, axis)) for axis in packed[-1:]), fold_at_seams(kernel, shortest_run=1)):
        if changed != kernel and as_product(changed):
            return unpacked(changed)
    return kernel


@functools.lru_cache(maxsize=256)
def store_activations(product: Product, prefix: str) -> tuple[list[Kernel], Scratch]:
    """A kernel that stores the activations in the order of the weights, and the product that loads them."""
    used = axes_in(product.activations)
    axes = (*(axis for axis in product.batch + product.rows if axis in used), *product.depth)
    saved = [
        Store(Buffer(f"{prefix}activation{number}", x.dtype), flat_position(axes), x, frozenset(axes))
        for number, x in enumerate(product.activations)
    ]
    loaded = {store.value: load(store.buffer, store.offset) for store in saved}
    dots: dict[Scalar, Scalar] = {
        dot: Reduction(DOT, tuple(x for pair in pairs_of(dot) for x in (loaded[pair[0]], pair[1])), dot.over)
        for dot in product.dots
    }
    kernels = [Kernel(axes, (), tuple(saved)), product.kernel.rewritten(Rewriter(known=dots))]
    return kernels, tuple((store.buffer, extent_of(axes)) for store in saved)

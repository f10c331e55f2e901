"""Sees a kernel as a large product: tiles of one or two contractions, and an *epilogue* that maps or reduces them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import SUM, one_by_one
from meshfuse.graph.symbolic import Axis, Size, ceil_div, substitute
from meshfuse.kernel.axes import coalesce, in_memory_order
from meshfuse.kernel.ir import Access, Kernel, Store, digits_of, extent_of, flat_position, scalars_of, stride_along
from meshfuse.kernel.scalars import (
    TRUE,
    Apply,
    Buffer,
    Contraction,
    Load,
    Rewriter,
    Scalar,
    axes_of,
    load,
    looked_up_in,
    walk,
)
from meshfuse.kernel.split import Scratch, piece_axis
from meshfuse.support.concurrency import cached_property

_MOST_CONTRACTIONS = 2  # which share their left operand, as the two sides of a gate do
LINE_ELEMENTS = 64  # a copy's rows start at multiples of this, since those that straddle cache lines are slow


@dataclass(frozen=True)
class Operand:
    """A batch of matrices in memory. Its *lines* are the left operand's rows, or the right operand's columns."""

    load: Load
    batch: tuple[Axis, ...]
    lines: tuple[Axis, ...]
    depth: Axis

    @property
    def is_gathered(self) -> bool:
        """Whether an index tensor says where each line starts."""
        return bool(looked_up_in(self.load.offset))

    @property
    def start(self) -> Size:
        return substitute(self.load.offset, dict.fromkeys((*self.batch, *self.lines, self.depth), 0))

    @cached_property
    def strides(self) -> tuple[Size | None, ...]:
        """Between matrices, between lines and along the depth. None where no one stride describes it."""
        return tuple(stride_over(self.load, axes) for axes in (self.batch, self.lines, (self.depth,)))

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory belong to neighbouring lines."""
        return self.strides[2] != 1 and self.strides[1] == 1


@dataclass(frozen=True)
class LargeProduct:
    """Each list of axes runs from the outermost to the innermost."""

    kernel: Kernel
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def contractions(self) -> list[Contraction]:
        return self.kernel.contractions

    @property
    def depth(self) -> Axis:
        (axis,) = axes_of(self.contractions[0].along)
        return axis

    @property
    def ends(self) -> Load | None:
        """Of the groups of rows, if each group has a right operand of its own."""
        ends = self.contractions[0].ends
        return ends if isinstance(ends, Load) else None

    @property
    def groups(self) -> tuple[Axis, ...]:
        return tuple(self.ends.axes) if self.ends else ()

    @cached_property
    def left(self) -> Operand:
        return self._operand(self.contractions[0].left, self.batch, self.rows)

    @cached_property
    def rights(self) -> list[Operand]:
        return [self._operand(each.right, self.batch + self.groups, self.columns) for each in self.contractions]

    def _operand(self, scalar: Scalar, batch: tuple[Axis, ...], lines: tuple[Axis, ...]) -> Operand:
        assert isinstance(scalar, Load)
        return Operand(scalar, batch, lines, self.depth)

    @cached_property
    def epilogue(self) -> list[Scalar]:
        """The contractions, and all that is not inside them."""
        return walk(scalars_of(self.kernel.stores), lambda scalar: isinstance(scalar, Contraction))

    @cached_property
    def whole_tile_accesses(self) -> list[Access]:
        """Those of the epilogue that vary along both the rows and the columns."""
        loads = [scalar for scalar in self.epilogue if isinstance(scalar, Load)]
        return [*(each for each in loads if self.fills_tiles(each)), *self.kernel.element_stores]

    def fills_tiles(self, scalar: Scalar) -> bool:
        return not scalar.axes.isdisjoint(self.rows) and not scalar.axes.isdisjoint(self.columns)

    @cached_property
    def results(self) -> Sequence[Scalar]:
        """The values that the rest of the epilogue starts from: each contraction as it is first rounded to 16 bits.

        They are the contractions themselves if anything else uses those, or if rounding waits for a whole tile.
        """
        unrounded: set[Scalar] = set(self.contractions)
        rounded = []
        for scalar in self.epilogue:
            if not unrounded.isdisjoint(scalar.children):
                if isinstance(scalar, Apply) and scalar.primitive is P.cast and scalar.dtype.itemsize == 2:
                    rounded.append(scalar)
                else:
                    unrounded.add(scalar)
        before = walk(rounded, lambda scalar: isinstance(scalar, Contraction))
        is_early = not any(isinstance(scalar, Load) and self.fills_tiles(scalar) for scalar in before)
        is_all = unrounded.isdisjoint(walk(scalars_of(self.kernel.stores), rounded.__contains__))
        is_float = all(scalar.dtype.is_floating_point for scalar in rounded)
        return (
            rounded
            if is_early and is_all and is_float and len(rounded) == len(self.contractions)
            else self.contractions
        )


def stride_over(access: Access, axes: Sequence[Axis]) -> Size | None:
    """Along some axes taken as one."""
    strides = [stride_along(access, axis) for axis in axes]
    for (outer, _), (inner, axis) in itertools.pairwise(zip(strides, axes)):
        if inner is None or outer != inner * axis.extent:
            return None
    return strides[-1] if axes else 0


@functools.lru_cache(maxsize=256)
def as_large_product(kernel: Kernel) -> LargeProduct | None:
    if not 0 < len(kernel.contractions) <= _MOST_CONTRACTIONS:
        return None
    first, *others = kernel.contractions
    batch, rows, columns = (tuple(digits_of(index)) for index in first.at)
    if sorted(batch + rows + columns, key=str) != sorted(kernel.axes, key=str) or not rows or not columns:
        return None
    if first.at[:2] != (flat_position(batch), flat_position(rows)):
        return None
    for other in others:
        if (other.left, other.along, other.at[:2], other.ends) != (first.left, first.along, first.at[:2], first.ends):
            return None
    if any(axes_of(each.at[2] - flat_position(columns)) for each in kernel.contractions):
        return None
    product = LargeProduct(kernel, batch, rows, columns)
    are_alike = len({(right.is_transposed, right.strides[0] == 0) for right in product.rights}) == 1
    return product if are_alike and _reduces_tiles_alone(product) else None


def _reduces_tiles_alone(product: LargeProduct) -> bool:
    """Whether each tile can leave its share of every reduction, and nothing but the last step needs their totals."""
    kernel = product.kernel
    if not kernel.reduced:
        return not kernel.reductions
    reduced = frozenset(kernel.reduced)
    is_along_a_side = reduced == frozenset(product.columns) or (reduced == frozenset(product.rows) and not product.ends)
    is_one_round = all(each.over == reduced and each.stage == 1 for each in kernel.reductions)
    waits_for_totals = any(store.stage for store in kernel.element_stores)
    return is_along_a_side and is_one_round and not waits_for_totals and not kernel.column_stores


def copy_operands(product: LargeProduct, operands: Sequence[Operand], prefix: str) -> tuple[list[Kernel], Scratch]:
    """Maps that copy the operands so that every line starts aligned, and the product that reads the copies."""
    copies: list[Kernel] = []
    copied: dict[Scalar, Scalar] = {}
    scratch: Scratch = ()
    for number, operand in enumerate(operands):
        outer, inner = operand.lines, (operand.depth,)
        if operand.is_transposed:
            outer, inner = inner, outer
        outer = (*(operand.batch if operand.strides[0] != 0 else ()), *outer)
        pitch = ceil_div(extent_of(inner), LINE_ELEMENTS) * LINE_ELEMENTS
        buffer = Buffer(f"{prefix}operand{number}", operand.load.dtype)
        store = Store(
            buffer, flat_position(outer) * pitch + flat_position(inner), operand.load, frozenset(outer + inner)
        )
        copies.append(coalesce(Kernel((*outer, *inner), (), (store,))))
        copied[operand.load] = Load(buffer, store.offset, TRUE)
        scratch += ((buffer, extent_of(outer) * pitch),)

    def reading_copies(each: Contraction) -> Contraction:
        left, right = (copied.get(side, side) for side in (each.left, each.right))
        return Contraction(left, right, each.along, each.at, each.ends)

    rewrite = Rewriter(known={each: reading_copies(each) for each in product.contractions})
    return [*copies, product.kernel.rewritten(rewrite)], scratch


def split_depth(product: LargeProduct, pieces: int, prefix: str) -> tuple[Kernel, Kernel, Scratch]:
    """A product that stores the sums of each piece of the depth, and a kernel that adds those in order and goes on."""
    axes = (*product.batch, *product.rows, *product.columns)
    stores, totals = [], {}
    for number, contraction in enumerate(product.contractions):
        buffer = Buffer(f"{prefix}sums{number}", contraction.dtype)
        stores.append(Store(buffer, flat_position((piece_axis(pieces), *axes)), contraction, frozenset(axes)))
        terms = [(load(buffer, piece * extent_of(axes) + flat_position(axes)),) for piece in range(pieces)]
        (totals[contraction],) = one_by_one(SUM, terms)
    finish = coalesce(in_memory_order(product.kernel.rewritten(Rewriter(known=totals))))  # type: ignore[arg-type]
    return Kernel(axes, (), tuple(stores)), finish, tuple((store.buffer, pieces * extent_of(axes)) for store in stores)

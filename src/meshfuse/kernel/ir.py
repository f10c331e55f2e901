"""A kernel: axes, some of them reduced, and the stores that it makes. It says nothing of loops or threads.

The parallel axes number the *rows*, and the reduced axes run along a row. A store is made once an element, once a
row or once a column. The reductions form a tree of scopes, whose shape is the kernel's kind: see scopes.py.

A reduction along the rows is a per-row value for whatever follows. One down the columns may be used only by column
stores. An inner reduction runs over axes of its own, and is a value like any other. A scan runs along the rows too,
and so do the ranks of a selection.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.ir import Accumulation
from meshfuse.graph.symbolic import (
    Axis,
    Size,
    Symbol,
    atoms_of,
    flatten,
    hint,
    leaves_of,
    linear_parts,
    product,
    substitute,
)
from meshfuse.kernel.scalars import (
    TRUE,
    Apply,
    Buffer,
    Checked,
    Constant,
    Contraction,
    Load,
    LookedUp,
    NonNegative,
    Part,
    Position,
    Prefix,
    Ranked,
    Reduction,
    Rewriter,
    Scalar,
    Segment,
    axes_of,
    looked_up_in,
    walk,
)
from meshfuse.kernel.scopes import Kind, Scope, scope_tree
from meshfuse.support.concurrency import cached_property


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Size
    value: Scalar
    axes: frozenset[Axis]  # it is made once for each position along these
    mask: Scalar = TRUE
    accumulation: Accumulation | None = None

    @property
    def scalars(self) -> list[Scalar]:
        return [self.value, self.mask, *(leaf.value for leaf in looked_up_in(self.offset))]

    @property
    def stage(self) -> int:
        return max(scalar.stage for scalar in self.scalars)

    def rewritten(self, rewrite: Rewriter) -> Store:
        offset, axes = rewrite.index(self.offset), rewrite.axes(self.axes)
        return Store(self.buffer, offset, rewrite(self.value), axes, rewrite(self.mask), self.accumulation)


Access = Load | Store


def scalars_of(stores: Iterable[Store]) -> list[Scalar]:
    return [scalar for store in stores for scalar in store.scalars]


def extent_of(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def flat_position(axes: Sequence[Axis]) -> Size:
    return flatten(axes, (axis.extent for axis in axes))


def footprint(access: Access) -> int:
    """About how many bytes it touches."""
    return hint(extent_of(axes_of(access.offset))) * access.buffer.dtype.itemsize


def stride_along(access: Access, axis: Axis) -> Size | None:
    """None if the offset is not linear in the axis."""
    parts = linear_parts(access.offset)
    stride = parts.pop((axis,), 0)
    return None if any(axis in axes_of(atom) for monomial in parts for atom in monomial) else stride


@dataclass(frozen=True)
class Kernel:
    axes: tuple[Axis, ...]  # from the outermost in memory to the innermost
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Kernel, (self.axes, self.reduced, self.stores)

    @cached_property
    def _hash(self) -> int:
        return hash((self.axes, self.reduced, self.stores))

    @property
    def parts(self) -> tuple[Kernel, ...]:
        """As a `Group` has them."""
        return (self,)

    @cached_property
    def parallel(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduced)

    @cached_property
    def scalars(self) -> list[Scalar]:
        return walk(scalars_of(self.stores))

    @cached_property
    def loads(self) -> list[Load]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Load)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *self.stores]

    @cached_property
    def dominant_accesses(self) -> list[Access]:
        """The accesses that make up most of the traffic."""
        counts = [max(hint(extent_of(axes_of(access.offset))), 1) for access in self.accesses]  # a hint may be 0
        largest = max(counts)
        return [access for access, count in zip(self.accesses, counts) if 2 * count > largest]

    @cached_property
    def leading_access(self) -> Access | None:
        """The access whose alignment a row is peeled for. A misaligned store costs far more than a misaligned load."""
        contiguous = [access for access in self.dominant_accesses if stride_along(access, self.axes[-1]) == 1]
        return max(contiguous, key=lambda access: isinstance(access, Store), default=None)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    @cached_property
    def indices(self) -> list[Size]:
        return [index for scalar in self.scalars for index in scalar.indices] + [store.offset for store in self.stores]

    @cached_property
    def symbols(self) -> list[Symbol]:
        extents = [
            atom.extent for index in self.indices for atom in atoms_of(index) if isinstance(atom, Axis | LookedUp)
        ]
        sizes = [*(axis.extent for axis in (*self.axes, *self.inner_axes)), *self.indices, *extents]
        return list(dict.fromkeys(atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Symbol)))

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Reduction)]

    @cached_property
    def prefixes(self) -> list[Prefix]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Prefix)]

    @cached_property
    def rankings(self) -> list[Ranked]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Ranked)]

    @cached_property
    def segments(self) -> list[Segment]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Segment)]

    @cached_property
    def contractions(self) -> list[Contraction]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Contraction)]

    @cached_property
    def spans(self) -> list[frozenset[Axis]]:
        """The sets of its own axes that a reduction, a scan or a selection runs along."""
        spans = [axes_of(prefix.along) for prefix in self.prefixes] + [axes_of(each.rank) for each in self.rankings]
        spans += [reduction.over for reduction in self.reductions]
        return [span for span in dict.fromkeys(spans) if span <= frozenset(self.axes)]

    @cached_property
    def inner_axes(self) -> tuple[Axis, ...]:
        """Those that only an inner reduction, a selection, a segment or a contraction walks over."""
        walkers: list[Reduction | Ranked | Segment | Contraction]
        walkers = [*self.reductions, *self.rankings, *self.segments, *self.contractions]
        overs = (sorted(walker.over, key=lambda axis: axis.key) for walker in walkers)
        return tuple(dict.fromkeys(axis for over in overs for axis in over if axis not in self.axes))

    @cached_property
    def scopes(self) -> list[Scope]:
        """Each after those inside it."""
        return list(dict.fromkeys(scope for root in scope_tree(self.reductions) for scope in root.innermost_first()))

    @cached_property
    def kind(self) -> Kind:
        if any(store.accumulation for store in self.stores):
            return Kind.ACCUMULATION
        if self.contractions:
            return Kind.LARGE_PRODUCT
        if self.segments:
            return Kind.SEGMENTS
        if self.rankings:
            return Kind.SELECTION
        if self.prefixes:
            return Kind.SCAN
        if not self.reduced and not self.scopes:
            return Kind.MAP
        if any(not scope.over <= frozenset(self.axes) for scope in self.scopes):
            return Kind.NESTED
        return Kind.ROWS_AND_COLUMNS if self.column_reductions else Kind.ROWS

    @cached_property
    def row_reductions(self) -> list[Reduction]:
        return [reduction for reduction in self.reductions if reduction.over == frozenset(self.reduced)]

    @cached_property
    def column_reductions(self) -> list[Reduction]:
        outer = (reduction for reduction in self.reductions if reduction.over <= frozenset(self.axes))
        return [reduction for reduction in outer if reduction.over != frozenset(self.reduced)]

    @cached_property
    def element_stores(self) -> list[Store]:
        return [store for store in self.stores if len(store.axes) == len(self.axes)]

    @cached_property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if self.reduced and store.axes == frozenset(self.parallel)]

    @cached_property
    def down(self) -> tuple[Axis, ...]:
        """The parallel axes that its column reductions run along."""
        over = next((reduction.over for reduction in self.column_reductions), frozenset(self.parallel))
        return tuple(axis for axis in self.parallel if axis in over)

    @cached_property
    def sheets(self) -> tuple[Axis, ...]:
        """The other parallel axes. Each position along them has columns of its own, as each sample of a batch may."""
        return tuple(axis for axis in self.parallel if axis not in self.down)

    @cached_property
    def column_stores(self) -> list[Store]:
        return [store for store in self.stores if self.down and store.axes == frozenset(self.sheets + self.reduced)]

    @cached_property
    def colliding(self) -> tuple[Axis, ...]:
        """Of an accumulation: the axes along which two positions may have the same place."""
        (store,) = self.stores
        assert store.accumulation
        return () if store.accumulation.is_unique else tuple(a for a in self.axes if a not in leaves_of(store.offset))

    @property
    def has_ranges_by_lane(self) -> bool:
        """Whether neighbours along the innermost axis have segments of their own, so that no vector can hold them."""
        ends = [end for segment in self.segments for end in (segment.start, segment.stop)]
        return not self.axes or any(self.axes[-1] in end.axes for end in ends)

    @property
    def reduces_innermost(self) -> bool:
        return bool(self.reduced) and self.axes[-1] in self.reduced

    def with_stores(self, stores: Sequence[Store]) -> Kernel:
        """The kernel that makes these stores, over the axes that they need."""
        kernel = replace(self, stores=tuple(stores))
        overs = kernel.spans
        used = frozenset().union(*overs, *(store.axes for store in stores))
        reduced = frozenset(self.reduced) if frozenset(self.reduced) in overs else next(iter(overs), frozenset())
        axes = tuple(axis for axis in self.axes if axis in used)
        if (axes, reduced) == (self.axes, frozenset(self.reduced)):
            return kernel
        return Kernel(axes, tuple(axis for axis in axes if axis in reduced), kernel.stores)

    def rewritten(self, rewrite: Rewriter) -> Kernel:
        def expanded(axes: Iterable[Axis]) -> tuple[Axis, ...]:
            return tuple(digit for axis in axes for digit in digits_of(rewrite.indices.get(axis, axis)))

        stores = tuple(store.rewritten(rewrite) for store in self.stores)
        return Kernel(expanded(self.axes), expanded(self.reduced), stores)

    def __str__(self) -> str:
        return "\n".join(_lines(self))


@dataclass(frozen=True)
class Group:
    """Kernels that do not depend on one another, and run side by side in one launch."""

    parts: tuple[Kernel, ...]

    @cached_property
    def loads(self) -> list[Load]:
        return [load for part in self.parts for load in part.loads]

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(store for part in self.parts for store in part.stores)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for part in self.parts for buffer in part.buffers))

    @cached_property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(symbol for part in self.parts for symbol in part.symbols))

    def __str__(self) -> str:
        return "\nbeside it, ".join(map(str, self.parts))


#: What one statement of the host program launches.
Launchable = Kernel | Group


def together(parts: Sequence[Kernel]) -> Launchable:
    return parts[0] if len(parts) == 1 else Group(tuple(parts))


def digits_of(index: Size) -> list[Axis]:
    """The axes in an index, from the one that moves it most to the one that moves it least."""
    axes = sorted((leaf for leaf in leaves_of(index) if isinstance(leaf, Axis)), key=lambda axis: axis.key)
    if len(axes) < 2:
        return axes
    origin = hint(index)
    return sorted(axes, key=lambda axis: -abs(hint(substitute(index, {axis: 1})) - origin))


def _lines(kernel: Kernel) -> Iterator[str]:
    every_axis = (*kernel.axes, *kernel.inner_axes)
    yield "for " + ", ".join(f"{axis} < {axis.extent}" for axis in every_axis) + ":"
    names: dict[Scalar, str] = {}

    def spell_index(index: Size) -> str:
        return str(substitute(index, {leaf: Symbol(names[leaf.value]) for leaf in looked_up_in(index)}))

    def masked(text: str, mask: Scalar) -> str:
        return text if mask is TRUE else f"{text} if {names[mask]}"

    for scalar in kernel.scalars:
        operands = ", ".join(names[child] for child in scalar.children)
        match scalar:
            case Constant(value):
                names[scalar] = repr(value)
                continue
            case Part(reduction, number):
                names[scalar] = names[reduction] + (f"[{number}]" if len(reduction.dtypes) > 1 else "")
                continue
            case Position(index):
                text = spell_index(index)
            case NonNegative(index):
                text = f"{spell_index(index)} >= 0"
            case Load(buffer, offset, mask):
                text = masked(f"{buffer}[{spell_index(offset)}]", mask)
            case Apply(primitive, _, dtype):
                name = str(dtype).removeprefix("torch.") if primitive.name == "cast" else primitive.name
                text = f"{name}({operands})"
            case Reduction(combiner, _, over):
                text = f"{combiner}({operands}) over " + ", ".join(str(a) for a in every_axis if a in over)
            case Prefix(combiner, _, along, number):
                text = f"running_{combiner}({operands})[{number}] along {along}"
            case Ranked(_, over, rank, number):
                text = f"ranked({operands})[{number}] at {rank} among {sorted(over, key=str)}"
            case Segment(combiner, operand, along, start, stop):
                text = f"{combiner}({names[operand]}) for {along} from {names[start]} to {names[stop]}"
            case Contraction(along=along):
                text = f"contraction({operands}) along {along}"
            case Checked(value, valid):
                text = f"checked({names[value]}, {names[valid]})"
        names[scalar] = f"v{sum(name.startswith('v') for name in set(names.values()))}"
        yield f"    {names[scalar]} = {text}"
    for store in kernel.stores:
        sign = f"{store.accumulation.combiner}=" if store.accumulation else "="
        yield "    " + masked(f"{store.buffer}[{spell_index(store.offset)}] {sign} {names[store.value]}", store.mask)

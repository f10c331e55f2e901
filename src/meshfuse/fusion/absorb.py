"""Fuses around products and selections, by computing a kernel's values again at the loads that read them.

Merging needs each value to be read at the position that made it. These four do not have that:

- An epilogue that reads several results of a product, as RoPE does, or a slice of them. It gets one dot for each.
- A prologue, such as a norm, that is small enough for every block of a product to repeat.
- The scores of attention, each of which is read for every feature of a value.
- The statistics of a row, such as a softmax's, that its keys are made from before a selection.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from meshfuse.fusion.drafts import Draft
from meshfuse.fusion.merge import Memory
from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import DOT, SoftAverage
from meshfuse.graph.ir import Compound
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.symbolic import Axis, hint, total, unflatten
from meshfuse.kernel.attention import as_attention
from meshfuse.kernel.axes import coalesce, fold_at_seams, split_at_reshapes
from meshfuse.kernel.ir import Kernel, Store, digits_of, extent_of, flat_position, scalars_of
from meshfuse.kernel.products import Product, as_product, has_products
from meshfuse.kernel.scalars import TRUE, Apply, Buffer, Load, Ranked, Reduction, Rewriter, Scalar, walk
from meshfuse.kernel.scopes import Kind

_MOST_DOTS = 8  # in one kernel, each of which needs its own accumulators
_MOST_REPEATED_WORK = 1 << 18  # instructions of a prologue; a block takes about as long over them as a launch takes
_TYPICAL_ROWS = 16  # a symbolic count may have been traced at a size that goes to the library

Absorb = Callable[[Kernel, Sequence[Kernel]], Sequence[Kernel | None]]


def absorb_around_products(steps: Sequence[Draft], memory: Memory, held: Collection[Buffer]) -> None:
    """A step that is absorbed by all its readers is left with no nodes. `held` buffers must be stored."""
    for absorb in (_as_scores, _as_dots_of_epilogues, _as_prologues):
        _absorb_all(absorb, steps, memory, held)


def absorb_into_selections(steps: Sequence[Draft], memory: Memory, held: Collection[Buffer]) -> None:
    _absorb_all(_as_statistics_of_keys, steps, memory, held)


def _absorb_all(absorb: Absorb, steps: Sequence[Draft], memory: Memory, held: Collection[Buffer]) -> None:
    for producer in steps:
        kernel = producer.kernel if producer.nodes else None
        if kernel and not kernel.kind.is_ordered and all(_can_be_redone(store, held) for store in kernel.stores):
            _try_absorbing(producer, absorb, steps, memory)


def _try_absorbing(producer: Draft, absorb: Absorb, steps: Sequence[Draft], memory: Memory) -> None:
    assert producer.kernel
    stored = {store.buffer for store in producer.kernel.stores}
    users = sorted((user for user in producer.needed_by if user.nodes), key=lambda user: user.time)
    readers = {user: user.kernel for user in users if user.kernel and not stored.isdisjoint(user.kernel.buffers)}
    loads = [load for kernel in readers.values() for load in kernel.loads if load.buffer in stored]
    if not loads or any(reader.device != producer.device for reader in readers):
        return
    kernels = absorb(producer.kernel, list(readers.values()))
    if not kernels or not all(kernels) or not _inputs_last(producer, [*readers][-1], steps, memory):
        return
    for reader, kernel in zip(readers, kernels):
        reader.kernel, reader.nodes = kernel, producer.nodes + reader.nodes
        reader.boundaries = producer.boundaries | reader.boundaries
        _add_needs(reader, producer.needs)
    for writer in (user for user in users if user not in readers):  # it overwrites what the readers now read
        _add_needs(writer, readers)
    for need in producer.needs:
        need.needed_by.discard(producer)
    for user in users:
        user.needs.discard(producer)
    producer.nodes = []


def _add_needs(step: Draft, needs: Iterable[Draft]) -> None:
    for need in needs:
        step.needs.add(need)
        need.needed_by.add(step)


def _inputs_last(producer: Draft, last_reader: Draft, steps: Sequence[Draft], memory: Memory) -> bool:
    """Whether what the producer loads is unchanged until its last reader has ended."""
    assert producer.kernel
    loaded = {memory.storage_of(load.buffer) for load in producer.kernel.loads}
    # A collective's result may be the peers' memory, which is slow to read and does not last.
    if any(isinstance(op := need.nodes[0].op, Collective) and op.is_fused for need in producer.needs if need.nodes):
        return False
    for step in steps:
        if step.nodes and producer.time < step.time <= last_reader.time:
            if isinstance(op := step.nodes[0].op, Compound) and op.mutates:
                return False
            if step.kernel and any(memory.storage_of(store.buffer) in loaded for store in step.kernel.stores):
                return False
    return True


def _can_be_redone(store: Store, held: Collection[Buffer]) -> bool:
    """Whether it fills a dense temporary, so that an offset tells the position."""
    digits = digits_of(store.offset)
    is_dense = store.offset == flat_position(digits) and frozenset(digits) == store.axes
    return is_dense and store.mask is TRUE and store.buffer not in held


def _redone(producer: Kernel, reader: Kernel, summed: Sequence[Axis]) -> tuple[Store, ...] | None:
    """The reader's stores, with each of the producer's values in place of its load, reducing over `summed` instead."""
    stores = {store.buffer: store for store in producer.stores}
    if any(load.mask is not TRUE for load in reader.loads if load.buffer in stores):
        return None
    rebind = Rewriter(dict(zip(producer.reduced, summed)))
    with_own_axes = Rewriter(known={reduction: rebind(reduction) for reduction in producer.reductions})

    def redo(scalar: Scalar) -> Scalar:
        if not isinstance(scalar, Load) or scalar.buffer not in stores:
            return scalar
        digits = digits_of(stores[scalar.buffer].offset)
        position = dict(zip(digits, unflatten(scalar.offset, [axis.extent for axis in digits])))
        return Rewriter(position)(with_own_axes(stores[scalar.buffer].value))

    return reader.rewritten(Rewriter(replace=redo)).stores


def _with_inner_scope(producer: Kernel, reader: Kernel) -> Kernel | None:
    stores = _redone(producer, reader, [Axis(f"{axis.name}e", axis.extent) for axis in producer.reduced])
    return split_at_reshapes(replace(reader, stores=stores)) if stores else None


def _as_scores(producer: Kernel, readers: Sequence[Kernel]) -> Sequence[Kernel | None]:
    if (
        len(readers) > 1
        or readers[0].kind.is_ordered
        or [reduction.combiner for reduction in producer.reductions] != [DOT]
    ):
        return ()
    if not any(isinstance(reduction.combiner, SoftAverage) for reduction in readers[0].reductions):
        return ()
    kernel = _with_inner_scope(producer, readers[0])
    return [kernel if kernel and as_attention(kernel) else None]


def _as_dots_of_epilogues(producer: Kernel, readers: Sequence[Kernel]) -> Sequence[Kernel | None]:
    product = as_product(producer)
    if product is None or any(reader.kind is not Kind.MAP and not as_product(reader) for reader in readers):
        return ()
    # Folding a cat away leaves each of its pieces a load without a mask.
    readers = [
        reader if reader.reduced else coalesce(fold_at_seams(split_at_reshapes(reader), shortest_run=1))
        for reader in readers
    ]
    stored = {store.buffer for store in producer.stores}
    offsets_read = [{load.offset for load in reader.loads if load.buffer in stored} for reader in readers]
    redone = total(len(offsets) * extent_of(reader.parallel) for reader, offsets in zip(readers, offsets_read))
    if hint(redone) > hint(extent_of(producer.parallel)):
        return ()
    return [_with_dots(product, reader) for reader in readers]


def _with_dots(product: Product, reader: Kernel) -> Kernel | None:
    summed = reader.reduced or product.kernel.reduced
    if [axis.extent for axis in summed] != [axis.extent for axis in product.kernel.reduced] or not reader.parallel:
        return None
    stores = _redone(product.kernel, reader, summed)
    kernel = stores and split_at_reshapes(Kernel((*reader.parallel, *summed), summed, stores))
    result = as_product(kernel) if kernel else None
    if result is None or len(result.dots) > _MOST_DOTS or extent_of(result.rows) != extent_of(product.rows):
        return None
    return result.kernel


def _as_prologues(producer: Kernel, readers: Sequence[Kernel]) -> Sequence[Kernel | None]:
    if has_products(producer) or producer.column_reductions:
        return ()
    return [_with_prologue(producer, product) if (product := as_product(reader)) else None for reader in readers]


def _with_prologue(producer: Kernel, product: Product) -> Kernel | None:
    stored = {store.buffer for store in producer.stores}
    elsewhere = walk([*product.weights, *scalars_of(product.kernel.stores)], lambda x: isinstance(x, Reduction))
    if any(isinstance(scalar, Load) and scalar.buffer in stored for scalar in elsewhere):
        return None
    kernel = _with_inner_scope(producer, product.kernel)
    result = as_product(kernel) if kernel else None
    return kernel if result and _repeated_work(result) <= _MOST_REPEATED_WORK else None


def _as_statistics_of_keys(producer: Kernel, readers: Sequence[Kernel]) -> Sequence[Kernel | None]:
    reader, *others = readers
    if others or reader.kind is not Kind.SELECTION or producer.kind is not Kind.ROWS or has_products(producer):
        return ()
    among, stored = list(reader.rankings[0].over), {store.buffer for store in producer.stores}
    if producer.element_stores or [axis.extent for axis in producer.reduced] != [axis.extent for axis in among]:
        return ()
    after = walk(scalars_of(reader.stores), lambda scalar: isinstance(scalar, Ranked))
    loads = [load for load in reader.loads if load.buffer in stored]
    if any(load in after or not load.axes <= frozenset(reader.parallel) for load in loads):
        return ()
    stores = _redone(producer, reader, among)
    return [replace(reader, stores=stores) if stores else None]


def _repeated_work(product: Product) -> int:
    """About how many instructions it takes to compute all the activations of one matrix."""
    rows, work = extent_of(product.rows), 0
    for scalar in walk(product.activations):
        cost = scalar.primitive.cost if isinstance(scalar, Apply) and scalar.primitive is not P.cast else 0
        along_a_row = scalar.axes.difference(product.batch, product.rows)
        work += (cost + isinstance(scalar, Load)) * hint(extent_of(along_a_row))
    return work * (rows if isinstance(rows, int) else min(hint(rows), _TYPICAL_ROWS))

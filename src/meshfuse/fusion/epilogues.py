"""Merges a large product's kernel with one that reads its results, or with one that gathers its rows."""

from collections.abc import Iterator

from meshfuse.fusion.merge import Memory, merge, overwrites_safely
from meshfuse.graph.symbolic import exact_quotient, unflatten
from meshfuse.kernel.axes import fold, fold_at_seams, split_at_reshapes
from meshfuse.kernel.ir import Kernel, digits_of, flat_position
from meshfuse.kernel.large_products import as_large_product
from meshfuse.kernel.products import has_products
from meshfuse.kernel.scalars import TRUE, Load, Rewriter, walk
from meshfuse.kernel.scopes import Kind


def with_epilogue(product: Kernel, reader: Kernel, memory: Memory) -> Kernel | None:
    if reader.kind not in (Kind.MAP, Kind.ROWS, Kind.LARGE_PRODUCT) or has_products(reader):
        return None
    for earlier, later in _forms(product, reader):
        merged = merge(earlier, later, memory)
        if isinstance(merged, Kernel) and as_large_product(merged):
            return merged
    return None


def _forms(product: Kernel, reader: Kernel) -> Iterator[tuple[Kernel, Kernel]]:
    yield product, reader
    if (folded := fold_at_seams(split_at_reshapes(reader))) != reader:  # it makes both halves of a gate's gradient
        yield product, folded
    seen = as_large_product(product)
    if seen and not product.reduced and (half := exact_quotient(seen.columns[0].extent, 2)) not in (None, 1):
        yield fold(product, seen.columns[0], 2, half), reader  # it reads both halves of a gate


def with_gathered_rows(kernel: Kernel, gather: Kernel, memory: Memory) -> Kernel | None:
    """The product that loads its left operand's rows from where `gather` would have copied them."""
    product, (store, *others) = as_large_product(kernel), gather.stores
    digits = digits_of(store.offset)
    is_a_copy = gather.kind is Kind.MAP and isinstance(store.value, Load) and store.value.mask is store.mask is TRUE
    if not product or product.batch or others or not is_a_copy or store.offset != flat_position(digits):
        return None
    if memory.is_partial(store.buffer) or frozenset(digits) != store.axes:
        return None
    position = unflatten(product.left.load.offset, [axis.extent for axis in digits])
    gathered = Rewriter(dict(zip(digits, position)))(store.value)
    merged = kernel.rewritten(Rewriter(known={product.left.load: gathered}))
    result = as_large_product(merged)
    if not result or not result.left.is_gathered or store.buffer in merged.buffers:
        return None
    has_whole_rows = not any(product.depth in scalar.axes for scalar in walk(gathered.children))
    return merged if has_whole_rows and result.left.strides[2] == 1 and overwrites_safely(merged, memory) else None

"""Strips a kernel of all that is particular to where it is launched, so that equal kernels compile once."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from meshfuse.graph.symbolic import Size, Symbol, is_nonnegative, linear_parts
from meshfuse.kernel.axes import in_memory_order, tidy
from meshfuse.kernel.ir import Access, Kernel, Launchable, Store, together
from meshfuse.kernel.scalars import TRUE, Buffer, Load, Rewriter, Scalar, Space
from meshfuse.kernel.specialize import with_sizes

_KEPT_ALIGNMENT = 64  # bytes


@dataclass(frozen=True)
class Canonical:
    kernel: Launchable
    arguments: list[tuple[Buffer, Size]]  # for each of its buffers, the original and the element it starts at
    sizes: list[Symbol]  # for each of its symbols, the original


def canonicalize(
    kernel: Launchable, storage_of: Callable[[Buffer], Hashable], is_by_value: Callable[[Buffer], bool]
) -> Canonical:
    kernel = together([tidy(in_memory_order(part)) for part in kernel.parts])
    written = {storage_of(store.buffer) for store in kernel.stores}
    accesses = Counter(storage_of(access.buffer) for part in kernel.parts for access in part.accesses)
    renamed: dict[tuple[Hashable, Size], Buffer] = {}
    originals: dict[Buffer, tuple[Buffer, Size]] = {}

    def moved(access: Access) -> tuple[Buffer, Size]:
        storage, by_value = storage_of(access.buffer), is_by_value(access.buffer)
        start = _start(access) if accesses[storage] == 1 or by_value else 0
        if (storage, start) not in renamed:
            name = f"{'out' if storage in written else 'in'}{len(renamed)}"
            renamed[storage, start] = Buffer(name, access.buffer.dtype, Space.ARGUMENT if by_value else Space.GLOBAL)
            originals[renamed[storage, start]] = access.buffer, start
        return renamed[storage, start], access.offset - start

    def move_load(scalar: Scalar) -> Scalar:
        return Load(*moved(scalar), scalar.mask) if isinstance(scalar, Load) else scalar

    def move_store(store: Store) -> Store:
        buffer, offset = moved(store)
        return replace(store, buffer=buffer, offset=offset)

    def with_new_buffers(part: Kernel) -> Kernel:
        part = part.rewritten(Rewriter(replace=move_load))
        return replace(part, stores=tuple(map(move_store, part.stores)))

    kernel = together([with_new_buffers(part) for part in kernel.parts])
    symbols = {Symbol(f"n{number}", s.minimum, s.hint): s for number, s in enumerate(kernel.symbols)}
    kernel = together([_with_new_names(part, {old: new for new, old in symbols.items()}) for part in kernel.parts])
    return Canonical(kernel, [originals[buffer] for buffer in kernel.buffers], [symbols[s] for s in kernel.symbols])


def _with_new_names(kernel: Kernel, symbols: Mapping[Symbol, Size]) -> Kernel:
    names = {axis: f"{'r' if axis in kernel.reduced else 'i'}{number}" for number, axis in enumerate(kernel.axes)}
    names |= {axis: f"e{number}" for number, axis in enumerate(kernel.inner_axes)}
    return kernel.rewritten(with_sizes(kernel, symbols, names))


def _start(access: Access) -> Size:
    """The part of an offset that can be added to the pointer instead, without hiding its alignment."""
    parts = linear_parts(access.offset)
    start = parts.pop((), 0)
    if not parts:
        return start
    if not isinstance(start, int) or access.mask is not TRUE or not is_nonnegative(access.offset - start):
        return 0
    return start - start % (_KEPT_ALIGNMENT // access.buffer.dtype.itemsize)

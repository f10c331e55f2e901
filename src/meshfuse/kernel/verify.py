"""The invariants of a kernel."""

from collections.abc import Iterator

import torch

from meshfuse.graph import primitives as P
from meshfuse.kernel.ir import Kernel, Store
from meshfuse.kernel.scalars import Apply, Load, axes_of
from meshfuse.kernel.split import piece_axis


def verify(kernel: Kernel) -> Kernel:
    if problem := next(_problems(kernel), None):
        raise AssertionError(f"a kernel {problem}:\n{kernel}")
    return kernel


def _problems(kernel: Kernel) -> Iterator[str]:
    axes = frozenset(kernel.axes)
    if len({axis.name for axis in kernel.axes}) < len(kernel.axes):
        yield "has two axes of one name"
    if kernel.reduced != tuple(axis for axis in kernel.axes if axis in kernel.reduced):
        yield "reduces axes that are not its own, or not in its order"
    for store in kernel.stores:
        yield from _problems_of_store(kernel, store)
    for scope in kernel.scopes:
        if scope.over & axes and scope.over not in (frozenset(kernel.reduced), frozenset(kernel.down)):
            yield "has a reduction that runs neither along its rows, nor down its columns, nor over axes of its own"
    if kernel.kind.is_ordered and any(span != frozenset(kernel.reduced) for span in kernel.spans):
        yield "has a scan, a selection or a reduction that does not run along its rows"
    for scalar in kernel.scalars:
        if isinstance(scalar, Load) and scalar.mask.dtype != torch.bool:
            yield f"masks a load of {scalar.buffer} by a value that is not bool"
        if isinstance(scalar, Apply):
            values = scalar.operands[1:] if scalar.primitive is P.where else scalar.operands
            if len({value.dtype for value in values}) > 1:
                yield f"mixes dtypes in {scalar.primitive}"


def _problems_of_store(kernel: Kernel, store: Store) -> Iterator[str]:
    if store.axes not in (
        frozenset(kernel.axes),
        frozenset(kernel.parallel),
        frozenset(kernel.sheets + kernel.reduced),
    ):
        yield f"stores {store.buffer} neither once an element, nor once a row, nor once a column"
    varies_along = axes_of(store.offset).union(*(scalar.axes for scalar in store.scalars))
    # The number of a piece is no axis of the kernel: the schedule gives it its value.
    if unbound := [axis for axis in varies_along - store.axes if axis != piece_axis(axis.extent)]:
        yield f"stores to {store.buffer} a value that depends on {sorted(map(str, unbound))}, which nothing binds"
    if store.value.dtype != store.buffer.dtype:
        yield f"stores a {store.value.dtype} to {store.buffer}, which holds {store.buffer.dtype}"

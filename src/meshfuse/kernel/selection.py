"""Sees a selection as two kernels with the same rows: one makes the keys, and one uses the least of them in order."""

from dataclasses import dataclass

from meshfuse.graph.symbolic import Size, substitute
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.kernel.scalars import Buffer, Rewriter, Scalar, Space, load
from meshfuse.support.concurrency import cached_property


@dataclass(frozen=True)
class Selection:
    kernel: Kernel

    @cached_property
    def buffers(self) -> list[Buffer]:
        """For each part of the keys, memory on the chip."""
        key = self.kernel.rankings[0].key
        return [Buffer(f"keys{number}", part.dtype, Space.SHARED) for number, part in enumerate(key)]

    @cached_property
    def source(self) -> Kernel:
        """It stores the keys of a row, in no particular order."""
        ranked = self.kernel.rankings[0]
        inner = tuple(sorted(ranked.over, key=lambda axis: axis.key))
        axes = (*self.kernel.parallel, *inner)
        offset = flat_position(inner)
        stores = (Store(buffer, offset, part, frozenset(axes)) for buffer, part in zip(self.buffers, ranked.key))
        return Kernel(axes, inner, tuple(stores))

    @property
    def length(self) -> Size:
        """How many keys a row has."""
        return extent_of(self.source.reduced)

    @property
    def needed(self) -> Size:
        """How many of the least have to be in order."""
        rank = self.kernel.rankings[0].rank
        return substitute(rank, {axis: axis.extent - 1 for axis in self.kernel.reduced}) + 1

    def result(self, start: Size) -> Kernel:
        """The kernel itself, once the keys of a row lie in order from `start` on."""
        found: dict[Scalar, Scalar] = {x: load(self.buffers[x.number], start + x.rank) for x in self.kernel.rankings}
        kernel = self.kernel.rewritten(Rewriter(known=found))
        return Kernel((*kernel.parallel, *kernel.reduced), kernel.reduced, kernel.stores)

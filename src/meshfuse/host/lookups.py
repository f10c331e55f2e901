"""Moves what a kernel looks up once a row, such as the logit of a label, into a small launch ahead of it.

The kernel may then overwrite the rows. Otherwise one thread could look up an element that another has overwritten.
"""

from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.ir import TensorType
from meshfuse.graph.symbolic import substitute
from meshfuse.host.ir import (
    Allocate,
    HostProgram,
    Launch,
    NamedKernel,
    Pointer,
    Statement,
    walk,
    with_each_launch,
    without_unused_kernels,
)
from meshfuse.kernel.ir import Kernel, Store, extent_of, flat_position
from meshfuse.kernel.scalars import Buffer, Load
from meshfuse.kernel.split import reading


def can_move_ahead(kernel: Kernel, load: Load) -> bool:
    return bool(kernel.parallel and kernel.reduced) and load.stage == 0 and load.axes <= frozenset(kernel.parallel)


class Lookups:
    """Splits launches of one program, and keeps the kernels that this makes."""

    def __init__(self, program: HostProgram) -> None:
        self.kernels = list(program.kernels)
        self._ahead: set[int] = set()  # the kernels that only look up
        self._tables = 0

    def move_ahead(self, launch: Launch, loads: Sequence[Load]) -> tuple[list[Statement], Launch]:
        """The statements that make those loads, and the launch that does the rest."""
        named = self.kernels[launch.kernel]
        kernel = named.kernel
        assert isinstance(kernel, Kernel)
        passed, sizes = dict(zip(kernel.buffers, launch.arguments)), dict(zip(kernel.symbols, launch.sizes))
        rows, row = substitute(extent_of(kernel.parallel), sizes), flat_position(kernel.parallel)
        stores, allocations = [], []
        for number, load in enumerate(loads):
            table, name = Buffer(f"found{len(passed) + number}", load.dtype), f"found{self._tables}"
            self._tables += 1
            passed[table] = Pointer(name, 0, load.dtype)
            stores.append(Store(table, row, load, frozenset(kernel.parallel)))
            allocations.append(Allocate(name, TensorType((rows,), load.dtype, named.device), (1,)))

        def launch_of(part: Kernel, name: str) -> Launch:
            return replace(
                launch,
                kernel=self._number_of(NamedKernel(name, part, named.device)),
                sizes=tuple(sizes[symbol] for symbol in part.symbols),
                arguments=tuple(passed[buffer] for buffer in part.buffers),
            )

        ahead = replace(launch_of(kernel.with_stores(stores), "fused_gather"), boundaries=(), overwrites=False)
        self._ahead.add(ahead.kernel)
        return [*allocations, ahead], launch_of(reading(kernel, kernel.stores, stores), named.name)

    def finish(self, program: HostProgram) -> HostProgram:
        """With the new kernels, and with boundaries that count the new launches."""
        launches = [statement for statement in walk(program.statements) if isinstance(statement, Launch)]
        numbers = [number for number, launch in enumerate(launches) if launch.kernel not in self._ahead]

        def renumbered(launch: Launch) -> Launch:
            return replace(launch, boundaries=tuple((numbers[other], why) for other, why in launch.boundaries))

        return without_unused_kernels(with_each_launch(renumbered, replace(program, kernels=tuple(self.kernels))))

    def _number_of(self, named: NamedKernel) -> int:
        if named not in self.kernels:
            self.kernels.append(named)
        return self.kernels.index(named)

"""The CPU target."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from meshfuse.graph.ir import BAD_INDEX
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, axes_of
from meshfuse.targets.cpu.machine import Cpu, Processor, host_processor
from meshfuse.targets.cpu.native import link_symbol, load_module
from meshfuse.targets.cpu.planning import CpuPlanner
from meshfuse.targets.cpu.planning.measures import threads_for
from meshfuse.targets.cpu.source import OPENMP, Entries, emit_source
from meshfuse.targets.cpu.stopwatch import CpuStopwatch
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.target import Source, Stopwatch, Variant

_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int32)


class BadIndex(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""


@dataclass(frozen=True)
class CpuTarget:
    processor: Processor
    alignment = 64
    matmul_alignment = 1
    plans_for_threads = True
    starts_early = False
    most_queries = 4
    sorts_scatters = False
    product_costs = None

    @classmethod
    def of_host(cls) -> Self:
        return cls(host_processor())

    def most_product_rows(self, dtype: torch.dtype, is_computed: bool) -> int:
        return 64 if is_computed else 16

    def lanes(self, kernel: Kernel) -> int:
        return self.processor.lanes

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]:
        """Only stores that go past the cache need it, and those are never in place."""
        written = {store.buffer for store in kernel.stores if axes_of(store.offset)}
        return written - {load.buffer for load in kernel.loads}

    def planner(self, fraction: float = 1.0) -> Planner:
        """Every thread takes its part of each kernel of a group, so each gets them all."""
        return CpuPlanner(Cpu(self.processor, torch.get_num_threads()))

    def emit(self, name: str, variant: Variant) -> Source:
        return emit_source(name, variant, self.processor)

    def build(self, source: Source) -> Any:
        for symbol in OPENMP:
            if not link_symbol(symbol):
                raise RuntimeError(f"this build of torch has no OpenMP runtime with {symbol}")
        return load_module(source.text, self.processor)

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        return self._launcher(built, source.details, [plan])

    def batch_launcher(self, built: Any, source: Source, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        launch, count = self._launcher(built, source.details, plans), struct.pack("i4x", len(plans))
        return lambda arguments: launch(count + arguments)

    def _launcher(self, built: Any, details: Entries, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        functions = [_Function(built.address(name)) for name in details.names]
        threads = [threads_for(kernel, *plans) for kernel, _ in plans[0].launches]
        steps = list(zip(functions, threads if len(functions) == len(threads) else [sum(threads)]))
        available = torch.get_num_threads

        def launch(arguments: bytes, keep_alive: Any = built) -> None:
            for function, useful_threads in steps:
                # OpenMP restarts its threads when a team's size changes, so it is one thread or all.
                if failure := function(arguments, 1 if useful_threads == 1 else available()):
                    message = details.failures[failure - 1]
                    raise (BadIndex if message == BAD_INDEX else RuntimeError)(message)

        return launch

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def stopwatch(self) -> Stopwatch:
        return CpuStopwatch(self.processor)

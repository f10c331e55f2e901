"""The CUDA target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, axes_of
from meshfuse.targets.cuda.launching import Module, launcher_of
from meshfuse.targets.cuda.machine import VECTOR_BYTES, Gpu
from meshfuse.targets.cuda.nvrtc import compile_cubin
from meshfuse.targets.cuda.planning import CudaPlanner
from meshfuse.targets.cuda.planning.measures import widest_lanes
from meshfuse.targets.cuda.planning.product_costs import HopperCosts
from meshfuse.targets.cuda.source import Entry, emit_source
from meshfuse.targets.cuda.stopwatch import CudaStopwatch
from meshfuse.targets.cuda.tensor_maps import encode_on, with_tensor_maps
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner
from meshfuse.targets.target import ProductCosts, Source, Stopwatch, Variant


@dataclass(frozen=True)
class CudaTarget:
    gpu: Gpu
    device_index: int = 0
    alignment = matmul_alignment = VECTOR_BYTES
    plans_for_threads = False
    most_queries = 16
    sorts_scatters = True

    @classmethod
    def of_device(cls, device: torch.device) -> Self:
        properties: Any = torch.cuda.get_device_properties(device)
        architecture = properties.major * 10 + properties.minor
        gpu = Gpu(architecture, properties.multi_processor_count, properties.shared_memory_per_block_optin)
        return cls(gpu, device.index)

    @property
    def starts_early(self) -> bool:
        return self.gpu.starts_early

    @property
    def product_costs(self) -> ProductCosts | None:
        return HopperCosts(self.gpu) if self.gpu.has_large_products else None

    def most_product_rows(self, dtype: torch.dtype, is_computed: bool) -> int:
        if dtype == torch.float32:  # which has no tensor cores
            return 16 if is_computed else 8
        return 64 if is_computed else 32

    def lanes(self, kernel: Kernel) -> int:
        return widest_lanes(kernel)

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]:
        return {access.buffer for access in kernel.accesses if axes_of(access.offset)}

    def planner(self, fraction: float = 1.0) -> Planner:
        return CudaPlanner(replace(self.gpu, multiprocessors=math.ceil(self.gpu.multiprocessors * fraction)))

    def emit(self, name: str, variant: Variant) -> Source:
        return emit_source(name, variant, self.gpu)

    def compile(self, source: Source) -> bytes:
        return compile_cubin(source.prelude + source.text, self.gpu.architecture)

    def build(self, source: Source) -> Any:
        return Module(self.compile(source), source.details, self.device_index, self.gpu.shared_bytes)

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        launches = []
        for entry in source.details:
            launch = self._launcher(built, entry, plan, entry.grid([plan])[0])
            maps = entry.tensor_maps
            launches.append(with_tensor_maps(launch, maps, plan, self._encode_map) if maps else launch)

        def launch_all(arguments: bytes) -> None:
            for launch in launches:
                launch(arguments)

        return launches[0] if len(launches) == 1 else launch_all

    def batch_launcher(self, built: Any, source: Source, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        grids = [entry.grid(plans) for entry in source.details]
        launches = [self._launcher(built, entry, plans[0], blocks) for entry, (blocks, _) in zip(source.details, grids)]
        capacity, count = source.details[0].capacity, len(plans)

        def launch_all(arguments: bytes) -> None:
            padded = arguments.ljust(len(arguments) // count * capacity, b"\0")
            for launch, (_, table) in zip(launches, grids):
                launch(table + padded)

        return launch_all

    def _launcher(self, built: Any, entry: Entry, plan: Plan, blocks: int) -> Callable[[bytes], None]:
        return launcher_of(built, entry, plan, blocks)

    def _encode_map(self, address: int, extents: Sequence[int], strides: Sequence[int], box_rows: int) -> bytes:
        return encode_on(self.device_index, address, extents, strides, box_rows)

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device_index)

    def stopwatch(self) -> Stopwatch:
        return CudaStopwatch(self.device_index)

"""What the planner knows about a processor."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

WIDEST_VECTOR = 16  # lanes of float32 on any processor; they fill a line of the cache


@dataclass(frozen=True)
class Processor:
    """The caches have the sizes of a modest server's on every machine, so that results do not depend on the model."""

    name: str
    features: str  # as LLVM lists them
    first_cache_bytes: int = 32 << 10
    second_cache_bytes: int = 512 << 10
    last_cache_bytes: int = 32 << 20

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """Of float32."""
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def vector_registers(self) -> int:
        return 32 if self.has("avx512f") else 16

    @property
    def column_tile(self) -> int:
        """How many columns have room for their states, of up to 16 bytes each, in the first cache."""
        return self.first_cache_bytes // 16

    @property
    def cached_row(self) -> int:
        """The longest row that stays in the second cache between passes, at up to 16 bytes an element."""
        return self.second_cache_bytes // 16


@dataclass(frozen=True)
class Cpu:
    processor: Processor
    threads: int


@functools.cache
def host_processor() -> Processor:
    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())

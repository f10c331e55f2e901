"""What the planner knows about a GPU."""

from dataclasses import dataclass

WARP = 32
# To multiply tiles, a warp is 8 lines of 4 threads, each with 4 elements along the summed axis.
LINES = 8
QUARTERS = 4
RUN = 4
LARGEST_CLUSTER = 8
VECTOR_BYTES = 16
HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Gpu:
    """All GPUs allow blocks of 1,024 threads, and grids of 2**31 - 1 blocks."""

    architecture: int
    multiprocessors: int
    shared_bytes: int = 99 * 1024  # that one block may have; no GPU since sm_80 allows less

    @property
    def has_clusters(self) -> bool:
        return 90 <= self.architecture < 120

    @property
    def has_large_products(self) -> bool:
        """Whether it has `wgmma`, and the shared memory that feeding it takes."""
        return self.architecture == 90 and self.shared_bytes >= HOPPER_SHARED_BYTES

    @property
    def starts_early(self) -> bool:
        """Whether a launch may start before the one ahead of it has ended."""
        return self.architecture >= 90

    @property
    def largest_cluster(self) -> int:
        return LARGEST_CLUSTER if self.has_clusters else 1

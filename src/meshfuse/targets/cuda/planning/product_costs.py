"""Predicts how long a large product takes on Hopper, with each of our tilings and in the library.

Times are in microseconds. The numbers were fitted on an H200, to timings of every tiling on 33 shapes with 10 kinds of
kernel. Half of the predictions are within 4%, and the tiling that comes first is on average 3% slower than the best.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshfuse.graph.symbolic import ceil_div, power_of_two
from meshfuse.kernel.ir import Access, Kernel, extent_of, scalars_of, stride_along
from meshfuse.kernel.large_products import LargeProduct
from meshfuse.kernel.scalars import Apply, Load, axes_of, walk
from meshfuse.targets.cuda.epilogues import vector_lanes
from meshfuse.targets.cuda.large_products import STEP
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.planning.tilings import tilings, unaddressable
from meshfuse.targets.cuda.schedules import Shared, Tiling
from meshfuse.targets.plan import Plan

_LAUNCH = 3.0
_BYTES_PER_US = 4.4e6
_TRUST = 0.97  # the library is taken to be this much faster than predicted, so that it keeps what is a close call
_PIECES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Work:
    """All that the time of a product depends on."""

    matrices: int
    rows: int
    columns: int
    depth: int
    rights: int = 1
    groups: int = 0
    right_is_transposed: bool = False
    is_gathered: bool = False
    is_rounded: bool = True  # to 16 bits, before most of the epilogue
    instructions: int = 0  # of the epilogue, for each element
    tile_bytes: int = 2  # that the epilogue moves, for each element
    read_bytes: int = 0  # those of them that it loads

    @classmethod
    def of(cls, product: LargeProduct, plan: Plan) -> Work:
        after = walk(scalars_of(product.kernel.stores), product.results.__contains__)
        instructions = sum(x.primitive.cost for x in after if isinstance(x, Apply) and product.fills_tiles(x))
        accesses = product.whole_tile_accesses
        scattered = [x for x in accesses if stride_along(x, product.columns[-1]) != 1]
        instructions += 40 * len(scattered) + 8 * len(accesses) * (vector_lanes(product) == 1)
        return cls(
            matrices=plan.extent(product.batch),
            rows=plan.extent(product.rows),
            columns=plan.extent(product.columns),
            depth=plan.extent([product.depth]),
            rights=len(product.rights),
            groups=plan.extent(product.groups) if product.ends else 0,
            right_is_transposed=product.rights[0].is_transposed,
            is_gathered=product.left.is_gathered,
            is_rounded=product.results[0].dtype.itemsize == 2,
            instructions=instructions + 2 * len(product.kernel.reductions),
            tile_bytes=sum(access.buffer.dtype.itemsize for access in accesses),
            read_bytes=sum(access.buffer.dtype.itemsize for access in accesses if isinstance(access, Load)),
        )

    def rounded(self, product: LargeProduct) -> Work:
        """With its symbolic extents as powers of two, so that few variants serve all sizes."""
        sides = {"matrices": product.batch, "rows": product.rows, "columns": product.columns, "depth": [product.depth]}
        symbolic = [name for name, axes in sides.items() if not isinstance(extent_of(axes), int)]
        powers: dict[str, Any] = {name: power_of_two(getattr(self, name)) for name in symbolic}
        return replace(self, **powers)

    @property
    def elements(self) -> int:
        return self.matrices * self.rows * self.columns

    def memory_time(self, pieces: int = 1) -> float:
        operands = 2 * self.depth * (self.rows + self.columns * self.rights * max(self.groups, 1)) * self.matrices
        return (operands + self.elements * self.tile_bytes * pieces) / _BYTES_PER_US

    def tiles(self, tiling: Tiling) -> int:
        """The two of a cluster count as one. Groups leave half a tile empty, on average."""
        tall = tiling.rows * (2 if tiling.shared is Shared.RIGHT else 1)
        wide = tiling.columns * (2 if tiling.shared is Shared.LEFT else 1)
        down = ceil_div(self.rows, tall) + min(self.groups, self.rows) // 2
        return self.matrices * tiling.pieces * down * ceil_div(self.columns, wide)


def time_of(gpu: Gpu, work: Work, tiling: Tiling) -> float:
    finish = 0.0
    if tiling.pieces > 1:
        finish = _LAUNCH + work.elements * (4 * tiling.pieces * work.rights + work.tile_bytes) / _BYTES_PER_US
        work = replace(work, instructions=0, tile_bytes=4 * work.rights, read_bytes=0)
    turns = max(ceil_div(work.tiles(tiling), gpu.multiprocessors // tiling.cluster), 1)
    busy = work.tiles(tiling) * tiling.cluster / (turns * gpu.multiprocessors)
    main = _step_time(work, tiling, busy) * ceil_div(work.depth, STEP * tiling.pieces)
    # Even under the other warpgroup's multiplications, an epilogue was found to add its time.
    epilogue = _epilogue_time(work, tiling) * (1 if tiling.takes_turns else 2.6)
    start = _LAUNCH + 0.22 * (tiling.cluster - 1)
    return start + _overlapped(turns * (main + epilogue), work.memory_time(tiling.pieces)) + finish


def _step_time(work: Work, tiling: Tiling, busy: float) -> float:
    """For one stage of a tile, while that share of the multiprocessors is `busy`."""
    width = tiling.columns * work.rights
    multiplying = 9.24e-6 * tiling.rows * width * (1 + 0.62 * busy) + 3.87e-4 * (tiling.rows + width)
    lines_from_l2 = tiling.rows + width - {Shared.LEFT: tiling.rows, Shared.RIGHT: width}.get(tiling.shared, 0) / 2
    return max(multiplying, 1.06e-3 * lines_from_l2 * busy)


def _epilogue_time(work: Work, tiling: Tiling) -> float:
    instructions = work.instructions + 3.4 * work.tile_bytes + 11 * work.read_bytes + 10 * work.rights
    return 0.076 + 3.2e-4 * instructions * tiling.warpgroup_rows * tiling.columns / 128


def _overlapped(computing: float, moving: float) -> float:
    """The longer of the two, and a little more the closer they are."""
    return (computing**2.7 + moving**2.7) ** (1 / 2.7)


def _time_in_the_library(work: Work) -> float:
    """It has so many shapes of tile that sizes which fill ours badly hardly slow it."""
    computing = work.elements * (work.depth / 420e6 + 0.42e-6) + 0.65e-3 * work.depth
    return 3.8 + (computing**4 + work.memory_time() ** 4) ** (1 / 4)


def _candidates(gpu: Gpu, work: Work) -> Iterator[Tiling]:
    for tiling in tilings(work.rights, work.right_is_transposed, work.is_gathered):
        for pieces in _PIECES:
            cut = replace(tiling, pieces=pieces)
            if pieces > 1 and (work.groups or work.tiles(tiling) * tiling.cluster >= 2 * gpu.multiprocessors):
                break
            has_room = tiling.warpgroup_rows * tiling.columns * work.rights <= 128 * 128 or (
                work.is_rounded and pieces == 1
            )
            if has_room and (pieces - 1) * STEP < work.depth:
                yield cut


@functools.lru_cache(maxsize=1024)
def ranked_tilings(gpu: Gpu, work: Work) -> Sequence[tuple[float, Tiling]]:
    """Each with its time, from the fastest."""
    return sorted(((time_of(gpu, work, tiling), tiling) for tiling in _candidates(gpu, work)), key=lambda pair: pair[0])


def _slowdown_of_the_library(product: LargeProduct, work: Work, plan: Plan) -> float:
    if unaddressable(product, plan) or work.columns % 8 or work.depth % 8:
        return 4
    if product.left.is_transposed and work.rows % 8:  # it takes a kernel that was written for an older GPU
        return 1.3
    return 1.2 if work.groups else 1


def _bytes_of(access: Access, plan: Plan) -> int:
    return plan.extent(tuple(axes_of(access.offset))) * access.buffer.dtype.itemsize


@dataclass(frozen=True)
class HopperCosts:
    gpu: Gpu

    def generated(self, product: LargeProduct, plan: Plan) -> float:
        copies = sum(_LAUNCH + 3 * _bytes_of(x.load, plan) / _BYTES_PER_US for x in unaddressable(product, plan))
        return copies + ranked_tilings(self.gpu, Work.of(product, plan))[0][0]

    def library(self, product: LargeProduct, plan: Plan) -> float:
        work = Work.of(product, plan)
        usual = min(_time_in_the_library(work), ranked_tilings(self.gpu, work)[0][0])
        return _TRUST * (_LAUNCH + (usual - _LAUNCH) * _slowdown_of_the_library(product, work, plan))

    def apart(self, kernel: Kernel, plan: Plan) -> float:
        return _LAUNCH + sum(_bytes_of(access, plan) for access in kernel.accesses) / _BYTES_PER_US

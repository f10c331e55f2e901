"""Predicts how long a large product takes on Hopper, with each of our tilings and in the library.

The numbers were fitted to `meshfuse bench products --sweep` on an H100. Times are in microseconds.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshfuse.graph.symbolic import ceil_div, power_of_two
from meshfuse.kernel.ir import Access, Kernel, extent_of, scalars_of, stride_along
from meshfuse.kernel.large_products import LargeProduct
from meshfuse.kernel.scalars import Apply, axes_of, walk
from meshfuse.targets.cuda.epilogues import vector_lanes
from meshfuse.targets.cuda.large_products import STEP
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.planning.tilings import tilings, unaddressable
from meshfuse.targets.cuda.schedules import Shared, Tiling
from meshfuse.targets.plan import Plan

_LAUNCH = 2.0
_BYTES_PER_US = 2.9e6
_CYCLES_PER_US = 1500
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
        )

    def rounded(self, product: LargeProduct) -> Work:
        """With its symbolic extents as powers of two, so that few variants serve all sizes."""
        sides = {"matrices": product.batch, "rows": product.rows, "columns": product.columns, "depth": [product.depth]}
        symbolic = [name for name, axes in sides.items() if not isinstance(extent_of(axes), int)]
        powers: dict[str, Any] = {name: power_of_two(getattr(self, name)) for name in symbolic}
        return replace(self, **powers)

    def tiles(self, tiling: Tiling) -> int:
        """The two of a cluster count as one. Groups leave half a tile empty, on average."""
        tall = tiling.rows * (2 if tiling.shared is Shared.RIGHT else 1)
        wide = tiling.columns * (2 if tiling.shared is Shared.LEFT else 1)
        down = ceil_div(self.rows, tall) + min(self.groups, self.rows) // 2
        return self.matrices * tiling.pieces * down * ceil_div(self.columns, wide)


def time_of(gpu: Gpu, work: Work, tiling: Tiling) -> float:
    width = tiling.columns * work.rights
    elements = work.matrices * work.rows * work.columns
    if tiling.pieces > 1:
        finish = _LAUNCH + elements * (4 * tiling.pieces * work.rights + work.tile_bytes) / _BYTES_PER_US
        work = replace(work, instructions=0, tile_bytes=4 * work.rights)
    else:
        finish = 0
    loaded = tiling.rows / (2 if tiling.shared is Shared.LEFT else 1) + width / (
        2 if tiling.shared is Shared.RIGHT else 1
    )
    step = tiling.rows * width / 32 + 0.4 * loaded
    main = step * ceil_div(work.depth, STEP * tiling.pieces)
    epilogue = 500 + tiling.warpgroup_rows * tiling.columns / 128 * (work.instructions + 2 * work.tile_bytes)
    turns = ceil_div(work.tiles(tiling), gpu.multiprocessors // tiling.cluster)
    if tiling.takes_turns:
        cycles = max(turns * main + epilogue, (turns + 1) / 2 * (main + epilogue))
    else:
        cycles = turns * (main + 1.5 * epilogue)
    return _LAUNCH + max(cycles / _CYCLES_PER_US, elements * work.tile_bytes / _BYTES_PER_US) + finish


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


def _bytes_of(access: Access, plan: Plan) -> int:
    return plan.extent(tuple(axes_of(access.offset))) * access.buffer.dtype.itemsize


@dataclass(frozen=True)
class HopperCosts:
    gpu: Gpu

    def generated(self, product: LargeProduct, plan: Plan) -> float:
        copies = sum(_LAUNCH + 3 * _bytes_of(x.load, plan) / _BYTES_PER_US for x in unaddressable(product, plan))
        return copies + ranked_tilings(self.gpu, Work.of(product, plan))[0][0]

    def library(self, product: LargeProduct, plan: Plan) -> float:
        is_odd = unaddressable(product, plan) or plan.extent(product.columns) % 8 or plan.size(product.depth.extent) % 8
        return ranked_tilings(self.gpu, Work.of(product, plan))[0][0] * (4 if is_odd else 1)

    def apart(self, kernel: Kernel, plan: Plan) -> float:
        return _LAUNCH + sum(_bytes_of(access, plan) for access in kernel.accesses) / _BYTES_PER_US

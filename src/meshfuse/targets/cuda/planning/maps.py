"""Schedules for kernels that reduce nothing."""

from meshfuse.graph.symbolic import hint, is_multiple
from meshfuse.kernel.ir import Kernel, extent_of, flat_position, stride_along
from meshfuse.kernel.scalars import axes_of
from meshfuse.loops.tiles import crosswise_accesses, crosswise_axes
from meshfuse.targets.cuda.planning.measures import (
    BYTES_PER_BLOCK,
    ceil_div,
    dividing,
    element_bytes,
    power_of_two,
    widest_lanes,
)
from meshfuse.targets.cuda.schedules import (
    BLOCK,
    WARP,
    Gpu,
    Map,
    SharedTiles,
    Tiles,
)
from meshfuse.targets.target import Plan


def _stored_lanes(kernel: Kernel, lanes: int) -> int:
    """The widest vector that is stored whole. Stored lane by lane, it would leave each warp's writes far apart."""
    inner = kernel.axes[-1]
    for store in kernel.stores:
        is_dense = not axes_of(store.offset - flat_position(kernel.axes))
        if stride_along(store, inner) == 1:
            start = store.offset - (flat_position(kernel.axes) if is_dense else inner)
            lanes = dividing(lanes if is_dense else dividing(lanes, inner.extent), start)
    return lanes


def choose_map(gpu: Gpu, kernel: Kernel, plan: Plan) -> Map | Tiles | SharedTiles:
    if not kernel.axes:
        return Map(1, 1, WARP)
    lanes = widest_lanes(kernel)
    if across := crosswise_axes(kernel):
        aligned = dividing(dividing(lanes, kernel.axes[-1].extent), extent_of(across))
        staged_bytes = sum(access.buffer.dtype.itemsize for access in crosswise_accesses(kernel, across))
        if aligned < 4 and staged_bytes <= 16:
            return SharedTiles(across, 64, 4)
        side = min(aligned if aligned >= 4 else lanes, 8)
        return Tiles(side, across, (8, 32) if side == 8 else (16, 16))
    stored = _stored_lanes(kernel, lanes)
    inner = kernel.axes[-1].extent
    if len(kernel.axes) > 1 and not is_multiple(inner, stored) and hint(inner) >= 64 * stored:
        # Two vectors share the work of finding their row. They end in the next more often, unless rows are long.
        unroll = 2 if hint(inner) >= 8 * BLOCK * stored else 1
        return Map(stored, unroll, BLOCK // unroll, tests_for_row_end=True)
    is_large = plan.is_dynamic or plan.extent(kernel.axes) >= lanes * BLOCK * gpu.multiprocessors * 16
    unroll = power_of_two(ceil_div(BYTES_PER_BLOCK, element_bytes(kernel) * stored * BLOCK))
    return Map(stored, min(unroll, max(lanes // stored, 2)) if is_large else 1, BLOCK)

"""Moves a block's part of some tensors through shared memory, so that the copy and the computation each walk it in
the order that suits them."""

from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.symbolic import Axis, Size
from meshfuse.kernel.ir import Access, Kernel, Store, extent_of, flat_position
from meshfuse.kernel.scalars import TRUE, Buffer, Load, Rewriter, Scalar
from meshfuse.loops.ir import all_of
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.loops.row_passes import Pass
from meshfuse.targets.cuda.code import CudaCode, stepped


class Stage:
    """Gives each of `accesses` a buffer of `length` elements in shared memory, which it uses at `offset` instead."""

    def __init__(self, code: CudaCode, kernel: Kernel, accesses: Sequence[Access], offset: Size, length: int) -> None:
        self.copies_in: list[Store] = []
        self.copies_out: list[Store] = []
        loads: dict[Scalar, Scalar] = {}
        buffers: dict[Store, Buffer] = {}
        for number, access in enumerate(accesses):
            buffer = code.shared_buffer(f"staged{number}", access.buffer.dtype, length)
            if isinstance(access, Load):
                loads[access] = Load(buffer, offset, TRUE)
                self.copies_in.append(Store(buffer, offset, access, frozenset(kernel.axes)))
            else:
                buffers[access] = buffer
                self.copies_out.append(replace(access, value=Load(buffer, offset, TRUE)))
        rewrite = Rewriter(known=loads)
        stores = (replace(s, buffer=buffers[s], offset=offset) if s in buffers else s for s in kernel.stores)
        self.kernel = replace(kernel, stores=tuple(store.rewritten(rewrite) for store in stores))


def dense_accesses(kernel: Kernel) -> list[Access]:
    """Those whose rows lie end to end."""
    position = flat_position((*kernel.parallel, *kernel.reduced))
    return [access for access in kernel.accesses if access.offset == position and access.mask is TRUE]


def copy_span(
    block: Point,
    stores: Sequence[Store],
    axes: Sequence[Axis],
    first: Size,
    length: int,
    lanes: int,
    block_shape: tuple[int, int],
) -> None:
    """Make `stores` at `length` consecutive positions from `first`, short of the end of the axes."""
    code, elements = block.code, extent_of(axes)
    assert isinstance(code, CudaCode)
    thread, threads = stepped(code.x, code.y, block_shape[0]), block_shape[0] * block_shape[1]
    vector, points = Axis("staged_vector", elements // lanes), []
    for start in range(0, length // lanes, threads):
        number = stepped(thread + start, block.index(first // lanes), 1)
        in_span = None if start + threads <= length // lanes else thread + start < length // lanes
        in_tensor = None if elements % length == 0 else number < code.size(vector.extent)
        positions = positions_at(vector * lanes + lane_axis(lanes), axes)
        points.append(block.at(positions, {vector: number}, lanes, all_of([in_span, in_tensor])))
    Pass(stores=stores).visit(points)
    if elements % lanes != 0:
        element, number = Axis("staged_element", elements), thread + code.size(elements // lanes * lanes)
        with code.when((number < code.size(elements)) & (number < block.index(first + length))):
            block.at(positions_at(element, axes), {element: number}).store(stores)

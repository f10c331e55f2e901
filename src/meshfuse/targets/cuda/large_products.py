"""The code of a large product: its written main loop, given a shape, around a generated epilogue."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from meshfuse.graph.symbolic import Axis, Size, substitute
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.large_products import LargeProduct, Operand
from meshfuse.kernel.scalars import Buffer
from meshfuse.loops.points import Point, positions_at
from meshfuse.loops.verify import verify
from meshfuse.targets.cuda.code import CudaCode
from meshfuse.targets.cuda.epilogues import WARPS, epilogue, patch_bytes
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.printer import print_body
from meshfuse.targets.cuda.schedules import Shared, Tiling

THREADS = 384
STEP = 64  # positions of the depth in a stage, which make one line of the swizzle
_MOST_STAGES = 8
_BARRIER_BYTES = 8 * (2 * _MOST_STAGES + 2)


@dataclass(frozen=True)
class TensorMap:
    """What TMA is told about an operand. Dims run from the innermost, and all numbers count elements."""

    buffer: Buffer
    start: Size
    extents: tuple[Size, Size, Size]
    strides: tuple[Size, Size]  # of the outer two
    box_rows: int  # each of `STEP` elements


@dataclass(frozen=True)
class SharedLayout:
    """The stages come first."""

    stages: int
    patches_at: int
    barriers_at: int

    @property
    def size(self) -> int:
        return self.barriers_at + _BARRIER_BYTES


def shared_layout(gpu: Gpu, product: LargeProduct, tiling: Tiling) -> SharedLayout:
    stage = (tiling.rows + tiling.columns * len(product.rights)) * STEP * product.left.load.dtype.itemsize
    patches = WARPS * patch_bytes(product)
    stages = min((gpu.shared_bytes - patches - _BARRIER_BYTES) // stage, _MOST_STAGES)
    return SharedLayout(stages, stages * stage, stages * stage + patches)


def tensor_maps(product: LargeProduct, tiling: Tiling) -> tuple[TensorMap, ...]:
    maps = [_tensor_map(right, tiling.columns, tiling.shared is Shared.RIGHT) for right in product.rights]
    if not product.left.is_gathered:
        maps.append(_tensor_map(product.left, tiling.rows, tiling.shared is Shared.LEFT))
    return tuple(maps)


def _tensor_map(operand: Operand, lines_in_tile: int, is_shared: bool) -> TensorMap:
    between_matrices, between_lines, along_depth = operand.strides
    inner, outer, pitch, box_rows = operand.depth.extent, extent_of(operand.lines), between_lines, lines_in_tile
    if operand.is_transposed:
        inner, outer, pitch, box_rows = outer, inner, along_depth, STEP
    assert pitch is not None and between_matrices is not None
    extents = inner, outer, extent_of(operand.batch) if between_matrices != 0 else 1
    strides = pitch, between_matrices if between_matrices != 0 else pitch
    return TensorMap(operand.load.buffer, operand.start, extents, strides, box_rows // (2 if is_shared else 1))


def large_product_lines(
    new_code: Callable[[], CudaCode], product: LargeProduct, tiling: Tiling, layout: SharedLayout
) -> list[str]:
    for_tile = new_code()
    epilogue(for_tile, product, tiling, layout.patches_at)
    verify(for_tile, thread_numbers=())
    return [
        *_problem(new_code(), product),
        "Pipeline<Shape> pipeline{{problem}};",
        "pipeline.start();",
        "if (pipeline.warpgroup == 2) {",
        "  pipeline.feed(passed.maps, [&](int row) -> const u16* {",
        *(f"    {line}" for line in _start_of_row(new_code(), product.left)),
        "  });",
        "} else {",
        "  pipeline.prepare_to_multiply();",
        "  for (Tile tile; pipeline.find(tile); pipeline.move_on()) {",
        "    Pipeline<Shape>::Sums sums;",
        *(f"    {line}" for line in print_body(for_tile)),
        "  }",
        "}",
        "pipeline.meet_other_block();",
    ]


def shape_constants(product: LargeProduct, tiling: Tiling, layout: SharedLayout) -> Iterator[str]:
    """The members of the `Shape` that the main loop takes."""
    left, right = product.left, product.rights[0]
    constants = {
        "rows": tiling.rows,
        "columns": tiling.columns,
        "rights": len(product.rights),
        "pieces": tiling.pieces,
        "stages": layout.stages,
        "barriers_at": layout.barriers_at,
        "takes_turns": tiling.takes_turns,
        "shares_left": tiling.shared is Shared.LEFT,
        "shares_right": tiling.shared is Shared.RIGHT,
        "is_bfloat16": left.load.dtype == torch.bfloat16,
        "is_grouped": product.ends is not None,
        "is_gathered": left.is_gathered,
        "left_is_transposed": left.is_transposed,
        "right_is_transposed": right.is_transposed,
        "left_has_batch": left.strides[0] != 0,
        "right_has_batch": right.strides[0] != 0,
    }
    for name, value in constants.items():
        yield f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _problem(code: CudaCode, product: LargeProduct) -> list[str]:
    extents = [product.batch + product.groups, product.rows, product.columns, (product.depth,)]
    fields = [f"int({code.size(extent_of(axes)).name})" for axes in extents]
    if product.ends:
        first = code.size(substitute(product.ends.offset, dict.fromkeys(product.groups, 0)))
        fields.append(f"{product.ends.buffer.name} + {first.name}")
    return [*print_body(code), f"const Problem problem = {{{', '.join(fields)}}};"]


def _start_of_row(code: CudaCode, left: Operand) -> list[str]:
    if not left.is_gathered:
        return ["return nullptr;"]
    row = Axis("row", extent_of(left.lines))
    point = Point(
        code, {**positions_at(row, left.lines), left.depth: 0}, {row: code.native("row", (), code.index_dtype)}
    )
    place, _ = point.place(left.load)
    return [*print_body(code), f"return {place.buffer.name} + {place.offset.name};"]

"""What the main loop of a large product can do: the operands that it can read, and the tiles that it can take."""

from collections.abc import Iterator

from meshfuse.graph.symbolic import linear_parts
from meshfuse.kernel.large_products import LargeProduct, Operand
from meshfuse.targets.cuda.epilogues import VECTOR, patch_columns
from meshfuse.targets.cuda.large_products import STEP
from meshfuse.targets.cuda.schedules import Shared, Tiling
from meshfuse.targets.plan import Plan

#: Rows, the columns of all contractions together, and whether warpgroups take turns.
SHAPES = [
    *((128, 192, True), (128, 128, True), (128, 64, True), (64, 128, True)),
    *((128, 256, False), (256, 128, False), (128, 192, False), (128, 128, False), (128, 64, False)),
]


def tilings(rights: int, right_is_transposed: bool, is_gathered: bool) -> Iterator[Tiling]:
    for rows, width, takes_turns in SHAPES:
        for shared in Shared:
            tiling = Tiling(rows, width // rights, takes_turns, shared)
            has_whole_boxes = not right_is_transposed or tiling.columns % STEP == 0
            can_gather = shared is not Shared.LEFT and rows <= 128
            if tiling.columns % patch_columns(tiling) == 0 and has_whole_boxes and (can_gather or not is_gathered):
                yield tiling


def unaddressable(product: LargeProduct, plan: Plan) -> list[Operand]:
    """The operands that have to be copied first. The right ones go together, since they share their layout."""
    left = [] if _is_addressable(product.left, plan) else [product.left]
    return left + ([] if all(_is_addressable(right, plan) for right in product.rights) else product.rights)


def _is_addressable(operand: Operand, plan: Plan) -> bool:
    """Whether it is contiguous along one side, and each run along that side starts at a multiple of 16 bytes."""
    if operand.load.buffer in plan.misaligned:
        return False
    between_matrices, between_lines, along_depth = operand.strides
    if operand.is_gathered:
        others = [stride for term, stride in linear_parts(operand.load.offset).items() if term != (operand.depth,)]
        return along_depth == 1 and all(plan.size(stride) % VECTOR == 0 for stride in others)
    inner, pitch = (between_lines, along_depth) if operand.is_transposed else (along_depth, between_lines)
    if inner != 1 or pitch is None or between_matrices is None or plan.size(pitch) <= 0:
        return False
    if between_matrices != 0 and plan.size(between_matrices) <= 0:
        return False
    return all(plan.size(size) % VECTOR == 0 for size in (operand.start, pitch, between_matrices))

"""What a schedule asks of the compiler, and the words for what it did not get."""

import math
from collections.abc import Iterator, Mapping

from meshfuse.nvfuser.enums import BLOCK_AXES, LoadStoreOpType, MemoryType, ParallelType
from meshfuse.nvfuser.exprs import LoadStoreOp
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.scheduling.extents import computed_tensors
from meshfuse.nvfuser.scheduling.params import HeuristicParams
from meshfuse.nvfuser.scheduling.steering import Shape, Steering
from meshfuse.nvfuser.values import TensorView

_NEVER_FOLLOWED = (ParallelType.unroll, ParallelType.unswitch, ParallelType.mma)


def wanted_shape(fusion: Fusion, launch: Mapping[ParallelType, int], heuristic: HeuristicParams | None) -> Shape:
    """Our kernels have one vector width, so the widest of a schedule's stands for all."""
    loops = [axis for tensor in computed_tensors(fusion) for axis in tensor.domains.loop]
    widths = [axis.size or 1 for axis in loops if axis.parallel_type is ParallelType.vectorize]
    block = [launch[each] for each in BLOCK_AXES if each in launch]
    wanted = Shape(
        max(widths, default=heuristic.vector_width() if heuristic else None), math.prod(block) if block else None
    )
    unasked = heuristic.own_choice if heuristic else Shape()
    return Shape(*(None if number == own else number for number, own in zip(wanted, unasked)))


def not_followed(fusion: Fusion, steering: Steering, heuristic: HeuristicParams | None) -> list[str]:
    notes = [*_missed_numbers(steering), *(heuristic.others_changed() if heuristic else ())]
    tensors = computed_tensors(fusion)
    by_feature: dict[str, list[str]] = {}
    for tensor in tensors:
        for feature in _features(tensor):
            by_feature.setdefault(feature, []).append(tensor.name)
    notes += [f"{feature} for {', '.join(names)}" for feature, names in by_feature.items()]
    if steering.wanted == Shape() and heuristic is None and any(map(_has_own_loops, tensors)):
        notes.append("its splits, merges and order of loops")
    return notes


def _missed_numbers(steering: Steering) -> Iterator[str]:
    wanted, chosen = steering.wanted, list(steering.chosen)
    widths, blocks = ({shape[place] for shape in chosen} for place in (0, 1))
    if wanted.vector_width is not None and widths != {wanted.vector_width}:
        yield f"the vector width {wanted.vector_width} ({_instead(widths - {wanted.vector_width}, 'one')})"
    if wanted.block_size is not None and blocks != {wanted.block_size}:
        yield f"the block size {wanted.block_size} ({_instead(blocks - {wanted.block_size}, 'blocks of threads')})"


def _instead(numbers: set[int | None], noun: str) -> str:
    if not numbers:
        return "no kernel is generated"
    known = sorted(number for number in numbers if number is not None)
    return f"{' and '.join(map(str, known))} instead" if known else f"this kernel has no choice of {noun}"


def _features(tensor: TensorView) -> Iterator[str]:
    if tensor.get_memory_type() in (MemoryType.shared, MemoryType.tensor):
        yield f"{tensor.memory_type.name} memory"
    elif tensor.memory_type is MemoryType.global_ and not tensor.fusion.is_input_or_output(tensor):
        yield "global memory"
    if isinstance(tensor.made_by, LoadStoreOp) and tensor.made_by.op_type is not LoadStoreOpType.set:
        yield str(tensor.made_by.op_type)
    types = {axis.parallel_type for axis in tensor.domains.loop}
    yield from (str(each) for each in _NEVER_FOLLOWED if each in types)
    if any(transform.name == "swizzle" for transform in tensor.domains.all_transforms()):
        yield "the swizzle"
    if tensor in tensor.fusion.warp_specialized:
        yield "warp specialization"


def _has_own_loops(tensor: TensorView) -> bool:
    domains = tensor.domains
    if any(axis.is_distributed for axis in domains.logical):
        return False
    return domains.loop != domains.logical or not all(axis.is_serial for axis in domains.loop)

"""The mistakes in a schedule that nvFuser finds when it compiles the kernel, or launches it.

They are errors on a CPU too, so that a schedule is right or wrong wherever it is tried.
"""

import math
from collections import Counter
from collections.abc import Mapping

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import BLOCK_AXES, GRID_AXES, LoadStoreOpType, MemoryType, ParallelType
from meshfuse.nvfuser.exprs import LoadStoreOp, Split
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.scheduling.extents import Extents, computed_tensors
from meshfuse.nvfuser.scheduling.idm import DisjointValSets, permissive_sets
from meshfuse.nvfuser.values import TensorView

_LARGEST_VECTOR = 16  # bytes
_LARGEST_BLOCK = 1024  # threads
_LAUNCH_LIMITS = {ParallelType.block_z: 64, ParallelType.grid_y: 65535, ParallelType.grid_z: 65535}
_VECTORIZABLE = ("slice", "pad", "where", "index_select")  # besides copies


def require_compilable(fusion: Fusion) -> None:
    sets, consumers = permissive_sets(fusion), fusion.consumers()
    for tensor in computed_tensors(fusion):
        _require_each_type_once(tensor)
        _require_reduction_left(tensor)
        _require_valid_vector(tensor)
        _require_valid_tma(tensor)
        for consumer in consumers[tensor]:
            _require_reachable(tensor, consumer, sets)


def require_launchable(fusion: Fusion, extents: Extents, launch: Mapping[ParallelType, int]) -> None:
    block = [launch.get(each, 1) for each in BLOCK_AXES]
    if math.prod(block) > _LARGEST_BLOCK:
        raise RuntimeError(
            f"Selected invalid number of threads for cuda: with these inputs the schedule needs a block of {block}, "
            f"and a block has at most {_LARGEST_BLOCK} threads. Split the axis, and parallelize one part."
        )
    for parallel_type, limit in _LAUNCH_LIMITS.items():
        if launch.get(parallel_type, 1) > limit:
            raise RuntimeError(
                f"Invalid launch: {parallel_type} would have extent {launch[parallel_type]}, and may have {limit}"
            )
    for tensor in computed_tensors(fusion):
        for axis in _on(tensor, ParallelType.vectorize):
            _require_whole_vectors(tensor, axis, extents)


def _on(tensor: TensorView, parallel_type: ParallelType) -> list[IterDomain]:
    return [axis for axis in tensor.domains.loop if axis.parallel_type is parallel_type]


def _require_each_type_once(tensor: TensorView) -> None:
    counts = Counter(axis.parallel_type for axis in tensor.domains.loop if not axis.is_broadcast())
    for parallel_type in (*GRID_AXES, *BLOCK_AXES, ParallelType.vectorize):
        if counts[parallel_type] > 1:
            raise RuntimeError(f"Multiple use of {parallel_type} in tensor {tensor!r}: it may be on one axis only")


def _require_reduction_left(tensor: TensorView) -> None:
    assert tensor.made_by is not None
    if tensor.made_by.name == "finish_reduction" and not any(axis.is_reduction() for axis in tensor.domains.loop):
        raise RuntimeError(
            f"Must have at least one reduction axis not marked as rfactor. rfactor() took all those of {tensor.name}."
        )


def _require_valid_vector(tensor: TensorView) -> None:
    assert tensor.made_by is not None
    for axis in _on(tensor, ParallelType.vectorize):
        if axis.is_broadcast():
            continue
        if axis.size is None:
            raise RuntimeError(f"Vectorizing a domain requires a constant size, which {axis} of {tensor!r} lacks")
        if axis.size.bit_count() != 1 or axis.size * tensor.torch_dtype.itemsize > _LARGEST_VECTOR:
            raise RuntimeError(
                f"Tried to vectorize a dim resulting in a word size of {axis.size * tensor.torch_dtype.itemsize} "
                f"bytes in {tensor!r}. A vector has a power of 2 of elements, and at most {_LARGEST_VECTOR} bytes."
            )
        if not isinstance(tensor.made_by, LoadStoreOp) and tensor.made_by.name not in _VECTORIZABLE:
            raise RuntimeError(
                f"Vectorized accesses cannot be inline with computation: {tensor!r} is the result of "
                f"`{tensor.made_by.name}`. Vectorize a copy, made by `cache_after` or `cache_before`."
            )


def _require_whole_vectors(tensor: TensorView, vector: IterDomain, extents: Extents) -> None:
    axis = vector
    while not axis.is_broadcast() and isinstance(split := axis.made_by, Split):
        axis = split.operands[0]
        if extents[axis] % extents[vector]:
            raise RuntimeError(
                f"Non-divisible split with vectorization is detected: {tensor!r} has vectors of {extents[vector]} "
                f"elements along an axis of extent {extents[axis]}"
            )


def _require_valid_tma(tensor: TensorView) -> None:
    is_tma = isinstance(tensor.made_by, LoadStoreOp) and tensor.made_by.op_type is LoadStoreOpType.tma
    if _on(tensor, ParallelType.tma) and not is_tma:
        raise RuntimeError(f"{tensor!r} has an axis on ParallelType.tma, but is not made by a LoadStoreOpType.tma copy")
    ends = {each.get_memory_type() for each in (tensor, *tensor.producers())}
    if is_tma and ends != {MemoryType.shared, MemoryType.global_}:
        raise RuntimeError(
            f"TMA copies between global and shared memory, but {tensor!r} is a copy of {tensor.producers()[0]!r}. "
            "Call `set_memory_type(MemoryType.shared)` on the cache."
        )


def _require_reachable(tensor: TensorView, consumer: TensorView, sets: DisjointValSets) -> None:
    """A thread reads only its own registers, and a block only its own shared memory."""
    memory = tensor.get_memory_type()
    private = {MemoryType.local: (*GRID_AXES, *BLOCK_AXES), MemoryType.shared: GRID_AXES}.get(memory, ())
    for axis in tensor.domains.loop[tensor.domains.inlined :]:
        if axis.parallel_type not in private or axis.is_broadcast() or axis.is_reduction() or axis.size == 1:
            continue
        readers = {other.parallel_type for other in consumer.domains.loop if sets.strict_are_mapped(axis, other)}
        if readers and axis.parallel_type not in readers:
            needed = "shared" if axis.parallel_type in BLOCK_AXES else "global"
            raise RuntimeError(
                f"Inconsistent parallelization found between {tensor!r} and {consumer!r}. "
                f"Parallelize both alike, or put {tensor.name} in {needed} memory."
            )

"""The extent of every axis of a schedule, once the tensors' shapes are known."""

from collections.abc import Mapping, Sequence

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import BLOCK_AXES, GRID_AXES, ParallelType
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.values import TensorView

Extents = dict[IterDomain, int]


def extents_of(fusion: Fusion, shapes: Mapping[TensorView, Sequence[int]]) -> Extents:
    """`shapes` are those of the definition's own tensors. The schedule's take theirs from their neighbours."""
    extents = {axis: extent for tensor, shape in shapes.items() for axis, extent in zip(tensor.axes, shape)}
    tensors = fusion.tensors()
    for tensor in reversed(tensors):
        for axis in tensor.axes if tensor.made_by and tensor.made_by.step is None else ():
            if axis in extents:
                extents |= dict.fromkeys(axis.producers, extents[axis])
    for tensor in tensors:
        domains = tensor.domains
        for axis in (*domains.root, *domains.logical):
            if axis.size is not None:
                extents[axis] = axis.size
            elif axis not in extents and axis.producers:
                extents[axis] = max(extents[producer] for producer in axis.producers)
        for transform in domains.all_transforms():
            extents.update(zip(transform.results, transform.extents(*map(extents.__getitem__, transform.operands))))
    return extents


def launch_extents(fusion: Fusion, extents: Extents) -> dict[ParallelType, int]:
    """The grid and the block that the schedule needs. Each of their axes is as long as the longest loop on it."""
    launch: dict[ParallelType, int] = {}
    for axis in (axis for tensor in computed_tensors(fusion) for axis in tensor.domains.loop):
        if axis.parallel_type in (*GRID_AXES, *BLOCK_AXES):
            launch[axis.parallel_type] = max(launch.get(axis.parallel_type, 1), extents[axis])
    return launch


def computed_tensors(fusion: Fusion) -> list[TensorView]:
    """An input has no loops, whatever its axes say."""
    return [tensor for tensor in fusion.tensors() if tensor.made_by is not None]

"""Where nvFuser puts an output that the definition does not place.

Callers of `execute` get local shards, and expect nvFuser's shapes. Its rule has no costs. In one pass forward, a result
takes its mesh and its cuts from its operands. In one pass backward, an operand takes the cuts that it still lacks from
a result. The compiler is told only the outcome for the outputs, and plans the way there itself.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch.distributed.tensor import Placement, Replicate, Shard

from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.placement import Layout, Spread
from meshfuse.nvfuser.values import Step, TensorView

Shape = Sequence[int]

_RESIZES = ("slice", "pad", "cat")


@dataclass(frozen=True)
class _Cut:
    """One axis of a tensor, seen as `[outside, devices, rest]`."""

    dim: int
    outside: int
    devices: int

    def overlaps(self, other: "_Cut") -> bool:
        return self.dim == other.dim and not self._is_inside(other) and not other._is_inside(self)

    def _is_inside(self, other: "_Cut") -> bool:
        return self.outside % (other.outside * other.devices) == 0


@dataclass
class Inferred:
    mesh: DeviceMesh
    # By the axis of the mesh. None where a cut went into a resized axis, which nvFuser's rule does not cover.
    cuts: dict[int, _Cut | None] = field(default_factory=dict)

    def take(self, mesh_axis: int, cut: _Cut | None) -> None:
        if self.cuts.get(mesh_axis) is None and not (
            cut and any(cut.overlaps(each) for each in self._known().values())
        ):
            self.cuts[mesh_axis] = cut

    def _known(self) -> dict[int, _Cut]:
        return {mesh_axis: cut for mesh_axis, cut in self.cuts.items() if cut}

    def spread(self, shape: Shape) -> tuple[Spread, list[int]]:
        """How a tensor of this shape is spread, and its factored shape."""
        placements: list[Placement] = [Replicate()] * len(self.mesh.shape)
        dims, factors = list[int](), list[int]()
        for dim, extent in enumerate(shape):
            cuts = [(cut.outside, mesh_axis) for mesh_axis, cut in self._known().items() if cut.dim == dim]
            starts = [1]  # for each factor, the product of those before it
            for outside, mesh_axis in sorted(cuts):
                if outside != 1 or Shard(len(dims)) in placements:
                    starts.append(outside)
                placements[mesh_axis] = Shard(len(dims) + len(starts) - 1)
            dims += [dim] * len(starts)
            factors += [end // start for start, end in zip(starts, [*starts[1:], extent])]
        return Spread(self.mesh, placements, dims), factors


def infer_outputs(
    fusion: Fusion, layouts: Mapping[TensorView, Layout], shapes: Mapping[TensorView, Shape]
) -> dict[TensorView, Inferred]:
    """Leaves out the outputs about which the rule says nothing."""
    placed = {tensor: _as_annotated(layout, shapes[tensor]) for tensor, layout in layouts.items()}
    steps = [step for step in fusion.steps() if step.results[0].is_tensor()]

    def propagate(step: Step, source: TensorView, target: TensorView) -> None:
        if source not in placed or target in layouts or target.step is None:
            return
        inferred = placed.setdefault(target, Inferred(placed[source].mesh))
        if inferred.mesh == placed[source].mesh:
            for mesh_axis, cut in _carried(step, source, target, placed[source], shapes):
                inferred.take(mesh_axis, cut)

    for step in steps:
        for operand in _operands_by_priority(step, placed):
            for result in _tensors(step.results):
                propagate(step, operand, result)
    for step in reversed(steps):
        for result in _most_cut_first(_tensors(step.results), placed):
            for operand in _tensors(list(step.inputs())):
                propagate(step, result, operand)
    outputs = [output for output in fusion.returned() if output in placed and output not in layouts]
    return {output: placed[output] for output in outputs if None not in placed[output].cuts.values()}


def _as_annotated(layout: Layout, shape: Shape) -> Inferred:
    inferred, factors = Inferred(layout.mesh), layout.factored(shape)
    for mesh_axis, placement in enumerate(layout.placements):
        if isinstance(placement, Shard):
            dim = layout.dims[placement.dim]
            outside = math.prod(factors[layout.dims.index(dim) : placement.dim])
            inferred.cuts[mesh_axis] = _Cut(dim, outside, layout.mesh.shape[mesh_axis])
    return inferred


def _tensors(values: Sequence[object]) -> list[TensorView]:
    return [value for value in values if isinstance(value, TensorView)]


def _operands_by_priority(step: Step, placed: Mapping[TensorView, Inferred]) -> list[TensorView]:
    operands = _tensors(list(step.inputs()))
    if step.name in ("linear", "matmul"):  # the weight, any bias, and then the activation
        return operands[1:] + operands[:1]
    return _most_cut_first(operands, placed)


def _most_cut_first(tensors: list[TensorView], placed: Mapping[TensorView, Inferred]) -> list[TensorView]:
    return sorted(tensors, key=lambda tensor: -len(placed[tensor].cuts) if tensor in placed else 0)


def _carried(
    step: Step, source: TensorView, target: TensorView, inferred: Inferred, shapes: Mapping[TensorView, Shape]
) -> Iterator[tuple[int, _Cut | None]]:
    """The cuts of `source`, as cuts of its neighbour. One along a reduced or a broadcast axis ends here."""
    is_forward = target.step is step
    for mesh_axis, cut in inferred.cuts.items():
        if cut is None:
            if is_forward:
                yield mesh_axis, None
        elif step.name == "reshape":
            if (reshaped := _reshaped(cut, shapes[source], shapes[target])) or is_forward:
                yield mesh_axis, reshaped
        elif dims := _dims_along(source, cut.dim, target, shapes):
            yield mesh_axis, _Cut(dims[0], cut.outside, cut.devices)
        elif is_forward and step.name in _RESIZES:
            yield mesh_axis, None


def _dims_along(source: TensorView, dim: int, target: TensorView, shapes: Mapping[TensorView, Shape]) -> list[int]:
    ours = source.axes[dim]
    along = [other for other, axis in enumerate(target.axes) if ours in axis.sources or axis in ours.sources]
    return [other for other in along if shapes[target][other] == shapes[source][dim]]


def _reshaped(cut: _Cut, shape: Shape, new_shape: Shape) -> _Cut | None:
    """The same elements, if the devices' part still lies within one axis."""
    outside, before = math.prod(shape[: cut.dim]) * cut.outside, 1
    for dim, extent in enumerate(new_shape if math.prod(new_shape) != 0 else ()):
        if extent != 1 and outside % before == 0 and before * extent % (outside * cut.devices) == 0:
            return _Cut(dim, outside // before, cut.devices)
        before *= extent
    return None

"""DeviceMeshes and DTensor placements: checking them, and translating them to and from the compiler's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from meshfuse.errors import ShardingError
from meshfuse.frontend.aten.dtypes import STORABLE
from meshfuse.frontend.lines import user_line
from meshfuse.frontend.mesh.fully_sharded import FullyShard
from meshfuse.frontend.torch_internals import plainly, root_mesh
from meshfuse.graph.combiners import MAX, MIN, PRODUCT, SUM
from meshfuse.graph.ir import Shape
from meshfuse.graph.ops.collective import Team
from meshfuse.sharding.placement import AVERAGE, Mesh, Sharding

_COMBINERS = {combiner.name: combiner for combiner in (SUM, PRODUCT, MIN, MAX, AVERAGE)}


def sharding_error(problem: str, line: str | None = None) -> ShardingError:
    return ShardingError(f"{problem}\n{line or user_line()}".rstrip())


@dataclass(frozen=True)
class Location:
    """A mesh and placements, as the user speaks of them."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    gathered_axes: tuple[int, ...] = ()  # those along which it is fully sharded

    @staticmethod
    def checked(x: torch.Tensor, mesh: Any, placements: Any, what: str) -> "Location":
        if not isinstance(mesh, DeviceMesh):
            raise sharding_error(f"the mesh of {what} must be a DeviceMesh, not a {type(mesh).__name__}")
        _check_ranks(mesh, what)
        if not isinstance(placements, list | tuple):
            raise sharding_error(f"the placements of {what} must be a list, such as [Shard(0)], not {placements!r}")
        if len(placements) != mesh.ndim:
            raise sharding_error(
                f"{what} needs one placement for each of the {mesh.ndim} axes of its mesh, but has {len(placements)}"
            )
        if x.dtype not in STORABLE:
            raise sharding_error(f"{what} has dtype {x.dtype}, which meshfuse cannot place on a mesh")
        checked = tuple(_checked_placement(x, placement, what) for placement in placements)
        if len({each.reduce_op for each in checked if isinstance(each, Partial)}) > 1:
            raise sharding_error(f"{what} mixes kinds of Partial, which do not commute: {list(checked)}")
        return Location(mesh, checked)

    @property
    def sharded_dims(self) -> list[int]:
        return [placement.dim for placement in self.placements if isinstance(placement, Shard)]

    def as_used(self) -> "Location":
        placements = (Replicate() if axis in self.gathered_axes else each for axis, each in enumerate(self.placements))
        return Location(self.mesh, tuple(placements))

    def reduced(self) -> "Location":
        """Where the gradient lives: each term of a sum has the whole of the sum's."""
        return Location(self.mesh, tuple(Replicate() if each.is_partial() else each for each in self.placements))


def _checked_placement(x: torch.Tensor, placement: Any, what: str) -> Placement:
    if type(placement) is Shard:
        if not -x.dim() <= placement.dim < x.dim():
            raise sharding_error(f"cannot shard dim {placement.dim} of {what}, which has shape {list(x.shape)}")
        return Shard(placement.dim % x.dim())
    if type(placement) is Replicate or (type(placement) is Partial and placement.reduce_op in _COMBINERS):
        return placement
    if isinstance(placement, FullyShard):
        raise sharding_error(f"{what} has the placement {placement!r}, which is only for the plan of `distribute`")
    raise sharding_error(f"{what} has the placement {placement!r}; meshfuse takes Shard, Replicate and Partial")


def _check_ranks(mesh: DeviceMesh, what: str) -> None:
    if not dist.is_initialized():
        raise sharding_error(f"{what} is on a mesh, but there is no process group: has it been destroyed?")
    ranks, size = ranks_of(mesh), dist.get_world_size()
    if missing := [rank for rank in ranks if not 0 <= rank < size]:
        raise sharding_error(f"the mesh of {what} has rank {missing[0]}, but this job has only ranks 0 to {size - 1}")
    if len(set(ranks)) < len(ranks):
        raise sharding_error(f"the mesh of {what} lists a rank twice: {list(ranks)}")


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    with plainly():
        return tuple(mesh.mesh.flatten().tolist())


class Meshes:
    """The meshes of one program.

    `mesh["tp"]` is another set of ranks for each rank that asks, so where it meets other meshes it stands for the
    whole of `mesh`, replicated along the other axes. That keeps the program the same on every rank.
    """

    def __init__(self, used: Sequence[DeviceMesh]) -> None:
        kind = used[0].device_type
        self.device = torch.device(kind)
        if kind != "cpu":
            self.device = torch.device(kind, torch.get_device_module(kind).current_device())
        self._lifts = len(set(used)) > 1
        self._ours = {mesh: _translated(mesh) for mesh in dict.fromkeys(map(self._lifted, used))}
        meshes = list(self._ours.values())
        ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
        self.default_mesh = max(meshes, key=lambda mesh: len(mesh.ranks))
        self.everyone = self.default_mesh if len(self.default_mesh.ranks) == len(ranks) else Mesh((len(ranks),), ranks)

    def sharding(self, location: Location, shape: Shape) -> Sharding:
        whole, placements = self._lifted(location.mesh), list(location.placements)
        if whole is not location.mesh:
            by_name = dict(zip(location.mesh.mesh_dim_names or (), placements))
            placements = [by_name.get(name, Replicate()) for name in whole.mesh_dim_names or ()]
        return Sharding.of(self._ours[whole], [_our_placement(each) for each in placements], shape)

    def location(self, sharding: Sharding, shape: Shape) -> Location:
        """For a sharding with no partial share."""
        mesh = next(theirs for theirs, ours in self._ours.items() if ours == sharding.mesh)
        dims = sharding.placements(shape)
        return Location(mesh, tuple(Shard(dim) if isinstance(dim, int) else Replicate() for dim in dims))

    def _lifted(self, mesh: DeviceMesh) -> DeviceMesh:
        root = root_mesh(mesh)
        is_a_slice = root is not mesh and set(mesh.mesh_dim_names or ()) <= set(root.mesh_dim_names or ())
        return root if self._lifts and is_a_slice else mesh


def _our_placement(placement: Placement) -> Any:
    if isinstance(placement, Shard):
        return placement.dim
    return _COMBINERS[placement.reduce_op] if isinstance(placement, Partial) else None


def _translated(theirs: DeviceMesh) -> Mesh:
    mesh, rank = Mesh(tuple(theirs.shape), ranks_of(theirs)), dist.get_rank()
    if rank not in mesh.ranks:
        return mesh
    teams = tuple(Team.of(theirs.get_group(axis), mesh.line(axis, rank)) for axis in mesh.axes)
    is_the_world = len(mesh.ranks) == dist.get_world_size()
    return Mesh(mesh.shape, mesh.ranks, teams, Team.of(dist.group.WORLD, mesh.ranks) if is_the_world else None)  # type: ignore[arg-type]

"""nvFuser's `idm` module: which axes of different tensors are the same axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import IdMappingMode
from meshfuse.nvfuser.exprs import Merge, Split, Transform

if TYPE_CHECKING:
    from meshfuse.nvfuser.fusion import Fusion

__all__ = ["DisjointValSets", "IdModel", "ValGraph"]


class DisjointValSets:
    def __init__(self, axes: Iterable[IterDomain]) -> None:
        self._parents = {axis: axis for axis in axes}

    def __repr__(self) -> str:
        sets = defaultdict(list)
        for axis in self._parents:
            sets[self.representative(axis)].append(axis)
        return "".join(["disjoint sets{\n", *(f"  {axes}\n" for axes in sets.values()), "}"])

    def representative(self, axis: IterDomain) -> IterDomain:
        if axis not in self._parents:
            raise RuntimeError(f"{axis} is not an axis of a tensor that leads to an output of this fusion")
        while (parent := self._parents[axis]) is not axis:
            self._parents[axis], axis = self._parents[parent], parent
        return axis

    def strict_are_mapped(self, entry0: IterDomain, entry1: IterDomain) -> bool:
        return self.representative(entry0) is self.representative(entry1)

    def join(self, first: IterDomain, second: IterDomain) -> bool:
        """Returns whether they were apart."""
        first, second = self.representative(first), self.representative(second)
        self._parents[second] = first
        return first is not second


class ValGraph:
    """Sets of axes. Equal transforms of axes in the same sets give axes in the same sets."""

    def __init__(
        self, fusion: Fusion, pairs: Iterable[tuple[IterDomain, IterDomain]], follows_transforms: bool
    ) -> None:
        domains = [tensor.domains for tensor in fusion.tensors()]
        transforms = [transform for each in domains for transform in each.all_transforms()]
        axes = [axis for each in domains for axis in (*each.root, *each.logical)]
        self._sets = DisjointValSets(axes + [axis for transform in transforms for axis in transform.results])
        self._transforms = transforms if follows_transforms else []
        for pair in pairs:
            self._sets.join(*pair)
        self._join_results()

    def __repr__(self) -> str:
        return f"IdGraph {{\n{self._sets}\n}}"

    def disjoint_val_sets(self) -> DisjointValSets:
        return self._sets

    def map_vals(self, val0: IterDomain, val1: IterDomain) -> None:
        self._sets.join(val0, val1)
        self._join_results()

    def _join_results(self) -> None:
        has_changed = True
        while has_changed:
            has_changed = False
            firsts: dict[tuple[Any, ...], Transform] = {}
            for transform in self._transforms:
                key = (*transform.signature, *map(self._sets.representative, transform.operands))
                for pair in zip(firsts.setdefault(key, transform).results, transform.results):
                    has_changed |= self._sets.join(*pair)


class IdModel:
    def __init__(
        self, fusion: Fusion, build_graphs: bool = False, allow_self_mapping: bool = True, validate: bool = False
    ) -> None:
        self._fusion = fusion
        self._graphs: dict[IdMappingMode, ValGraph] = {}
        for mode in IdMappingMode if build_graphs else ():
            self.maybe_build_graph(mode)

    def __repr__(self) -> str:
        return "".join(["IterDomainGraphs {\n", *(f"{mode}: {graph}\n" for mode, graph in self._graphs.items()), "}"])

    def maybe_build_graph(self, mode: IdMappingMode) -> ValGraph:
        if not isinstance(mode, IdMappingMode):
            raise TypeError(f"maybe_build_graph() takes an IdMappingMode, not {mode!r}")
        if mode not in self._graphs:
            is_loop = mode is IdMappingMode.loop
            pairs = _shared_loops(self._fusion) if is_loop else _equal_axes(self._fusion, mode)
            self._graphs[mode] = ValGraph(self._fusion, pairs, follows_transforms=not is_loop)
        return self._graphs[mode]


def permissive_sets(fusion: Fusion) -> DisjointValSets:
    """A broadcast axis counts as the axis that it stretches to."""
    return IdModel(fusion).maybe_build_graph(IdMappingMode.permissive).disjoint_val_sets()


def _equal_axes(fusion: Fusion, mode: IdMappingMode) -> Iterable[tuple[IterDomain, IterDomain]]:
    stretches = mode in (IdMappingMode.broadcast, IdMappingMode.permissive)
    for tensor in fusion.tensors():
        for axis in tensor.domains.root:
            yield from (
                (each, axis) for each in axis.producers if stretches or each.is_broadcast() == axis.is_broadcast()
            )
        for transform in tensor.domains.all_transforms():
            if unchanged := _unchanged_by(transform, mode):
                yield unchanged


def _unchanged_by(transform: Transform, mode: IdMappingMode) -> tuple[IterDomain, IterDomain] | None:
    """An operand and a result that differ only by an axis of extent 1."""
    if isinstance(transform, Merge) and mode in (IdMappingMode.almost_exact, IdMappingMode.permissive):
        real = [axis for axis in transform.operands if not axis.is_broadcast()]
        return (real[0], transform.results[0]) if len(real) == 1 else None
    if isinstance(transform, Split) and mode is IdMappingMode.almost_exact and transform.factor == 1:
        return transform.operands[0], transform.outer() if transform.is_inner else transform.inner()
    return None


def _shared_loops(fusion: Fusion) -> Iterable[tuple[IterDomain, IterDomain]]:
    sets = permissive_sets(fusion)
    for tensor, consumers in fusion.consumers().items():
        for axis in tensor.domains.loop[: tensor.domains.inlined]:
            theirs = (other for consumer in consumers for other in consumer.domains.loop)
            yield from ((axis, other) for other in theirs if sets.strict_are_mapped(axis, other))

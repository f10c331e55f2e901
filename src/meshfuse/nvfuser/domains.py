"""A tensor's three lists of axes, and the transforms that lead from one to the next.

The *root* axes line up with the operands. The *logical* axes are those of the data, with the reduced ones; only a
reshape and an `rfactor` make them differ from the root. The *loop* axes are what a schedule has made of those.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import ParallelType
from meshfuse.nvfuser.exprs import Merge, Split, Transform

if TYPE_CHECKING:
    from meshfuse.nvfuser.values import TensorView


class TensorDomain:
    def __init__(self, owner: TensorView, axes: Sequence[IterDomain]) -> None:
        self._owner = owner
        self.root = [axis.adopted_by(owner) for axis in axes]
        self.logical, self.loop = list(self.root), list(self.root)
        self.inlined = 0  # how many of the outer loops it shares with its consumers
        self.shared_with_producers = 0  # and with those of its operands that are inlined

    @property
    def fixed(self) -> int:
        """How many of the outer loops belong to other tensors too, and so may not change."""
        return max(self.inlined, self.shared_with_producers)

    def axis(self, index: int) -> IterDomain:
        return self.loop[arguments.axis("axis", self._owner.name, index, len(self.loop))]

    def transforms(self, start: Collection[IterDomain], end: Sequence[IterDomain]) -> list[Transform]:
        """Those that lead from `start` to `end`, each after the ones that made its operands."""
        ordered: dict[Transform, None] = {}

        def visit(axis: IterDomain) -> None:
            if axis not in start and axis.made_by is not None and axis.made_by not in ordered:
                for operand in axis.made_by.operands:
                    visit(operand)
                ordered[axis.made_by] = None

        for axis in end:
            visit(axis)
        return list(ordered)

    def all_transforms(self) -> list[Transform]:
        return self.transforms(self.root, self.loop)

    def split(self, index: int, factor: int, is_inner: bool) -> None:
        name, factor = self._owner.name, arguments.integer("split", "factor", factor)
        (whole,) = self._changeable("split", index)
        if factor < 1:
            raise RuntimeError(
                f"Invalid factor for split. Factor must be greater than 0. Factor = {factor}: "
                f"cannot split axis {index} of {name} by {factor}"
            )
        if whole.parallel_type is not ParallelType.serial:
            raise RuntimeError(f"cannot split axis {index} of {name}, which is already on {whole.parallel_type}")
        self._put(whole.split(factor, is_inner))

    def merge(self, outer_index: int, inner_index: int) -> None:
        outer, inner = self._changeable("merge", outer_index, inner_index)
        if outer.is_distributed or inner.is_distributed or not (outer.is_serial or inner.is_serial):
            raise RuntimeError(
                f"cannot merge {outer} and {inner} of {self._owner.name}: merge axes before parallelizing them"
            )
        self._put(outer.merge(inner))

    def swizzle(self, x: int, y: int) -> None:
        axes = self._changeable("swizzle", x, y)
        if axes[0].size is None or axes[0].size != axes[1].size or axes[0].size.bit_count() != 1:
            raise RuntimeError(
                f"cannot swizzle {axes[0]} with {axes[1]} of {self._owner.name}: "
                "both need the same constant extent, which is a power of 2"
            )
        for old, new in zip(axes, axes[0].swizzle(axes[1]).results):
            self.loop[self.loop.index(old)] = new

    def reorder(self, old2new: Mapping[int, int]) -> None:
        name, count = self._owner.name, len(self.loop)
        if not all(-count <= index < count for pair in old2new.items() for index in pair):
            raise RuntimeError(
                "Reorder axes are not within the number of dimensions of the provided domain: "
                f"{name} has {count}, and was given {dict(old2new)}"
            )
        moved = {new % count: self.axis(old) for old, new in old2new.items()}
        if len(set(moved.values())) < len(old2new):
            raise RuntimeError(f"reorder() of {name} names a position twice: {dict(old2new)}")
        others = (axis for axis in self.loop if axis not in moved.values())
        self.set_loop([moved.get(position) or next(others) for position in range(count)], "reorder")

    def set_loop(self, loop: list[IterDomain], action: str) -> None:
        self._owner.fusion.require_open()
        if loop[: self.fixed] != self.loop[: self.fixed]:
            raise self._inlined_error(action)
        self.loop = loop

    def _changeable(self, action: str, *indices: int) -> list[IterDomain]:
        self._owner.fusion.require_open()
        axes = [self.axis(index) for index in indices]
        if len(set(axes)) < len(axes):
            raise RuntimeError(f"cannot {action} axis {indices[0]} of {self._owner.name} with itself")
        if any(axis in self.loop[: self.fixed] for axis in axes):
            raise self._inlined_error(action)
        return axes

    def _inlined_error(self, action: str) -> RuntimeError:
        return RuntimeError(
            f"Cannot {action} axes within compute at position: the first {self.fixed} loops of {self._owner!r} "
            "are shared with other tensors. Transform axes before inlining."
        )

    def _put(self, transform: Split | Merge) -> None:
        """The results take the place of the outermost operand."""
        position = min(map(self.loop.index, transform.operands))
        self.loop = [axis for axis in self.loop if axis not in transform.operands]
        self.loop[position:position] = transform.results

    def in_memory_order(self, listed: Sequence[IterDomain]) -> list[int]:
        """The data's dimensions, outermost first, each placed by its innermost part: strides cannot tear one apart."""
        name = self._owner.name
        if strangers := [axis for axis in listed if getattr(axis, "owner", None) is not self._owner]:
            raise RuntimeError(f"set_allocation_domain() of {name} was given {strangers}, which are not its axes")

        def place(axis: IterDomain) -> tuple[int, ...]:
            if axis in listed:
                return (listed.index(axis),)
            match axis.used_by:
                case None:
                    raise RuntimeError(f"set_allocation_domain() of {name} leaves out its axis {axis}")
                case Split() as split:
                    return place(split.inner())
                case Merge() as merge:
                    return (*place(merge.results[0]), merge.operands.index(axis))
            return place(axis.used_by.results[axis.used_by.operands.index(axis)])

        places = [place(axis) for axis in self._owner.axes]
        return sorted(range(len(places)), key=places.__getitem__)

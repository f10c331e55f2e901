"""Lists the CPU schedules of a kernel, by heuristics alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.attention import Attending
from meshfuse.kernel.ir import Kernel, stride_along
from meshfuse.kernel.products import Product
from meshfuse.kernel.scalars import Load, axes_of
from meshfuse.kernel.selection import Selection
from meshfuse.kernel.split import tabulate
from meshfuse.loops.row_passes import merge_passes
from meshfuse.targets.cpu.machine import WIDEST_VECTOR, Cpu
from meshfuse.targets.cpu.planning import attention as attending
from meshfuse.targets.cpu.planning import columns, maps, ordered, products, rows, rows_and_columns
from meshfuse.targets.cpu.planning.measures import WORK_PER_THREAD, fills_vectors_along_rows
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

_TABLE_FRACTION = 8  # a table may have one element for this many of the kernel's
_LONGEST_TABULATED_AXIS = 8 * WIDEST_VECTOR  # elements; a longer one has few masked vectors anyway


@dataclass(frozen=True)
class CpuPlanner(Planner):
    cpu: Cpu

    def runs_along_rows(self, kernel: Kernel) -> bool:
        return fills_vectors_along_rows(kernel)

    def after_copying(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        yield from super().after_copying(kernel, plan)
        if axes := _axes_to_tabulate(kernel, plan):
            yield self.in_turn(*tabulate(kernel, axes, plan.prefix), plan)

    def products(self, product: Product, plan: Plan) -> Iterator[Plan]:
        return products.candidates(self, self.cpu, product, plan)

    def attention(self, attention: Attending, plan: Plan) -> Iterator[Plan]:
        return attending.candidates(self, self.cpu, attention, plan)

    def maps(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return maps.candidates(self.cpu, kernel, plan)

    def rows(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        return rows.candidates(self, self.cpu, kernel, plan, may_split)

    def columns(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        return columns.candidates(self, self.cpu, merge_passes(kernel), plan, may_split)

    def rows_and_columns(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return rows_and_columns.candidates(self, self.cpu, kernel, plan)

    def scans(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.scans(self.cpu, kernel, plan)

    def scanned_piece(self, kernel: Kernel, plan: Plan) -> int | None:
        return ordered.scanned_piece(self.cpu, kernel, plan)

    def selection(self, selection: Selection, plan: Plan) -> Iterator[Plan]:
        return ordered.selection(self.cpu, selection, plan)

    def segments(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.segments(kernel, plan)

    def accumulation(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.accumulation(self.cpu, kernel, plan)


def _axes_to_tabulate(kernel: Kernel, plan: Plan) -> tuple[Axis, ...]:
    """The axes along which to spread the small operands first, if any.

    Vectors can then run on across a short innermost axis, such as a group's channels.
    """
    if len(kernel.axes) < 3 or kernel.column_stores or not {*kernel.axes[-2:]}.isdisjoint(kernel.reduced):
        return ()
    outer, inner = kernel.axes[-2:]
    if not isinstance(inner.extent, int) or inner.extent % WIDEST_VECTOR == 0 or inner.extent > _LONGEST_TABULATED_AXIS:
        return ()
    apart = [a for a in kernel.accesses if stride_along(a, outer) != inner.extent * (stride_along(a, inner) or 0)]
    used = {outer, inner}.union(*(axes_of(access.offset) for access in apart))
    axes = tuple(axis for axis in kernel.axes if axis in used)
    is_small = plan.extent(kernel.axes) >= max(plan.extent(axes) * _TABLE_FRACTION, WORK_PER_THREAD)
    can_be_read_first = all(isinstance(access, Load) and not access.stage and access.axes <= used for access in apart)
    return axes if apart and is_small and can_be_read_first else ()

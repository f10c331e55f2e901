"""Lists the CUDA schedules of a kernel, by heuristics alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from meshfuse.kernel.attention import Attending
from meshfuse.kernel.axes import has_small_windows
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.products import Product
from meshfuse.kernel.selection import Selection
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.planning import attention as attending
from meshfuse.targets.cuda.planning import columns, large_products, maps, ordered, products, rows, rows_and_columns
from meshfuse.targets.cuda.planning.measures import has_whole_vectors
from meshfuse.targets.cuda.planning.quotients import with_reciprocals
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner

_ROWS_OF_ONE_VECTOR = (4, 8)  # elements; such a row is read whole, which is better than writing it out


@dataclass(frozen=True)
class CudaPlanner(Planner):
    gpu: Gpu

    def simplified(self, kernel: Kernel) -> Kernel:
        return with_reciprocals(super().simplified(kernel))

    def unrolled(self, kernel: Kernel) -> Kernel:
        is_one_vector = has_whole_vectors(kernel) and extent_of(kernel.axes[-1:]) in _ROWS_OF_ONE_VECTOR
        return kernel if is_one_vector and not has_small_windows(kernel) else super().unrolled(kernel)

    def reads_well_against_the_grain(self, kernel: Kernel, plan: Plan) -> bool:
        return columns.reads_down_its_columns(kernel, plan)

    def products(self, product: Product, plan: Plan) -> Iterator[Plan]:
        return products.candidates(self, self.gpu, product, plan)

    def large_products(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return large_products.candidates(self, self.gpu, kernel, plan)

    def attention(self, attention: Attending, plan: Plan) -> Iterator[Plan]:
        return attending.candidates(self, self.gpu, attention, plan)

    def maps(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return maps.candidates(self.gpu, kernel, plan)

    def rows(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        return rows.candidates(self, self.gpu, kernel, plan, may_split)

    def columns(self, kernel: Kernel, plan: Plan, may_split: bool) -> Iterator[Plan]:
        return columns.candidates(self, self.gpu, kernel, plan, may_split)

    def rows_and_columns(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return rows_and_columns.candidates(self, self.gpu, kernel, plan)

    def scans(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.scans(self.gpu, kernel, plan)

    def scanned_piece(self, kernel: Kernel, plan: Plan) -> int | None:
        return ordered.scanned_piece(self.gpu, kernel, plan)

    def selection(self, selection: Selection, plan: Plan) -> Iterator[Plan]:
        return ordered.selection(self.gpu, selection, plan)

    def segments(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.segments(kernel, plan)

    def accumulation(self, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
        return ordered.accumulation(kernel, plan)

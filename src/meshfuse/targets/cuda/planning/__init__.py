"""Chooses a CUDA schedule for a kernel and the sizes of one call, by heuristics alone."""

from functools import partial

from meshfuse.kernel.axes import unroll_tiny_axes
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.loops.row_passes import merge_passes
from meshfuse.targets.cuda.planning.columns import columns_in_registers, plan_columns
from meshfuse.targets.cuda.planning.maps import choose_map
from meshfuse.targets.cuda.planning.measures import has_whole_vectors
from meshfuse.targets.cuda.planning.rows import plan_rows
from meshfuse.targets.cuda.planning.rows_and_columns import plan_rows_and_columns
from meshfuse.targets.cuda.schedules import Gpu
from meshfuse.targets.splitting import plan_transposed, scattered_axes
from meshfuse.targets.target import Plan


def plan_kernel(gpu: Gpu, kernel: Kernel, plan: Plan, may_split: bool = True) -> None:
    if not (has_whole_vectors(kernel) and extent_of(kernel.axes[-1:]) in (4, 8)):
        kernel = unroll_tiny_axes(kernel)
    planner = partial(plan_kernel, gpu)  # for the kernels that this one is split into
    if plan_transposed(kernel, plan, planner):
        return
    if not kernel.reduced:
        plan.add(kernel, choose_map(gpu, kernel, plan))
    elif kernel.column_reductions:
        plan_rows_and_columns(gpu, kernel, plan, planner)
    elif kernel.reduces_innermost and not (may_split and scattered_axes(kernel, plan)):
        plan_rows(gpu, kernel, plan, may_split, planner)
    elif schedule := columns_in_registers(gpu, kernel):
        plan.add(kernel, schedule)
    else:
        plan_columns(gpu, merge_passes(kernel), plan, may_split, planner)

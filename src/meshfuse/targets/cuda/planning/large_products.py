"""Plans for large products, from the one that is predicted to be fastest."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.large_products import LargeProduct, as_large_product, copy_operands, split_depth
from meshfuse.kernel.split import split_rows
from meshfuse.targets.cuda.epilogues import reduction_pieces
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.planning.product_costs import Work, ranked_tilings
from meshfuse.targets.cuda.planning.tilings import unaddressable
from meshfuse.targets.cuda.schedules import Tiling
from meshfuse.targets.plan import Plan
from meshfuse.targets.planning import Planner


def candidates(planner: Planner, gpu: Gpu, kernel: Kernel, plan: Plan) -> Iterator[Plan]:
    product = as_large_product(kernel)
    assert product is not None
    if operands := unaddressable(product, plan):
        yield planner.in_turn(*copy_operands(product, operands, plan.prefix), plan)
        return
    work = Work.of(product, plan)
    for _, tiling in ranked_tilings(gpu, work.rounded(product)):
        blocks = min(work.tiles(tiling), gpu.multiprocessors // tiling.cluster) * tiling.cluster
        yield _with_tiling(planner, product, replace(tiling, blocks=blocks), plan)


def _with_tiling(planner: Planner, product: LargeProduct, tiling: Tiling, plan: Plan) -> Plan:
    if tiling.pieces > 1:
        partial, finish, scratch = split_depth(product, tiling.pieces, plan.prefix)
        return planner.in_turn([finish], scratch, plan.then(partial, tiling, ("blocks",)))
    if product.kernel.reduced:
        split = split_rows(product.kernel, reduction_pieces(product, tiling), (), plan.prefix)
        return planner.after_pieces(split, plan.then(split.partial, tiling, ("blocks",)))
    return plan.then(product.kernel, tiling, ("blocks",))

"""The reduced axes that both targets leave to a second launch."""

import math

from meshfuse.graph.symbolic import Axis, is_multiple
from meshfuse.kernel.axes import split_axis
from meshfuse.kernel.ir import Kernel, stride_along
from meshfuse.kernel.scalars import Rewriter
from meshfuse.targets.plan import Plan

_SHORT_RUN = 128  # elements that do not keep a warp, or a few vectors, busy
LONG_RUN = 256  # elements, which keep a block busy even one to a thread
_MANY_RUNS = 16  # enough to repay a second launch
_MANY_COLUMNS = 1 << 16  # which fill a machine with no second launch
_RUNS_TO_WIDEN = 4 * _MANY_RUNS  # the same, where the only gain is whole vectors


def scattered_axes(kernel: Kernel, plan: Plan) -> tuple[Axis, ...]:
    """The innermost axis, if a row is many short runs along it with other rows in between.

    That is group norm in channels-last, or batch norm on small images. It is read best as columns: reduce the outer
    axes first, and the short one afterwards.
    """
    if len(kernel.reduced) < 2 or not kernel.reduces_innermost or kernel.axes[-2] in kernel.reduced:
        return ()
    is_scattered = plan.extent(kernel.axes[-1:]) < _SHORT_RUN and plan.extent(kernel.reduced[:-1]) >= _MANY_RUNS
    return kernel.axes[-1:] if is_scattered else ()


def widened_columns(kernel: Kernel, plan: Plan, lanes: int) -> tuple[Kernel, tuple[Axis, ...]]:
    """The kernel, and the reduced axes that its first launch should treat as more columns.

    If the columns do not fill whole vectors, those of several neighbouring rows side by side do.
    """
    if kept := scattered_axes(kernel, plan):
        return kernel, kept
    inner, down = kernel.axes[-1], kernel.reduced[-1]
    factor = lanes // math.gcd(lanes, inner.extent) if isinstance(inner.extent, int) else 1
    if factor == 1 or kernel.axes[-2] != down or not is_multiple(down.extent, factor):
        return kernel, ()
    is_dense = all(stride_along(access, down) == inner.extent for access in kernel.dominant_accesses)
    # A value for each row would have to be looked up for each lane.
    if plan.size(inner.extent) >= LONG_RUN and any(down in load.axes and inner not in load.axes for load in kernel.loads):
        return kernel, ()
    has_half_vectors = factor == 2 and plan.extent(kernel.parallel) >= _MANY_COLUMNS
    if not is_dense or has_half_vectors or plan.size(down.extent) < factor * _RUNS_TO_WIDEN:
        return kernel, ()
    high, low = split_axis(down, down.extent // factor, factor)
    return kernel.rewritten(Rewriter({down: high * factor + low})), (low,)

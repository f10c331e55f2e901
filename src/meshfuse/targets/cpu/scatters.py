"""An accumulating scatter on the CPU. Each place has one thread, which takes its values in their order."""

from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import looked_up_in
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.schedules import InTurn
from meshfuse.targets.cpu.walks import Run, part_of, task_at, tasks


def in_turn(code: CpuCode, kernel: Kernel, schedule: InTurn) -> None:
    inner = kernel.axes[-1:] if schedule.has_vectors else ()
    owned = [axis for axis in kernel.axes if axis not in (*kernel.colliding, *inner)]
    ranges = Axis("range", schedule.ranges)
    (store,) = kernel.stores
    with tasks(code, (*owned, ranges)) as (task, numbers), code.loop(0, code.size(extent_of(kernel.colliding))) as turn:
        entry, _ = task_at(task, kernel.colliding, turn)
        is_ours = None
        if schedule.ranges != 1:
            index = looked_up_in(store.offset)[0]
            first, last = part_of(code, index.extent, (numbers[ranges], schedule.ranges))
            is_ours = (entry.index(index) >= first) & (entry.index(index) < last)
        with code.when(is_ours):
            for point in (batch[0][0] for batch in Run(entry, inner).batches(1)) if inner else [entry]:
                point.store(kernel.stores)

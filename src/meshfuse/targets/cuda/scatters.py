"""An accumulating scatter on CUDA, where passes/scatters.py has left it one."""

from meshfuse.graph.symbolic import Axis, ceil_div
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.loops.points import Point, lane_axis, positions_at
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.schedules import BLOCK, Geometry, InTurn


def in_turn(code: CudaCode, kernel: Kernel, schedule: InTurn) -> Geometry:
    code.is_atomic = schedule.is_atomic
    colliding = () if schedule.is_atomic else kernel.colliding
    owned, lanes = [axis for axis in kernel.axes if axis not in colliding], schedule.lanes
    vector, turn = Axis("vector", extent_of(owned) // lanes), Axis("turn", extent_of(colliding))
    number = stepped(code.x, code.block, BLOCK)
    with code.when(number < code.size(vector.extent)), code.loop(0, code.size(turn.extent)) as step:
        positions = positions_at(vector * lanes + lane_axis(lanes), owned) | positions_at(turn, colliding)
        Point(code, positions, {vector: number, turn: step}, lanes).store(kernel.stores)
    return Geometry(ceil_div(vector.extent, BLOCK), BLOCK)

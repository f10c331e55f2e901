"""A selection on CUDA: a team holds a row's keys in registers, and runs a bitonic network over them.

Thread t has the keys from t * held on. The least end up in order in shared memory, where the rest of the kernel
reads them.
"""

import functools
import itertools
from collections.abc import Sequence

from meshfuse.graph import primitives as P
from meshfuse.graph.symbolic import Axis, ceil_div
from meshfuse.kernel.ir import Kernel, extent_of, scalars_of
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.selection import Selection
from meshfuse.loops.accumulate import choose, publish, state_of
from meshfuse.loops.ir import Place, Value, Write
from meshfuse.loops.networks import Key, in_order, last_key, lesser_half, one_of, sorted_keys, untangled
from meshfuse.loops.points import Point
from meshfuse.loops.row_passes import passes_of
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.machine import VECTOR_BYTES, WARP
from meshfuse.targets.cuda.reductions import row_point
from meshfuse.targets.cuda.schedules import Geometry, Network
from meshfuse.targets.cuda.threads import States, across_team
from meshfuse.targets.cuda.walks import Kept, Walk, passes_in_loops

_WARP_LEVELS = WARP.bit_length() - 1


def select(code: CudaCode, kernel: Kernel, schedule: Network) -> Geometry:
    selection, rows = Selection(kernel), extent_of(kernel.parallel)
    slot = Axis("slot", schedule.rows_per_block)
    number = stepped(code.y, code.block, schedule.rows_per_block)
    row = row_point(code, kernel, number, rows % schedule.rows_per_block == 0, {slot: code.y})

    def combine(states: States) -> States:
        return across_team(code, states, schedule.team)

    walk = Walk(selection.source, row, schedule.lanes, code.x, schedule.team)
    points = walk.last_points(0, schedule.held // schedule.lanes)
    for point in points:
        point.read_ahead(scalars_of(selection.source.stores))
    for one in passes_of(selection.source):
        for reduction, state in combine({r: state_of(r, points, across_lanes=True) for r in one.reductions}).items():
            publish(row, reduction, state)
    team = _Team(code, schedule, selection.buffers)
    team.leave(team.least([key for point in points for key in _keys_at(point, selection.source)]))

    result = selection.result(slot * schedule.kept)
    if result.reduced:
        walk = Walk(result, row, schedule.result_lanes, code.x, schedule.team)
        passes_in_loops(code, walk, 1, Kept(code, (), None), True, combine)
    with code.when(code.x.equals(0)):
        row.at({}, {}).store(result.row_stores if result.reduced else result.stores)
    return Geometry(ceil_div(rows, schedule.rows_per_block), schedule.team, schedule.rows_per_block)


def _keys_at(point: Point, source: Kernel) -> list[Key]:
    code = point.code
    vector = tuple(point.value(store.value) for store in source.stores)
    vector = choose(point.inside(frozenset(source.reduced)), vector, last_key(code, [part.dtype for part in vector]))
    return [tuple(code.lanes_of(part, lane, 1) for part in vector) for lane in range(point.lanes)]


class _Team:
    def __init__(self, code: CudaCode, schedule: Network, buffers: Sequence[Buffer]) -> None:
        self.code, self.schedule = code, schedule
        self.run = min(schedule.kept, schedule.held)  # keys that a thread goes on with
        self.span = schedule.kept // self.run  # threads that hold the keys which are kept
        room = schedule.rows_per_block * (schedule.team * self.run if schedule.team > WARP else schedule.kept)
        self.buffers = [code.shared_buffer(buffer.name, buffer.dtype, room) for buffer in buffers]
        self.arrays = [[code.array(buffer.dtype, 1) for buffer in buffers] for _ in range(self.run)]

    def least(self, keys: Sequence[Key]) -> list[Key]:
        """Each level merges the runs of two groups of threads. Once those are long enough, it keeps only one."""
        code, runs = self.code, (sorted_keys(keys[at : at + self.run]) for at in range(0, len(keys), self.run))
        self._set(functools.reduce(lesser_half, runs))
        levels = self.schedule.team.bit_length() - 1
        for first, last, is_far in ((0, min(levels, _WARP_LEVELS), False), (_WARP_LEVELS, levels, True)):
            if first < last:
                with code.loop(first, last) as level:
                    self._merge(level, is_far)
        return self._get()

    def _merge(self, level: Value, is_far: bool) -> None:
        code, span_levels = self.code, self.span.bit_length() - 1
        distance, steps = code.constant(1) << level, level.map(P.minimum, span_levels)
        length = code.constant(1) << steps
        is_low = (code.x & distance).equals(0) | (level >= span_levels)
        self._compare(self._get()[::-1], distance | (length - 1), is_low, is_far)
        far_steps = (steps - _WARP_LEVELS).map(P.maximum, 0) if is_far and self.span > WARP else code.constant(0)
        for first, last, is_far_step in ((code.constant(0), far_steps, True), (far_steps, steps, False)):
            if last.constant != 0 and self.span > 1:
                with code.loop(first, last) as step:
                    distance = length >> (step + 1)
                    self._compare(self._get(), distance, (code.x & distance).equals(0), is_far_step)
        self._set(untangled(self._get()))

    def _compare(self, offered: Sequence[Key], bits: Value, takes_lesser: Value, is_far: bool) -> None:
        """With the keys that are offered by the thread whose number differs from ours in these bits."""
        code = self.code
        if is_far:
            thread, threads = code.y * self.schedule.team + code.x, self.schedule.team * self.schedule.rows_per_block
            for number, key in enumerate(offered):
                self._write(thread + number * threads, key)
            code.barrier()
            theirs = [self._read((thread ^ bits) + number * threads) for number in range(self.run)]
            code.barrier()
        else:
            theirs = [tuple(code.exchange(part, bits) for part in key) for key in offered]
        pairs = zip(self._get(), theirs)
        self._set([in_order(*pair)[0] if self.span == 1 else one_of(*pair, takes_lesser) for pair in pairs])

    def leave(self, keys: Sequence[Key]) -> None:
        code = self.code
        lanes = min(self.run, VECTOR_BYTES // self.buffers[0].dtype.itemsize)
        with code.when(code.x < self.span):
            for first in range(0, self.run, lanes):
                parts = zip(*keys[first : first + lanes])
                vector = tuple(code.shuffle(part, tuple(range(lanes))) if lanes > 1 else part[0] for part in parts)
                self._write(code.y * self.schedule.kept + code.x * self.run + first, vector)
        code.barrier()

    def _write(self, offset: Value, key: Key) -> None:
        for buffer, part in zip(self.buffers, key):
            self.code.emit(Write(Place(buffer, offset, None, True), part))

    def _read(self, offset: Value) -> Key:
        return tuple(self.code.read(Place(buffer, offset, None, True), 1) for buffer in self.buffers)

    def _get(self) -> list[Key]:
        return [tuple(map(self.code.get, arrays)) for arrays in self.arrays]

    def _set(self, keys: Sequence[Key]) -> None:
        for array, part in zip(itertools.chain(*self.arrays), itertools.chain(*keys)):
            self.code.set(array, part)

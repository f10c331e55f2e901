"""A selection on the CPU: a thread puts a row's keys on its stack, and runs a bitonic network over their vectors."""

from collections.abc import Sequence

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.selection import Selection
from meshfuse.loops.ir import Place, Value, Write
from meshfuse.loops.networks import Key, halvings, in_order, last_key, one_of
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.reductions import one_row
from meshfuse.targets.cpu.schedules import Network, Rows
from meshfuse.targets.cpu.walks import tasks


def select(code: CpuCode, kernel: Kernel, schedule: Network) -> None:
    selection = Selection(kernel)
    buffers = [code.shared_buffer(buffer.name, buffer.dtype, schedule.capacity) for buffer in selection.buffers]
    keys = _Vectors(code, buffers)
    with tasks(code, kernel.parallel) as (row, _):
        with code.loop(code.size(selection.length // code.lanes), schedule.capacity // code.lanes) as slot:
            keys.set(slot, last_key(code, [buffer.dtype for buffer in buffers]))
        one_row(code, selection.source, Rows(schedule.room, non_temporal=False), row, None)
        keys.keep_least(schedule.capacity // code.lanes, schedule.kept // code.lanes)
        if kernel.reduced:
            one_row(code, selection.result(0), Rows(0, non_temporal=False), row, None)
        else:
            row.at({}, {}).store(selection.result(0).stores)


class _Vectors:
    def __init__(self, code: CpuCode, buffers: Sequence[Buffer]) -> None:
        self.code, self.buffers, self.lanes = code, buffers, code.lanes

    def _places(self, slot: Value) -> list[Place]:
        return [Place(buffer, slot * self.lanes, None, True) for buffer in self.buffers]

    def get(self, slot: Value) -> Key:
        return tuple(self.code.read(place, self.lanes) for place in self._places(slot))

    def set(self, slot: Value, key: Key) -> None:
        for place, part in zip(self._places(slot), key):
            self.code.emit(Write(place, self.code.spread(part, self.lanes)))

    def keep_least(self, count: int, kept: int) -> None:
        """Of `count` vectors, leaves the least keys in order in the first `kept`."""
        with self.code.loop(0, count) as slot:
            key = self.get(slot)
            for run in halvings(self.lanes // 2)[::-1]:
                key = self._across_lanes(key, [2 * run - 1, *halvings(run // 2)])
            self.set(slot, key)
        for run in halvings(kept // 2)[::-1]:
            self._compare_vectors(count, 2 * run - 1)
            self._untangle(count, run)
        for half in halvings(count // 2):
            if half >= kept:
                self._drop_greater_half(half, kept)
                self._untangle(half, kept)

    def _flipped(self, key: Key, bits: int) -> Key:
        """Each lane gets the key of the lane whose number differs from its own in these bits."""
        return tuple(self.code.shuffle([part], tuple(lane ^ bits for lane in range(self.lanes))) for part in key)

    def _across_lanes(self, key: Key, stages: Sequence[int]) -> Key:
        for bits in stages:
            is_low = (self.code.lane_numbers(self.lanes) & _top_bit(bits)).equals(0)
            key = one_of(key, self._flipped(key, bits), is_low)
        return key

    def _compare_vectors(self, count: int, bits: int, is_mirrored: bool = True) -> None:
        """One stage, between the vectors whose numbers differ in these bits."""
        with self.code.loop(0, count // 2) as pair:
            low = pair + (pair & -_top_bit(bits))
            high, mirror = low ^ bits, self.lanes - 1 if is_mirrored else 0
            lesser, greater = in_order(self.get(low), self._flipped(self.get(high), mirror))
            self.set(low, lesser)
            self.set(high, self._flipped(greater, mirror))

    def _drop_greater_half(self, half: int, run: int) -> None:
        with self.code.loop(0, half) as slot:
            other = self._flipped(self.get((slot + half) ^ (run - 1)), self.lanes - 1)
            self.set(slot, in_order(self.get(slot), other)[0])

    def _untangle(self, count: int, run: int) -> None:
        """Sorts each bitonic `run` of vectors."""
        for distance in halvings(run // 2):
            self._compare_vectors(count, distance, is_mirrored=False)
        with self.code.loop(0, count) as slot:
            self.set(slot, self._across_lanes(self.get(slot), halvings(self.lanes // 2)))


def _top_bit(bits: int) -> int:
    return 1 << (bits.bit_length() - 1)

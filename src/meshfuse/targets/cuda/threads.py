"""The loop IR as CUDA threads see it, and the ways that they combine their states."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.combiners import Simple
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Axis, Size, ceil_div, larger
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, Reduction
from meshfuse.loops.accumulate import State, choose, identity_of
from meshfuse.loops.ir import Array, Code, Value, index_add, index_mul
from meshfuse.loops.narrow import overflowing, through_float32
from meshfuse.loops.points import Point
from meshfuse.targets.cuda.printer import C_TYPES
from meshfuse.targets.cuda.schedules import LARGEST_CLUSTER, LARGEST_TEAM, WARP, Gpu

States = dict[Reduction, State]

_MOST_WARPS = LARGEST_TEAM // WARP  # in a block
_OPAQUE = Primitive("opaque", None, "opaque({0})")
_SATURATING = {
    torch.float8_e4m3fn: Primitive("saturating_e4m3", None, "saturating_float8_e4m3fn({0})"),
    torch.float8_e5m2: Primitive("saturating_e5m2", None, "saturating_float8_e5m2({0})"),
}


class CudaCode(Code):
    def __init__(self, kernel: Kernel, index_dtype: torch.dtype, misaligned: frozenset[Buffer], gpu: Gpu) -> None:
        super().__init__(kernel, index_dtype, misaligned)
        self.gpu = gpu
        self.shared_bytes: Size = 0
        self.peak_shared_bytes: Size = 0
        self.x, self.y, self.block = (
            self.native(name, (), index_dtype) for name in ("threadIdx.x", "threadIdx.y", "block")
        )

    def expand(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
        source = operands[-1].dtype
        is_packed = primitive.packed and source in HALF_DTYPES and max(operand.lanes for operand in operands) > 1
        is_half_cast = (
            primitive is P.cast and torch.float32 in (source, dtype) and (source in HALF_DTYPES or dtype in HALF_DTYPES)
        )
        if is_packed or (is_half_cast and (operands[0].constant is None or dtype != torch.float32)):
            return None
        if primitive is P.cast and source in (torch.float32, torch.float64) and dtype == torch.uint8:
            return operands[0].to(torch.int64).to(dtype)  # as eager does, so that a negative number wraps
        if primitive in (P.div, P.rem) and source in (torch.int8, torch.int16):
            # NVRTC 13.0 gets a vector of int8 wrong when it sees the divisor to be a negative power of two.
            dividend, divisor = (operand.to(torch.int32).map(_OPAQUE) for operand in operands)
            return dividend.map(primitive, divisor).to(dtype)
        if primitive is P.cast and source == torch.float32 and dtype in _SATURATING and self.gpu.architecture >= 89:
            return overflowing(self.compute(_SATURATING[dtype], operands, torch.uint8), operands[0], dtype)
        return through_float32(self, primitive, operands, dtype)

    def size(self, size: Size) -> Value:
        return Point(self).index(size)

    def split_block(self, inner: Size) -> tuple[Value, Value]:
        """blockIdx.x as (outer, inner)."""
        block = Axis("block", 2**31)
        point = Point(self, counters={block: self.block})
        return point.index(block // inner), point.index(block % inner)

    def shared(self, dtype: torch.dtype, lanes: int, length: Size) -> Array:
        array = self.array(dtype, lanes, length, self.size(self.shared_bytes))
        self.shared_bytes += ceil_div(length * lanes * dtype.itemsize, 16) * 16
        return array

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Shared arrays made inside are free for reuse afterwards."""
        start = self.shared_bytes
        yield
        self.peak_shared_bytes, self.shared_bytes = larger(self.peak_shared_bytes, self.shared_bytes), start
        self.barrier()

    def barrier(self) -> None:
        self.effect("__syncthreads()")


def stepped(start: Value, count: Value | int, step: Value | int) -> Value:
    """start + count * step"""
    code = start.code
    return start.map(index_add, (count if isinstance(count, Value) else code.constant(count)).map(index_mul, step))


def _put_in_shared_memory(
    code: CudaCode, states: States, length: Size, slot: Value, only_if: Value | None
) -> dict[Reduction, list[Array]]:
    arrays = {r: [code.shared(part.dtype, part.lanes, length) for part in state] for r, state in states.items()}
    with code.when(only_if):
        for reduction, state in states.items():
            for array, part in zip(arrays[reduction], state):
                code.set(array, part, slot)
    return arrays


def _across_lanes(code: CudaCode, reduction: Reduction, state: State, width: Value, most: int = WARP) -> State:
    """Merge the states of each `width` neighbouring threads of a warp. All of them get the result."""
    distance = most // 2
    while distance:
        is_inside = width > distance
        if is_inside.constant is not False:
            other = tuple(code.effect(f"shuffle_xor({{0}}, {distance})", part, dtype=part.dtype) for part in state)
            if isinstance(reduction.combiner, Simple):
                merged = reduction.combiner.merge(state, other)
            else:  # merging in the same order on both sides, they round alike
                is_low = (code.x & distance).equals(0)
                merged = reduction.combiner.merge(choose(is_low, state, other), choose(is_low, other, state))
            state = choose(is_inside, merged, state)
        distance //= 2
    return state


def _at_most(size: Size, limit: int) -> int:
    return 1 << (size - 1).bit_length() if isinstance(size, int) else limit


def across_team(code: CudaCode, states: States, team: Size, parity: Value | None = None) -> States:
    """Merge along threadIdx.x. Inside a loop, `parity` alternates between two places so that one barrier is enough."""
    threads = code.size(team)
    states = {reduction: _across_lanes(code, reduction, state, threads) for reduction, state in states.items()}
    if not states or (threads > WARP).constant is False:
        return states
    results = {reduction: [code.array(part.dtype, 1) for part in state] for reduction, state in states.items()}
    _set_all(code, results, states)
    with code.when(threads > WARP):
        most = _at_most(team // WARP, _MOST_WARPS)
        first = code.y * code.size(team // WARP) + (0 if parity is None else parity * _MOST_WARPS)
        arrays = _put_in_shared_memory(
            code, states, 2 * _MOST_WARPS, first + (code.x >> 5), (code.x & (WARP - 1)).equals(0)
        )
        code.barrier()
        warp = code.x & (most - 1)
        is_present = None if team == most * WARP else warp < code.size(team // WARP)
        slot = first + (warp if is_present is None else warp.where(is_present, 0))
        for reduction in states:
            identity = identity_of(code, reduction.combiner, reduction.dtypes)
            theirs = choose(is_present, tuple(code.get(array, slot) for array in arrays[reduction]), identity)
            _set_all(code, results, {reduction: _across_lanes(code, reduction, theirs, code.constant(most), most)})
    return {reduction: tuple(map(code.get, arrays)) for reduction, arrays in results.items()}


def _set_all(code: CudaCode, arrays: Mapping[Reduction, Sequence[Array]], states: States) -> None:
    for reduction, state in states.items():
        for array, part in zip(arrays[reduction], state):
            code.set(array, part)


def _from_block(code: CudaCode, array: Array, rank: Value) -> Value:
    assert array.shared_at is not None
    template = f"read_from_block(({C_TYPES[array.dtype]}*)(shared_memory + {{0}}), {{1}})"
    return code.effect(template, array.shared_at, rank, dtype=array.dtype)


def across_cluster(code: CudaCode, states: States, cluster: Size) -> States:
    """Merge the states of the blocks of a cluster, each reading the others' shared memory."""
    arrays = _put_in_shared_memory(code, states, 1, code.constant(0), code.x.equals(0))
    code.effect("cluster_arrive(); cluster_wait()")
    most = _at_most(cluster, LARGEST_CLUSTER)
    rank = code.x & (code.size(cluster) - 1)
    merged = {}
    for reduction in states:
        theirs = tuple(_from_block(code, array, rank) for array in arrays[reduction])
        merged[reduction] = _across_lanes(code, reduction, theirs, code.size(cluster), most)
    return merged


def down_block(code: CudaCode, states: States, across: Size, down: Size) -> States:
    """Merge along threadIdx.y, whose extent is a power of two, by a tree."""
    if down == 1 or not states:
        return states
    width = code.size(across)
    slot = code.y * width + code.x
    arrays = _put_in_shared_memory(code, states, across * down, slot, None)
    code.barrier()
    levels = code.constant(0)
    for power in range(LARGEST_TEAM.bit_length()):
        levels += (code.size(down) > 1 << power).to(code.index_dtype)
    with code.loop(0, levels) as level:
        distance = code.size(down) >> (level + 1)
        with code.when(code.y < distance):
            for reduction, parts in arrays.items():
                ours, theirs = (tuple(code.get(array, at) for array in parts) for at in (slot, slot + distance * width))
                for array, part in zip(parts, reduction.combiner.merge(ours, theirs)):
                    code.set(array, part, slot)
        code.barrier()
    return {reduction: tuple(code.get(array, code.x) for array in parts) for reduction, parts in arrays.items()}

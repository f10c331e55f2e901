"""The ways that CUDA threads combine or scan their states: in a warp, a block or a cluster."""

import itertools
from collections.abc import Mapping, Sequence

from meshfuse.graph.combiners import EXP_SUM, Combiner, ExpSum, Simple
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.scalars import Reduction
from meshfuse.loops.accumulate import State, choose, identity_of
from meshfuse.loops.ir import Among, Array, Value
from meshfuse.loops.networks import halvings
from meshfuse.targets.cuda.code import CudaCode
from meshfuse.targets.cuda.machine import LARGEST_CLUSTER, WARP
from meshfuse.targets.cuda.schedules import LARGEST_TEAM

States = dict[Reduction, State]

_MOST_WARPS = LARGEST_TEAM // WARP  # in a block


def _put_in_shared_memory(
    code: CudaCode, states: States, length: Size, slot: Value, only_if: Value | None
) -> dict[Reduction, list[Array]]:
    arrays = {r: [code.shared(part.dtype, part.lanes, length) for part in state] for r, state in states.items()}
    with code.when(only_if):
        for reduction, state in states.items():
            for array, part in zip(arrays[reduction], state):
                code.set(array, part, slot)
    return arrays


def _across_lanes(code: CudaCode, combiner: Combiner, state: State, width: Value, most: int = WARP) -> State:
    """Merge the states of each `width` neighbouring threads of a warp. All of them get the result."""
    if isinstance(combiner, ExpSum):  # with the peak found first, each sum is scaled just once
        return EXP_SUM.of_batch([state], lambda simple, states: _across_lanes(code, simple, states[0], width, most))
    distance = most // 2
    while distance:
        is_inside = width > distance
        if is_inside.constant is not False:
            other = tuple(code.exchange(part, distance) for part in state)
            if isinstance(combiner, Simple):
                merged = combiner.merge(state, other)
            else:  # merging in the same order on both sides, they round alike
                is_low = (code.x & distance).equals(0)
                merged = combiner.merge(choose(is_low, state, other), choose(is_low, other, state))
            state = choose(is_inside, merged, state)
        distance //= 2
    return state


def _at_most(size: Size, limit: int) -> int:
    return 1 << (size - 1).bit_length() if isinstance(size, int) else limit


def across_team(code: CudaCode, states: States, team: Size, parity: Value | None = None) -> States:
    """Merge along threadIdx.x. Inside a loop, `parity` alternates between two places so that one barrier is enough."""
    threads = code.size(team)
    states = {reduction: _across_lanes(code, reduction.combiner, state, threads) for reduction, state in states.items()}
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
            _set_all(
                code, results, {reduction: _across_lanes(code, reduction.combiner, theirs, code.constant(most), most)}
            )
    return {reduction: tuple(map(code.get, arrays)) for reduction, arrays in results.items()}


def scan_across_team(
    code: CudaCode, team: int, combiner: Combiner, carry: State, states: Sequence[State]
) -> tuple[list[State], State]:
    """Along threadIdx.x. Each of `states` is one vector of every thread, and the team's next vectors come after."""
    lanes = states[0][0].lanes
    by_lane = [[tuple(code.lanes_of(part, lane, 1) for part in state) for lane in range(lanes)] for state in states]
    within = [list(itertools.accumulate(vector, combiner.merge)) for vector in by_lane]
    in_warp = [_scan_across_lanes(code, combiner, vector[-1], min(team, WARP)) for vector in within]
    warp_totals = _of_every_warp(code, [total for _, total in in_warp], team)
    results = []
    for vector, (before, _), totals in zip(within, in_warp, warp_totals):
        start = carry
        for warp, total in enumerate(totals):
            start = choose((code.x >> 5).equals(warp), carry, start) if warp else start
            carry = combiner.merge(carry, total)
        joined = tuple(code.shuffle(parts, tuple(range(lanes))) if lanes > 1 else parts[0] for parts in zip(*vector))
        results.append(combiner.merge(combiner.merge(start, before), joined))
    return results, carry


def _scan_across_lanes(code: CudaCode, combiner: Combiner, state: State, width: int) -> tuple[State, State]:
    """Among each `width` neighbouring threads of a warp: the state of those before ours, and of them all."""
    before = identity_of(code, combiner, [part.dtype for part in state])
    for distance in halvings(width // 2)[::-1]:
        other, is_high = tuple(code.exchange(part, distance) for part in state), (code.x & distance).differs(0)
        before = choose(is_high, combiner.merge(other, before), before)
        ordered = (choose(is_high, other, state), choose(is_high, state, other))
        state = combiner.merge(*((state, other) if isinstance(combiner, Simple) else ordered))
    return before, state


def _of_every_warp(code: CudaCode, states: Sequence[State], team: int) -> list[list[State]]:
    """For each of a warp's states, that of every warp of its team."""
    if team <= WARP:
        return [[state] for state in states]
    first = code.y * (team // WARP)
    arrays = [[code.shared(part.dtype, 1, _MOST_WARPS) for part in state] for state in states]
    with code.when((code.x & (WARP - 1)).equals(0)):
        for array, part in zip(itertools.chain(*arrays), itertools.chain(*states)):
            code.set(array, part, first + (code.x >> 5))
    code.barrier()
    warps = [first + warp for warp in range(team // WARP)]
    found = [[tuple(code.get(array, warp) for array in parts) for warp in warps] for parts in arrays]
    code.barrier()  # the next turn of a loop writes them again
    return found


def _set_all(code: CudaCode, arrays: Mapping[Reduction, Sequence[Array]], states: States) -> None:
    for reduction, state in states.items():
        for array, part in zip(arrays[reduction], state):
            code.set(array, part)


def across_cluster(code: CudaCode, states: States, cluster: Size) -> States:
    """Merge the states of the blocks of a cluster, each reading the others' shared memory."""
    arrays = _put_in_shared_memory(code, states, 1, code.constant(0), code.x.equals(0))
    code.barrier(Among.CLUSTER)
    most = _at_most(cluster, LARGEST_CLUSTER)
    rank = code.x & (code.size(cluster) - 1)
    merged = {}
    for reduction in states:
        theirs = tuple(code.get_from_block(array, code.constant(0), rank) for array in arrays[reduction])
        merged[reduction] = _across_lanes(code, reduction.combiner, theirs, code.size(cluster), most)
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

"""The loops of attention for a few queries.

Queries are the rows of the tensor cores' tiles. Keys and values go from memory straight into the other side, and the
scores come out where the next multiplication wants its weights. Each warp keeps a running state. Those are merged in
a fixed order: across the block, and then across its cluster.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import MAX, SUM, Combiner, exp_below
from meshfuse.graph.symbolic import ceil_div, hint, is_multiple
from meshfuse.kernel.attention import Attending, as_attention
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.products import largest_load
from meshfuse.kernel.scalars import TRUE, Part, Scalar
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import State, merge_all, publish
from meshfuse.loops.ir import Among, Element, Prefetch, Value, WaitForPrevious
from meshfuse.loops.points import Point
from meshfuse.loops.positions import is_inside, moved_to
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.fragments import (
    Thread,
    Vector,
    elements_of,
    in_runs,
    is_settled,
    lanes_along,
    loads_in,
    vectors_of_run,
    zeros,
)
from meshfuse.targets.cuda.machine import LINES, QUARTERS, RUN, WARP
from meshfuse.targets.cuda.schedules import FewQueries, Geometry


def few_queries(code: CudaCode, kernel: Kernel, schedule: FewQueries) -> Geometry:
    attention = as_attention(kernel)
    assert attention is not None
    return _Block(code, attention, schedule).run()


class _Block:
    """A thread has the scores of one query in each *half* of the tile, for two tokens in each eight."""

    def __init__(self, code: CudaCode, attention: Attending, schedule: FewQueries) -> None:
        self.code, self.attention, self.schedule = code, attention, schedule
        self.thread = Thread(code, schedule.warps * WARP)
        self.halves = range(ceil_div(schedule.rows, LINES))
        self.eights = range(schedule.tokens // LINES)
        self.overruns_tokens = not is_multiple(extent_of(attention.tokens), schedule.tokens)
        self.key_lanes = lanes_along(largest_load([attention.key]), attention.depth)
        self.value_lanes = lanes_along(largest_load([attention.value]), attention.features)
        self.features = hint(extent_of(attention.features))
        self.bands = range(ceil_div(self.features, LINES * self.value_lanes))  # of 8 vectors of features

        pieces, row_tiles = schedule.pieces or 1, ceil_div(extent_of(attention.rows), schedule.rows)
        self.sharers = pieces * schedule.cluster  # blocks
        self.blocks = extent_of(attention.batch) * row_tiles * self.sharers
        extents = (extent_of(attention.batch), row_tiles, pieces, schedule.cluster)
        head, self.row_tile, piece, self.rank = code.digits_of_block(extents)
        self.origin = moved_to(Point(code, counters={piece_axis(pieces): piece}), attention.batch, head, 1, False)
        self.first_chunk = stepped(
            stepped(self.rank, piece, schedule.cluster), self.thread.warp, code.size(self.sharers)
        )
        self.chunks = code.size(ceil_div(extent_of(attention.tokens), schedule.tokens))
        self.cached = [load for x in (attention.key, attention.value) if (load := largest_load([x]))]
        code.read_once.update(load.buffer for load in self.cached)

        self.peaks, self.totals = ([code.array(torch.float32, 1) for _ in self.halves] for _ in range(2))
        self.sums = [[code.array(torch.float32, 4) for _ in range(self.value_lanes)] for _ in self.bands]

    def run(self) -> Geometry:
        code, schedule = self.code, self.schedule
        self._prefetch()
        code.emit(WaitForPrevious(releases_next=True))
        queries = [self._along_depth(self._row_at(half), self.attention.query) for half in self.halves]
        for array in itertools.chain(self.peaks, self.totals, *self.sums):
            code.set(array, code.constant(-math.inf if array in self.peaks else 0, torch.float32))
        stride = code.size(self.sharers * schedule.warps)
        with code.loop(self.first_chunk, self.chunks, stride) as chunk, code.when(self._is_any_visible(chunk)):
            keys = [self._key_vectors(chunk, eight) for eight in self.eights]
            values = [self._value_vectors(chunk, band) for band in self.bands]
            _start_loads(keys, self.attention.key)
            _start_loads(values, self.attention.value)
            self._add_values(self._weights(chunk, self._dots(queries, keys)), values)
        self._finish(self._merge_warps())
        return Geometry(self.blocks, schedule.warps * WARP, 1, schedule.cluster, schedule.blocks_per_sm)

    def _prefetch(self) -> None:
        """The launch ahead may be writing the keys, but bringing them into the L2 cache is safe even so."""
        code, chunk = self.code, self.first_chunk
        addressing = [child for load in self.cached for child in load.children]
        if not is_settled(code, [self.attention.visible, *addressing]) or not code.settled:
            return
        with code.when(chunk < self.chunks), code.when(self._is_any_visible(chunk)):
            keys = [self._key_vectors(chunk, eight) for eight in self.eights]
            values = [self._value_vectors(chunk, band) for band in self.bands]
            for load, vectors in zip(self.cached, (keys, values)):
                for vector in itertools.chain(*vectors):
                    place, _ = vector.point.place(load)
                    if place.offset.lanes == 1:
                        code.emit(Prefetch(replace(place, mask=None)))

    def _row_at(self, half: int) -> Point:
        row = stepped(self.thread.line + half * LINES, self.row_tile, self.schedule.rows)
        return moved_to(self.origin, self.attention.rows, row)

    def _token_at(self, point: Point, token: Value) -> Vector:
        tokens = self.attention.tokens
        inside = is_inside(point, tokens, token) if self.overruns_tokens else None
        return Vector(moved_to(point, tokens, token, 1, self.overruns_tokens), inside)

    def _own_tokens(self, chunk: Value) -> list[Value]:
        first = stepped(self.thread.quarter * 2, chunk, self.schedule.tokens)
        return [first + (eight * LINES + odd) for eight in self.eights for odd in (0, 1)]

    def _is_any_visible(self, chunk: Value) -> Value | None:
        if self.attention.visible is TRUE:
            return None
        points = [
            self._token_at(self._row_at(h), token).point for h in self.halves for token in self._own_tokens(chunk)
        ]
        return self.code.any_in_warp(functools.reduce(operator.or_, (x.value(self.attention.visible) for x in points)))

    def _depth_vectors(self, point: Point) -> list[Vector]:
        depth, length = self.attention.depth, max(self.key_lanes, RUN)
        steps, left_over = divmod(hint(extent_of(depth)), QUARTERS * length)
        return [
            vector
            for step in range(steps + bool(left_over))
            for vector in vectors_of_run(
                point, depth, self.thread.quarter + step * QUARTERS, length, self.key_lanes, step == steps
            )
        ]

    def _along_depth(self, point: Point, scalar: Scalar) -> list[Sequence[Element]]:
        return in_runs(elements_of(self._depth_vectors(point), scalar))

    def _key_vectors(self, chunk: Value, eight: int) -> list[Vector]:
        token = stepped(self.thread.line + eight * LINES, chunk, self.schedule.tokens)
        return self._depth_vectors(self._token_at(self.origin, token).point)

    def _value_vectors(self, chunk: Value, band: int) -> list[Vector]:
        """One for each of the thread's tokens."""
        may_overrun = (band + 1) * LINES * self.value_lanes > self.features
        features, vector = self.attention.features, self.thread.line + band * LINES
        point = moved_to(self.origin, features, vector, self.value_lanes, may_overrun)
        return [self._token_at(point, token) for token in self._own_tokens(chunk)]

    def _dots(self, queries: Sequence[Sequence[Sequence[Element]]], keys: Sequence[Sequence[Vector]]) -> list[Value]:
        """For each eight tokens."""
        dots = []
        for vectors in keys:
            sums = zeros(self.code)
            for number, right in enumerate(in_runs(elements_of(vectors, self.attention.key))):
                sums = self.code.multiply_tiles(sums, *_top_and_bottom([half[number] for half in queries]), right)
            dots.append(sums)
        return dots

    def _weights(self, chunk: Value, dots: Sequence[Value]) -> list[list[Element]]:
        """For each half, the weights of the thread's tokens. The running states move to the new peaks."""
        code, attention = self.code, self.attention
        weights, shrinks = [], []
        for half in self.halves:
            scores = []
            for number, token in enumerate(self._own_tokens(chunk)):
                at = self._token_at(self._row_at(half), token)
                at.point.values[Part(attention.dot, 0)] = code.lanes_of(dots[number // 2], 2 * half + number % 2, 1)
                score = at.point.value(attention.score)
                scores.append(score if at.inside is None else score.where(at.inside, -math.inf))
            before = code.get(self.peaks[half])
            peak = self._across_line(MAX, merge_all(MAX, [(score,) for score in (*scores, before)]))
            wide, shrink = [exp_below(score, peak) for score in scores], exp_below(before, peak)
            (added,) = merge_all(SUM, [(weight,) for weight in wide])
            code.set(self.peaks[half], peak)
            code.set(self.totals[half], code.get(self.totals[half]).map(P.fma, shrink, added))
            narrow = code.vector_of(wide).to(attention.value.dtype)
            weights.append([Element(narrow, lane) for lane in range(narrow.lanes)])
            shrinks += [shrink, shrink]
        for array in itertools.chain(*self.sums):
            code.set(array, code.get(array) * code.vector_of((shrinks * 2)[:4]))
        return weights

    def _across_line(self, combiner: Combiner, state: State) -> Value:
        for distance in (1, 2):
            state = combiner.merge(state, (self.code.exchange(state[0], distance),))
        return state[0]

    def _add_values(self, weights: Sequence[Sequence[Element]], values: Sequence[Sequence[Vector]]) -> None:
        code, lanes = self.code, self.value_lanes
        for arrays, vectors in zip(self.sums, values):
            elements = elements_of(vectors, self.attention.value)
            for lane, array in enumerate(arrays):
                sums = code.get(array)
                for number, right in enumerate(in_runs(elements[lane::lanes])):
                    sums = code.multiply_tiles(sums, *_top_and_bottom([in_runs(x)[number] for x in weights]), right)
                if len(weights) == 1:  # the bottom stays 0, and so needs no registers
                    zero = code.constant(0, torch.float32)
                    sums = code.vector_of([code.lanes_of(sums, 0, 1), code.lanes_of(sums, 1, 1), zero, zero])
                code.set(array, sums)

    def _merge_warps(self) -> Callable[[Value], State]:
        """A function from a result's place in the tile to the block's (peak, total, weighted sum) for it."""
        code, thread, rows, warps = self.code, self.thread, self.schedule.rows, self.schedule.warps
        pitch = len(self.bands) * LINES * self.value_lanes + 1  # odd, so that lines fall in different banks
        peaks, totals = (code.shared(torch.float32, 1, warps * rows) for _ in range(2))
        sums = code.shared(torch.float32, 1, warps * rows * pitch)
        for half in self.halves:
            row, total = thread.line + half * LINES, self._across_line(SUM, (code.get(self.totals[half]),))
            slot = stepped(row, thread.warp, rows)
            with code.when(row < rows):
                with code.when(thread.quarter.equals(0)):
                    code.set(peaks, code.get(self.peaks[half]), slot)
                    code.set(totals, total, slot)
                start = stepped(thread.quarter * (2 * self.value_lanes), slot, pitch)
                for band, lane, odd in itertools.product(self.bands, range(self.value_lanes), (0, 1)):
                    value = code.lanes_of(code.get(self.sums[band][lane]), 2 * half + odd, 1)
                    code.set(sums, value, start + ((band * LINES + odd) * self.value_lanes + lane))
        code.barrier()

        def state_at(place: Value) -> State:
            slots = [place / self.features + warp * rows for warp in range(warps)]
            feature = place.map(P.rem, self.features)
            return _merged(
                [(code.get(peaks, x), code.get(totals, x), code.get(sums, stepped(feature, x, pitch))) for x in slots]
            )

        return state_at

    def _finish(self, state_at: Callable[[Value], State]) -> None:
        """In a cluster, each block finishes a part of the results from the states of all."""
        code, schedule = self.code, self.schedule
        count, threads = schedule.rows * self.features, schedule.warps * WARP
        if schedule.cluster == 1:
            with code.loop(self.thread.number, count, threads) as place:
                self._store(place, state_at(place))
            return
        arrays = [code.shared(torch.float32, 1, count) for _ in range(3)]
        with code.loop(self.thread.number, count, threads) as place:
            for array, part in zip(arrays, state_at(place)):
                code.set(array, part, place)
        code.barrier(Among.CLUSTER)
        share = ceil_div(count, schedule.cluster)
        first = self.rank * share
        with code.loop(first + self.thread.number, (first + share).map(P.minimum, count), threads) as place:
            ranks = map(code.constant, range(schedule.cluster))
            self._store(place, _merged([tuple(code.get_from_block(x, place, rank) for x in arrays) for rank in ranks]))
        code.barrier(Among.CLUSTER)  # the others may still be reading our shared memory

    def _store(self, place: Value, state: State) -> None:
        attention = self.attention
        row = stepped(place / self.features, self.row_tile, self.schedule.rows)
        point = moved_to(self.origin, attention.rows, row, 1, False)
        point = moved_to(point, attention.features, place.map(P.rem, self.features), 1, False)
        is_whole = is_multiple(extent_of(attention.rows), self.schedule.rows)
        with self.code.when(None if is_whole else is_inside(point, attention.rows, row)):
            publish(point, attention.average, attention.combiner.averaged(*state))
            point.store(attention.kernel.stores)


def _start_loads(vectors: Sequence[Sequence[Vector]], scalar: Scalar) -> None:
    for vector, load in itertools.product(itertools.chain(*vectors), loads_in([scalar])):
        vector.point.value(load)


def _top_and_bottom(halves: Sequence[Sequence[Element]]) -> tuple[Sequence[Element], Sequence[Element]]:
    return halves[0], halves[1] if len(halves) > 1 else ()


def _merged(states: Sequence[State]) -> State:
    """Of (peak, total, weighted sum)."""
    (peak,) = merge_all(MAX, [state[:1] for state in states])
    shrinks = [exp_below(state[0], peak) for state in states]
    total, weighted = (
        merge_all(SUM, [(state[part] * shrink,) for state, shrink in zip(states, shrinks)])[0] for part in (1, 2)
    )
    return peak, total, weighted

"""The loops of attention for a few queries. Tokens come one vector at a time, and a hidden vector is skipped."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import MAX, SUM, exp_below
from meshfuse.graph.symbolic import Axis, ceil_div, hint, is_multiple
from meshfuse.kernel.attention import Attending, as_attention
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.products import largest_load
from meshfuse.kernel.scalars import TRUE, Part, Scalar
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import merge_lanes, publish
from meshfuse.loops.ir import Place, Value, Write
from meshfuse.loops.points import Point
from meshfuse.loops.positions import is_inside, moved_to
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.prefetching import prefetch
from meshfuse.targets.cpu.schedules import FewQueries
from meshfuse.targets.cpu.walks import Run, tasks


def few_queries(code: CpuCode, kernel: Kernel, schedule: FewQueries) -> None:
    attention = as_attention(kernel)
    assert attention is not None
    pieces = piece_axis(schedule.pieces or 1)
    row_tiles = Axis("row_tile", ceil_div(extent_of(attention.rows), schedule.rows))
    with tasks(code, (*attention.batch, row_tiles, pieces)) as (head, numbers):
        task = _Task(code, attention, head, [numbers[row_tiles] * schedule.rows + row for row in range(schedule.rows)])
        tokens = Run(head, attention.tokens)
        # Pieces take turns, so that they share the filled part of a cache evenly.
        with code.loop(numbers[pieces], tokens.count, code.size(pieces.extent)) as chunk:
            task.add(tokens.point(chunk, not is_multiple(tokens.length, code.lanes)), chunk * code.lanes)
        task.finish()


class _Task:
    def __init__(self, code: CpuCode, attention: Attending, head: Point, rows: Sequence[Value]) -> None:
        self.code, self.attention, self.head, self.rows = code, attention, head, rows
        # For one vector of tokens: first the dots of each row, and then its weights.
        self.per_token = code.shared_buffer("per_token", torch.float32, len(rows) * code.lanes)
        self.peaks = [code.array(torch.float32, 1) for _ in rows]
        self.totals = [code.array(torch.float32, code.lanes) for _ in rows]
        self.queries, self.sums = (
            [code.array(torch.float32, code.lanes, hint(ceil_div(extent_of(axes), code.lanes))) for _ in rows]
            for axes in (attention.depth, attention.features)
        )
        zero = code.constant(0, torch.float32)
        for row, peak, total, query, sums in zip(rows, self.peaks, self.totals, self.queries, self.sums):
            code.set(peak, code.constant(-math.inf, torch.float32))
            code.set(total, zero)
            for point, slot in self._vectors(self._at_row(head, row), attention.depth):
                code.set(query, self._wide(point, attention.query), slot)
            for _, slot in self._vectors(head, attention.features):
                code.set(sums, zero, slot)

    def _at_row(self, point: Point, row: Value) -> Point:
        return moved_to(point, self.attention.rows, row)

    def _vectors(self, point: Point, axes: Sequence[Axis]) -> list[tuple[Point, Value]]:
        """Along a head, each with its number."""
        run, length, lanes = Run(point, axes), hint(extent_of(axes)), self.code.lanes
        slots = [(self.code.constant(first // lanes), first + lanes > length) for first in range(0, length, lanes)]
        return [(run.point(slot, is_masked), slot) for slot, is_masked in slots]

    def _wide(self, point: Point, scalar: Scalar) -> Value:
        """In float32, and 0 past the end of a head."""
        value, inside = point.value(scalar).to(torch.float32), point.inside(frozenset(self.attention.depth))
        return value if inside is None else value.where(inside, 0)

    def _place(self, row: int, token: Value) -> Place:
        return Place(self.per_token, token + row * self.code.lanes, None, is_aligned=False)

    def add(self, tokens: Point, first: Value) -> None:
        code, attention = self.code, self.attention
        points = [self._at_row(tokens, row).at({}, {}) for row in self.rows]
        visible = functools.reduce(operator.or_, (point.value(attention.visible) for point in points))
        count = (code.size(extent_of(attention.tokens)) - first).map(P.minimum, code.lanes)
        with code.when(None if attention.visible is TRUE else merge_lanes(MAX, (visible.to(torch.int32),))[0] > 0):
            with code.loop(0, count) as token:
                self._find_dots(first, token)
            shrinks = [self._find_weights(row, point) for row, point in enumerate(points)]
            self._add_values(first, count, shrinks)

    def _find_dots(self, first: Value, token: Value) -> None:
        code, attention = self.code, self.attention
        point = moved_to(self.head, attention.tokens, first + token, 1, False)
        dots = [code.constant(0, torch.float32)] * len(self.rows)
        for along, slot in self._vectors(point, attention.depth):
            key = self._wide(along, attention.key)
            dots = [code.get(query, slot).map(P.fma, key, dot) for query, dot in zip(self.queries, dots)]
        for across, _ in self._vectors(point, attention.features):
            prefetch([load for load in [largest_load([attention.value])] if load], across, 0)
        for row, dot in enumerate(dots):
            code.emit(Write(self._place(row, token), merge_lanes(SUM, (dot,))[0]))

    def _find_weights(self, row: int, tokens: Point) -> Value:
        """Returns the factor by which the row's sums shrink at its new peak."""
        code, place = self.code, self._place(row, self.code.constant(0))
        tokens.values[Part(self.attention.dot, 0)] = code.read(place, code.lanes)
        scores, inside = tokens.value(self.attention.score), tokens.inside(frozenset(self.attention.tokens))
        scores = scores if inside is None else scores.where(inside, -math.inf)
        before = code.get(self.peaks[row])
        peak = merge_lanes(MAX, (scores,))[0].map(P.maximum, before)
        weights, shrink = exp_below(scores, peak), exp_below(before, peak)
        code.set(self.peaks[row], peak)
        code.set(self.totals[row], code.get(self.totals[row]).map(P.fma, shrink, weights))
        code.emit(Write(place, weights))
        return shrink

    def _add_values(self, first: Value, count: Value, shrinks: Sequence[Value]) -> None:
        code, attention = self.code, self.attention
        for across, slot in self._vectors(self.head, attention.features):
            added = [code.array(torch.float32, code.lanes) for _ in self.rows]
            for array in added:
                code.set(array, code.constant(0, torch.float32))
            with code.loop(0, count) as token:
                value = moved_to(across, attention.tokens, first + token, 1, False).value(attention.value)
                for row, array in enumerate(added):
                    weight = code.read(self._place(row, token), 1)
                    code.set(array, value.to(torch.float32).map(P.fma, weight, code.get(array)))
            for sums, array, shrink in zip(self.sums, added, shrinks):
                code.set(sums, code.get(sums, slot).map(P.fma, shrink, code.get(array)), slot)

    def finish(self) -> None:
        code, attention = self.code, self.attention
        for row, peak, totals, sums in zip(self.rows, self.peaks, self.totals, self.sums):
            with code.when(is_inside(self.head, attention.rows, row)):
                (total,) = merge_lanes(SUM, (code.get(totals),))
                for ((point, slot),) in Run(self._at_row(self.head, row), attention.features).batches(1):
                    publish(
                        point,
                        attention.average,
                        attention.combiner.averaged(code.get(peak), total, code.get(sums, slot)),
                    )
                    point.store(attention.kernel.stores)

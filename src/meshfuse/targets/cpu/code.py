"""The loop IR as one CPU thread sees it."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Size
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, Load
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Place, Value
from meshfuse.loops.narrow import through_float32, to_bfloat16
from meshfuse.loops.points import Point
from meshfuse.targets.cpu import maths
from meshfuse.targets.cpu.machine import Processor

# A NaN that one of these returns is an operand's, or else the processor's default.
_PASS_NANS_ON = (P.add, P.sub, P.mul, P.div, P.fma, P.neg)
_WIDEST_SPAN = 4  # vectors


class CpuCode(Code):
    def __init__(
        self, kernel: Kernel, index_dtype: torch.dtype, misaligned: frozenset[Buffer], processor: Processor
    ) -> None:
        super().__init__(kernel, index_dtype, misaligned)
        self.processor, self.lanes = processor, processor.lanes
        self.non_temporal: set[Buffer] = set()  # written past the cache
        self._with_short_nans: set[Value] = set()  # widened from bfloat16, or computed from such values

    def size(self, size: Size) -> Value:
        return Point(self).index(size)

    def thread_range(self, tasks: Size) -> tuple[Value, Value]:
        """This thread's part of range(tasks)."""
        thread, threads = self.argument("thread", torch.int64), self.argument("threads", torch.int64)
        first, last = (self.size(tasks).to(torch.int64) * edge / threads for edge in (thread, thread + 1))
        return first.to(self.index_dtype), last.to(self.index_dtype)

    def apply(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        result = super().apply(primitive, operands, dtype)
        is_widened = primitive is P.cast and operands[0].dtype == torch.bfloat16
        stays_short = primitive in _PASS_NANS_ON and all(map(self._has_only_short_nans, operands))
        if dtype == torch.float32 and (is_widened or stays_short):
            self._with_short_nans.add(result)
        return result

    def read_nearby(self, point: Point, load: Load, place: Place, guard: Value | None) -> Value | None:
        """Masked loads of the span that the lanes cover, and a shuffle. A gather takes several times as long."""
        found, lanes = point.lane_steps(load) if place.offset.lanes > 1 else None, point.lanes
        if found is None or max(found[1]) - min(found[1]) >= _WIDEST_SPAN * lanes:
            return None
        start, steps = found[0] + min(found[1]), [step - min(found[1]) for step in found[1]]
        true, false = (self.spread(self.constant(value, torch.bool), lanes) for value in (True, False))
        wanted = true if place.mask is None else self.spread(place.mask, lanes)
        vectors = []
        for first in range(0, max(steps) + 1, lanes):
            users = [[lane for lane, step in enumerate(steps) if step == first + at] for at in range(lanes)]
            turns = itertools.zip_longest(*users, fillvalue=lanes)
            mask = functools.reduce(operator.or_, (self.shuffle([wanted, false], turn) for turn in turns), false)
            vectors.append(self.read(point.vector_at(load.buffer, start + first, mask), lanes))
        return self.shuffle(vectors, tuple(steps))

    def _has_only_short_nans(self, value: Value) -> bool:
        return value in self._with_short_nans or (value.constant is not None and not math.isnan(value.constant))

    def expand(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
        source = operands[-1].dtype
        if primitive is P.cast and {source, dtype} == {torch.float16, torch.float32} and self.processor.has("f16c"):
            return None
        if primitive is P.cast and dtype == torch.bfloat16 and operands[0] in self._with_short_nans:
            return to_bfloat16(operands[0], has_short_nans=True)
        if expanded := through_float32(self, primitive, operands, dtype):
            return expanded
        if primitive is P.cast and dtype == torch.bool:
            return operands[0].differs(0)
        if primitive is P.cast and source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            return operands[0].to(torch.int32).to(dtype)  # as eager does, so that a number out of range wraps
        if primitive is P.philox:
            return maths.philox(*operands)
        if source.is_floating_point and primitive in maths.OF_FLOATS:
            return maths.OF_FLOATS[primitive](*operands)
        if source == torch.float32 and primitive is P.exp and operands[0].lanes == 16 == self.lanes:
            return maths.scaled_exp(operands[0], self._scale)
        if source == torch.float32 and primitive in maths.OF_FLOAT32:
            return maths.OF_FLOAT32[primitive](*operands)
        return None

    def _scale(self, value: Value, exponent: Value) -> Value:
        vector = "<16 x float>"
        operands = f"{vector} {{0}}, {vector} {{1}}, {vector} zeroinitializer, i16 -1, i32 4"
        return self.native(
            f"call {vector} @llvm.x86.avx512.mask.scalef.ps.512({operands})", (value, exponent), torch.float32, 16
        )

    def compute(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        lanes = max(operand.lanes for operand in operands)
        return super().compute(primitive, [self.spread(operand, lanes) for operand in operands], dtype)

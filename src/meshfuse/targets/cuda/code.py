"""The loop IR as CUDA threads see it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.combiners import Simple
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Axis, Size, ceil_div, larger, product, unflatten
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.products import has_products
from meshfuse.kernel.scalars import Buffer, Load
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import (
    Among,
    AnyInWarp,
    Array,
    Atomic,
    Barrier,
    Element,
    Exchange,
    GetFromBlock,
    MultiplyTiles,
    Place,
    ReadOnce,
    Value,
    index_add,
    index_mul,
)
from meshfuse.loops.narrow import overflowing, through_float32
from meshfuse.loops.points import Point
from meshfuse.targets.cuda.bit_fields import BitFields
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.nearby import NearbyLoads
from meshfuse.targets.cuda.printer import type_of

_FIRST_WITH_FLOAT8 = 89
_OPAQUE = Primitive("opaque", None, "opaque({0})")
_SATURATING = {
    torch.float8_e4m3fn: Primitive("saturating_e4m3", None, "saturating_float8_e4m3fn({0})"),
    torch.float8_e5m2: Primitive("saturating_e5m2", None, "saturating_float8_e5m2({0})"),
}


class CudaCode(Code):
    def __init__(
        self,
        kernel: Kernel,
        index_dtype: torch.dtype,
        misaligned: frozenset[Buffer],
        gpu: Gpu,
        settled: frozenset[Buffer] = frozenset(),
    ) -> None:
        super().__init__(kernel, index_dtype, misaligned)
        self.gpu, self.settled = gpu, settled
        self.read_once: set[Buffer] = set()  # a schedule names those that it reads only once
        self._words: dict[Value, Value] = {}  # the words that a vector was read as
        self._fields = BitFields(self, has_float8_casts=gpu.architecture >= _FIRST_WITH_FLOAT8)
        self._nearby = None if has_products(kernel) or kernel.contractions else NearbyLoads(kernel)
        self.is_atomic = False  # whether a schedule lets several threads accumulate in one place
        self.shared_bytes: Size = 0
        self.peak_shared_bytes: Size = 0
        self.x, self.y, self.block = (
            self.native(name, (), index_dtype) for name in ("threadIdx.x", "threadIdx.y", "block")
        )

    def apply(self, primitive: Primitive, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        if not self.read_once:
            return super().apply(primitive, operands, dtype)
        if converted := self._fields.converted(primitive, operands, dtype):
            return converted
        result = super().apply(primitive, operands, dtype)
        self._fields.follow(result, primitive, operands)
        return result

    def read(self, place: Place, lanes: int) -> Value:
        dtype = place.buffer.dtype
        is_in_words = lanes * dtype.itemsize in (4, 8, 16) and dtype.itemsize <= 4 and dtype != torch.bool
        if place.buffer not in self.read_once or not place.is_one_vector or not is_in_words:
            return super().read(place, lanes)
        return self.from_words(self._read(ReadOnce, place, torch.uint32, lanes * dtype.itemsize // 4), dtype)

    def read_nearby(self, point: Point, load: Load, place: Place, guard: Value | None) -> Value | None:
        return self._nearby.read(point, load, guard) if self._nearby else None

    def accumulate(self, place: Place, value: Value, combiner: Simple) -> None:
        if self.is_atomic:
            self.emit(Atomic(place, value, combiner.primitive))
        else:
            super().accumulate(place, value, combiner)

    def words_of(self, vector: Value) -> Value | None:
        """The words that a vector was read as. Holding those takes no instruction, and so does not wait for them."""
        return self._words.get(vector)

    def from_words(self, words: Value, dtype: torch.dtype) -> Value:
        lanes = words.lanes * 4 // dtype.itemsize
        vector = self.native(f"bit_cast<{type_of(dtype, lanes)}>({{0}})", [words], dtype, lanes)
        self._words[vector] = words
        self._fields.start(vector, words)
        return vector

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
        if (
            primitive is P.cast
            and source == torch.float32
            and dtype in _SATURATING
            and self.gpu.architecture >= _FIRST_WITH_FLOAT8
        ):
            return overflowing(self.compute(_SATURATING[dtype], operands, torch.uint8), operands[0], dtype)
        return through_float32(self, primitive, operands, dtype)

    def size(self, size: Size) -> Value:
        return Point(self).index(size)

    def split_block(self, inner: Size) -> tuple[Value, Value]:
        """blockIdx.x as (outer, inner)."""
        block = Axis("block", 2**31)
        point = Point(self, counters={block: self.block})
        return point.index(block // inner), point.index(block % inner)

    def digits_of_block(self, extents: Sequence[Size]) -> list[Value]:
        """The block's position in a row-major grid."""
        block = Axis("block", product(extents))
        point = Point(self, counters={block: self.block})
        return [point.index(0 if extent == 1 else digit) for extent, digit in zip(extents, unflatten(block, extents))]

    def shared(self, dtype: torch.dtype, lanes: int, length: Size) -> Array:
        array = self.array(dtype, lanes, length, self.size(self.shared_bytes))
        self.shared_bytes += ceil_div(length * lanes * dtype.itemsize, 16) * 16
        return array

    def vector_of(self, values: Sequence[Value]) -> Value:
        """Of 32-bit numbers."""
        listed = ", ".join(f"{{{number}}}" for number in range(len(values)))
        return self.native(f"{{{{{listed}}}}}", values, values[0].dtype, len(values))

    def any_in_warp(self, condition: Value) -> Value:
        result = self.fresh(torch.bool)
        self.emit(AnyInWarp(result, condition))
        return result

    def multiply_tiles(
        self, sums: Value, top: Sequence[Element], bottom: Sequence[Element], right: Sequence[Element], columns: int = 8
    ) -> Value:
        result = self.fresh(torch.float32, 4)
        self.emit(MultiplyTiles(result, sums, tuple(top), tuple(bottom), tuple(right), columns))
        return result

    def exchange(self, value: Value, distance: Value | int) -> Value:
        result = self.fresh(value.dtype)
        self.emit(Exchange(result, value, distance if isinstance(distance, Value) else self.constant(distance)))
        return result

    def get_from_block(self, array: Array, index: Value, block: Value) -> Value:
        result = self.fresh(array.dtype, array.lanes)
        self.emit(GetFromBlock(result, array, index, block))
        return result

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Shared arrays made inside are free for reuse afterwards."""
        start = self.shared_bytes
        yield
        self.peak_shared_bytes, self.shared_bytes = larger(self.peak_shared_bytes, self.shared_bytes), start
        self.barrier()

    def barrier(self, among: Among = Among.BLOCK) -> None:
        self.emit(Barrier(among))


def stepped(start: Value, count: Value | int, step: Value | int) -> Value:
    """start + count * step"""
    code = start.code
    return start.map(index_add, (count if isinstance(count, Value) else code.constant(count)).map(index_mul, step))

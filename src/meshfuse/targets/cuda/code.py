"""The loop IR as CUDA threads see it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.primitives import Primitive
from meshfuse.graph.symbolic import Axis, Size, ceil_div, larger
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer, Space
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Alias, Among, Array, Barrier, Exchange, GetFromBlock, Value, index_add, index_mul
from meshfuse.loops.narrow import overflowing, through_float32
from meshfuse.loops.points import Point
from meshfuse.targets.cuda.machine import Gpu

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

    def shared_buffer(self, name: str, dtype: torch.dtype, length: Size) -> Buffer:
        """Shared memory that a kernel's loads and stores can name."""
        buffer = Buffer(name, dtype, Space.SHARED)
        self.emit(Alias(buffer, self.shared(dtype, 1, length)))
        return buffer

    def exchange(self, value: Value, distance: int) -> Value:
        result = self.fresh(value.dtype)
        self.emit(Exchange(result, value, distance))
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

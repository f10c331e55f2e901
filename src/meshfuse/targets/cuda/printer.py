"""The loop IR as CUDA C++."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import HALF_DTYPES
from meshfuse.graph.primitives import ByKind
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import (
    Alias,
    Among,
    AnyInWarp,
    Array,
    Atomic,
    AwaitSums,
    Barrier,
    Compute,
    Element,
    Exchange,
    Fail,
    Get,
    GetFromBlock,
    If,
    Loop,
    MultiplyTiles,
    Native,
    Pick,
    Place,
    Prefetch,
    Read,
    ReadOnce,
    Set,
    Shuffle,
    Statement,
    Transpose,
    Value,
    WaitForPrevious,
    Write,
    every_statement,
    operands_of,
)
from meshfuse.loops.narrow import bits_of, is_narrow

C_TYPES = {
    **{torch.bool: "bool", torch.float32: "float", torch.float64: "double"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "int", torch.int64: "i64"},
    **{torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32", torch.uint64: "u64"},
    **{torch.float16: "u16", torch.bfloat16: "u16", torch.float8_e4m3fn: "u8", torch.float8_e5m2: "u8"},
}
MEMORY_TYPES = C_TYPES | {torch.bool: "u8"}  # see `as_bools`
_HALF_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_FEWEST_DIVIDENDS = 4  # that repay a reciprocal
_BARRIERS = {
    Among.WARP: "__syncwarp();",
    Among.BLOCK: "__syncthreads();",
    Among.CLUSTER: "cluster_arrive(); cluster_wait();",
}


def print_body(code: Code) -> list[str]:
    return [
        *map(_declaration, (array for array in code.arrays if array.shared_at is None)),
        *_Printer(code).block(code.body),
    ]


def type_of(dtype: torch.dtype, lanes: int) -> str:
    if lanes == 1:
        return C_TYPES[dtype]
    return f"Halves<{lanes}>" if dtype in HALF_DTYPES else f"Vec<{C_TYPES[dtype]}, {lanes}>"


def _declaration(array: Array) -> str:
    return f"{type_of(array.dtype, array.lanes)} {array.name}[{array.length}];"


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if is_narrow(dtype):
        return f"{C_TYPES[dtype]}({bits_of(number, dtype):#x})"
    if not dtype.is_floating_point:
        plain = dtype == torch.int32 and number >= 0
        return (
            str(number)
            if plain
            else f"{C_TYPES[dtype]}({number if abs(number) < 2**63 else f'{int(number) % 2**64}u'})"
        )
    if not math.isfinite(number):
        bits = 0x7FC00000 if math.isnan(number) else 0x7F800000 if number > 0 else 0xFF800000
        return f"{C_TYPES[dtype]}(bit_cast<float>({bits:#x}u))"
    text = repr(number) + ("f" if dtype == torch.float32 else "")
    return f"({text})" if text.startswith("-") else text


def _is_pairwise(statement: Compute) -> bool:
    """Whether it makes two 16-bit floats at a time."""
    makes_halves = statement.result.dtype in HALF_DTYPES and statement.result.lanes > 1
    return makes_halves and (statement.primitive is P.cast or statement.primitive.packed is not None)


def _shares_a_divisor(statement: Compute) -> bool:
    is_float_division = statement.primitive is P.div and statement.result.dtype == torch.float32
    return is_float_division and statement.operands[0].lanes >= _FEWEST_DIVIDENDS and statement.operands[1].lanes == 1


def _is_lane_by_lane(statement: Compute) -> bool:
    return statement.result.lanes > 1 and not _is_pairwise(statement) and not _shares_a_divisor(statement)


class _Printer:
    def __init__(self, code: Code) -> None:
        self.uses = Counter(value for statement in every_statement(code.body) for value in operands_of(statement))
        self.in_lane: set[Value] = set()  # vectors that exist only inside one loop over lanes

    def block(self, statements: Sequence[Statement]) -> Iterator[str]:
        """Neighbouring operations on vectors share one loop over the lanes."""
        run: list[Compute] = []
        for statement in statements:
            joins = isinstance(statement, Compute) and _is_lane_by_lane(statement)
            result = getattr(statement, "result", None)
            is_independent = isinstance(statement, Compute) and result and result.lanes == 1
            if run and not is_independent and not (joins and result and result.lanes == run[0].result.lanes):
                yield from self.lane_loop(run)
                run = []
            if joins and isinstance(statement, Compute):
                run.append(statement)
            else:
                yield from self.statement(statement)
        yield from self.lane_loop(run) if run else ()

    def lane_loop(self, run: Sequence[Compute]) -> Iterator[str]:
        used_here = Counter(operand for statement in run for operand in statement.operands)
        lines = []
        for statement in run:
            result, expression = statement.result, self.expression(statement)
            if used_here[result] == self.uses[result]:
                self.in_lane.add(result)
                lines.append(f"  const {C_TYPES[result.dtype]} {result.name} = {expression};")
            else:
                yield f"{type_of(result.dtype, result.lanes)} {result.name};"
                lines.append(f"  {result.name}.set(l, {expression});")
        yield from (f"LANES({run[0].result.lanes}) {{", *lines, "}")

    def whole(self, value: Value) -> str:
        return value.name if value.constant is None else _literal(value.constant, value.dtype)

    def lane(self, value: Value, lane: str = "l") -> str:
        return self.whole(value) if value.lanes == 1 or value in self.in_lane else f"{value.name}[{lane}]"

    def expression(self, statement: Compute) -> str:
        primitive, result, source = statement.primitive, statement.result, statement.operands[-1]
        operands = [self.lane(operand) for operand in statement.operands]
        if primitive is P.bitcast:
            is_integral = (
                not (source.dtype.is_floating_point or result.dtype.is_floating_point) or source.dtype.itemsize < 4
            )
            return (
                f"{C_TYPES[result.dtype]}({operands[0]})"
                if is_integral
                else f"bit_cast<{C_TYPES[result.dtype]}>({operands[0]})"
            )
        if primitive is P.cast and source.dtype in HALF_DTYPES:
            is_paired = source.lanes > 1 and source not in self.in_lane
            return f"widen_{_HALF_NAMES[source.dtype]}({f'{source.name}.pair[l / 2], l' if is_paired else operands[0]})"
        if primitive is P.cast:
            if result.dtype in HALF_DTYPES:
                return f"u16(pack_{_HALF_NAMES[result.dtype]}({operands[0]}, 0.0f))"
            return f"{C_TYPES[result.dtype]}({operands[0]})"
        template = primitive.cuda.for_dtype(source.dtype) if isinstance(primitive.cuda, ByKind) else primitive.cuda
        template = template or f"{primitive.libm}{{f}}({', '.join(f'{{{n}}}' for n in range(len(operands)))})"
        return template.format(*operands, f="f" if source.dtype == torch.float32 else "")

    def pairwise(self, statement: Compute) -> str:
        name = _HALF_NAMES[statement.result.dtype]
        if statement.primitive.packed is None:
            (source,) = statement.operands
            return f"pack_{name}({self.lane(source, '2 * l')}, {self.lane(source, '2 * l + 1')})"
        pairs = (f"{o.name}.pair[l]" if o.lanes > 1 else f"both_halves({self.whole(o)})" for o in statement.operands)
        return statement.primitive.packed.format(*pairs, t=name)

    def element(self, array: Array, index: Value) -> str:
        return f"{self.array(array)}[{self.whole(index)}]"

    def array(self, array: Array) -> str:
        if array.shared_at is None:
            return array.name
        return f"(({type_of(array.dtype, array.lanes)}*)(shared_memory + {self.whole(array.shared_at)}))"

    def statement(self, statement: Statement) -> Iterator[str]:
        result = getattr(statement, "result", None)
        declared = f"{type_of(result.dtype, result.lanes)} {result.name}" if result else ""
        match statement:
            case Compute(result) if result.lanes == 1:
                yield f"const {declared} = {self.expression(statement)};"
            case Compute() if _shares_a_divisor(statement):
                yield f"const {declared} = divide_all({', '.join(map(self.whole, statement.operands))});"
            case Compute(result):
                yield f"{declared}; LANES({result.lanes // 2}) {result.name}.pair[l] = {self.pairwise(statement)};"
            case Pick(result, source, first) if result.lanes == 1:
                yield f"const {declared} = {self.lane(source, str(first)) if source else 0};"
            case Pick(result, source, first):
                at = f"{first} + l" if first else "l"
                picked = self.lane(source, at) if source else "l"
                yield f"{declared}; LANES({result.lanes}) {result.name}.set(l, {picked});"
            case Shuffle(result, sources, chosen):
                every_lane = [self.lane(source, str(lane)) for source in sources for lane in range(source.lanes)]
                lanes = map(every_lane.__getitem__, chosen)
                yield f"{declared}; " + " ".join(f"{result.name}.set({n}, {lane});" for n, lane in enumerate(lanes))
            case Native(result, template, operands):
                yield f"const {declared} = {template.format(*map(self.whole, operands))};"
            case Prefetch(place):
                yield f"prefetch({place.buffer.name} + {self.whole(place.offset)});"
            case Alias(buffer, array):
                pointer = MEMORY_TYPES[buffer.dtype] + "*"
                yield f"{pointer} {buffer.name} = ({pointer}){self.array(array)};"
            case ReadOnce(result, place):
                words = f"read_once<{result.lanes}>({place.buffer.name} + {self.whole(place.offset)})"
                yield self.guarded_read(
                    declared, result, place, f"bit_cast<{type_of(result.dtype, result.lanes)}>({words})"
                )
            case AnyInWarp(_, condition):
                yield f"const {declared} = any_in_warp({self.whole(condition)});"
            case MultiplyTiles():
                yield f"const {declared} = {self.tile_product(statement)};"
            case WaitForPrevious(releases_next):
                yield "wait_for_previous_kernel();" + " release_next_kernel();" * releases_next
            case Barrier(among):
                yield _BARRIERS[among]
            case AwaitSums():
                yield "pipeline.multiply(sums);"
            case Exchange(_, value, distance):
                yield f"const {declared} = shuffle_xor({self.whole(value)}, {self.whole(distance)});"
            case GetFromBlock(_, array, index, block):
                yield f"const {declared} = read_from_block(&{self.element(array, index)}, {self.whole(block)});"
            case Read(result, place):
                yield self.read(declared, result, place)
            case Write(place, value):
                yield self.write(place, value)
            case Atomic(place, value, primitive):
                guard = "" if place.mask is None else f"if ({self.whole(place.mask)}) "
                yield f"{guard}atomic_{primitive}(&{self.address(place, 1, '')}, {self.whole(value)});"
            case Get(result, array, index):
                yield f"const {declared} = {self.element(array, index)};"
            case Set(array, index, value):
                yield f"{self.element(array, index)} = {self.whole(value)};"
            case Transpose(array):
                yield f"transpose({array.name});"
            case Fail(condition, message):
                yield f"LANES({condition.lanes}) assert(!{self.lane(condition)} && {json.dumps(message)});"
            case Loop(counter, start, stop, step, body, unrolled):
                name, (begin, end, stride) = counter.name, map(self.whole, (start, stop, step))
                yield "#pragma unroll" if unrolled else "#pragma unroll 1"
                yield f"for ({C_TYPES[counter.dtype]} {name} = {begin}; {name} < {end}; {name} += {stride}) {{"
                yield from (*("  " + line for line in self.block(body)), "}")
            case If(condition, body):
                yield from (f"if ({self.whole(condition)}) {{", *("  " + line for line in self.block(body)), "}")

    def tile_product(self, statement: MultiplyTiles) -> str:
        dtype, sums = statement.top[0].value.dtype, self.whole(statement.sums)
        if dtype == torch.float32:
            tiles = (statement.top, statement.bottom, statement.right)
            listed = ", ".join("{" + ", ".join(map(self.tile_element, tile)) + "}" for tile in tiles)
            return f"multiply_f32<{statement.columns}, {1 + bool(statement.bottom)}>({sums}, {listed})"
        top, bottom, right = (
            [self.tile_pair(*tile[:2]), self.tile_pair(*tile[2:])] if tile else ["0", "0"]
            for tile in (statement.top, statement.bottom, statement.right)
        )
        return f"multiply_{_HALF_NAMES[dtype]}({sums}, {', '.join([top[0], bottom[0], top[1], bottom[1], *right])})"

    def tile_element(self, element: Element) -> str:
        return self.or_zero(self.lane(element.value, str(element.lane)), element.inside)

    def tile_pair(self, low: Element, high: Element) -> str:
        """Two 16-bit floats in one word."""
        if low.value.lanes > 1 and low.lane % 2 == 0 and high == replace(low, lane=low.lane + 1):
            return self.or_zero(f"{low.value.name}.pair[{low.lane // 2}]", low.inside)
        return f"join_halves({self.tile_element(low)}, {self.tile_element(high)})"

    def or_zero(self, text: str, inside: Value | None) -> str:
        return text if inside is None else f"({self.whole(inside)} ? {text} : 0)"

    def is_one_access(self, place: Place, lanes: int) -> bool:
        return lanes == 1 or place.is_one_vector

    def address(self, place: Place, lanes: int, qualifier: str) -> str:
        buffer, offset = place.buffer, place.offset
        if lanes == 1 or offset.lanes > 1:
            return f"{buffer.name}[{self.lane(offset)}]"
        if self.is_one_access(place, lanes) and buffer.dtype == torch.bool and qualifier:
            return f"as_bools(*(const Vec<u8, {lanes}>*)({buffer.name} + {self.whole(offset)}))"
        if self.is_one_access(place, lanes):
            return f"*({qualifier}{type_of(buffer.dtype, lanes)}*)({buffer.name} + {self.whole(offset)})"
        return f"{buffer.name}[{self.whole(offset)} + l]"

    def read(self, declared: str, result: Value, place: Place) -> str:
        source = self.address(place, result.lanes, "const ")
        if not self.is_one_access(place, result.lanes):
            source = source if place.mask is None else f"{self.lane(place.mask)} ? {source} : 0"
            return f"{declared}; LANES({result.lanes}) {result.name}.set(l, {source});"
        return self.guarded_read(declared, result, place, source)

    def guarded_read(self, declared: str, result: Value, place: Place, source: str) -> str:
        if place.mask is None:
            return f"const {declared} = {source};"
        return f"{declared} = {{}}; if ({self.whole(place.mask)}) {result.name} = {source};"

    def write(self, place: Place, value: Value) -> str:
        condition = "" if place.mask is None else f"if ({self.lane(place.mask)}) "
        if self.is_one_access(place, value.lanes):
            return f"{condition}{self.address(place, value.lanes, '')} = {self.whole(value)};"
        return f"LANES({value.lanes}) {condition}{self.address(place, value.lanes, '')} = {self.lane(value)};"

"""The loop IR as LLVM IR."""

import itertools
import struct
from collections.abc import Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.primitives import ByKind
from meshfuse.kernel.scalars import Space
from meshfuse.loops.ir import (
    Alias,
    Array,
    Compute,
    Fail,
    Get,
    If,
    Loop,
    Native,
    Pick,
    Place,
    Prefetch,
    Read,
    Set,
    Shuffle,
    Statement,
    Transpose,
    Value,
    Write,
)
from meshfuse.loops.narrow import bits_of, is_narrow
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.native import link_symbol

_SLEEF_ACCURACY = {"erfc": "_u15", "hypot": "_u05", "fmod": "", "nextafter": ""}
_SLEEF_OVERFLOWS_EARLY = ("sinh", "cosh", "asinh", "acosh")


def element_type(dtype: torch.dtype) -> str:
    """Narrow floats are plain bits."""
    return {torch.bool: "i1", torch.float32: "float", torch.float64: "double"}.get(dtype, f"i{dtype.itemsize * 8}")


def _memory_type(dtype: torch.dtype) -> str:
    return "i8" if dtype == torch.bool else element_type(dtype)


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(element: str, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + {"float": "f32", "double": "f64"}.get(element, element)


def _type(value: Value | Array) -> str:
    return _vector(element_type(value.dtype), value.lanes)


def _name(value: Value) -> str:
    number = value.constant
    if number is None:
        return f"%{value.name}"
    if is_narrow(value.dtype):
        return str(bits_of(number, value.dtype))
    return "0x" + struct.pack(">d", number).hex().upper() if value.dtype.is_floating_point else str(int(number))


def _typed(value: Value) -> str:
    return f"{_type(value)} {_name(value)}"


def _lane_list(lanes: Sequence[int], element: str = "i32") -> str:
    return f"<{len(lanes)} x {element}> <" + ", ".join(f"{element} {lane}" for lane in lanes) + ">"


class Printer:
    """Prints the functions of one module."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.failures: list[str] = []  # a kernel returns 1 + the number of its message
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def body(self, code: CpuCode) -> list[str]:
        """It expects the buffers, the sizes, %thread, %threads and the pointer %failure to be defined."""
        self.code, self.lines, self.label = code, [], "entry"
        for array in code.arrays:
            self.lines.append(f"  %{array.name} = alloca [{array.length} x {_type(array)}], align 64")
        self.block(code.body)
        if code.non_temporal:
            self.emit("fence seq_cst")
        return self.lines

    def emit(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def temporary(self, instruction: str) -> str:
        name = f"%t{next(self.numbers)}"
        self.emit(f"{name} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def call(self, result_type: str, function: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result_type} @{function}({', '.join(type for type, _ in arguments)})"] = None
        return f"call {result_type} @{function}({', '.join(' '.join(argument) for argument in arguments)})"

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            instruction = self.statement(statement)
            if instruction:
                result = getattr(statement, "result", None)
                self.emit(f"{_name(result)} = {instruction}" if result else instruction)

    def statement(self, statement: Statement) -> str | None:
        """Emits all its instructions but the last, which it returns."""
        match statement:
            case Compute():
                return self.compute(statement)
            case Pick(result, source, first):
                return self.pick(result, source, first)
            case Shuffle(result, sources, chosen):
                return self.shuffle(result, sources, chosen)
            case Native(_, template, operands):
                return template.format(*map(_name, operands))
            case Alias(buffer, array):
                self.emit(f"%{buffer.name} = getelementptr i8, ptr %{array.name}, i64 0")
            case Prefetch(place, bytes_ahead):
                element = _memory_type(place.buffer.dtype)
                address = self.temporary(f"getelementptr {element}, ptr %{place.buffer.name}, {_typed(place.offset)}")
                ahead = self.temporary(f"getelementptr i8, ptr {address}, i64 {bytes_ahead}")
                return f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 2, i32 1)"
            case Read(result, place):
                return self.read(result, place)
            case Write(place, value):
                self.write(place, value)
            case Get(result, array, index):
                return f"load {_type(array)}, ptr {self.slot(array, _typed(index))}"
            case Set(array, index, value):
                return f"store {_typed(value)}, ptr {self.slot(array, _typed(index))}"
            case Transpose(array):
                self.transpose(array)
            case Fail(condition, message):
                self.fail(condition, message)
            case Loop():
                self.loop(statement)
            case If(condition, body):
                after = self.branch_on(_name(condition))
                self.block(body)
                self.jump_to(after)
        return None

    def branch_on(self, condition: str) -> str:
        """Starts a block that runs if `condition` holds, and returns the label that follows it."""
        number = next(self.numbers)
        self.emit(f"br i1 {condition}, label %then{number}, label %after{number}")
        self.start(f"then{number}")
        return f"after{number}"

    def jump_to(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self.start(label)

    def loop(self, loop: Loop) -> None:
        name, type = loop.counter.name, _type(loop.counter)
        after = self.branch_on(self.temporary(f"icmp slt {_typed(loop.start)}, {_name(loop.stop)}"))
        before = self.label
        self.jump_to(f"loop.{name}")
        self.emit(f"%{name} = phi {type} [{_name(loop.start)}, %{before}], [%{name}.next, %again.{name}]")
        self.block(loop.body)
        self.jump_to(f"again.{name}")
        self.emit(f"%{name}.next = add nsw {type} %{name}, {_name(loop.step)}")
        goes_on = self.temporary(f"icmp slt {type} %{name}.next, {_name(loop.stop)}")
        self.emit(f"br i1 {goes_on}, label %loop.{name}, label %{after}")
        self.start(after)

    def compute(self, statement: Compute) -> str:
        primitive, result, source = statement.primitive, statement.result, statement.operands[-1]
        if primitive is P.bitcast:
            return f"bitcast {_typed(source)} to {_type(result)}"
        if primitive is P.cast:
            return self.cast(source, result)
        template = primitive.llvm.for_dtype(source.dtype) if isinstance(primitive.llvm, ByKind) else primitive.llvm
        if template is None:
            return self.library_call(primitive.libm or "", statement.operands)
        suffix = _suffix(element_type(source.dtype), source.lanes)
        return template.format(
            *map(_name, statement.operands), T=_type(source), S=suffix, C=_type(statement.operands[0])
        )

    def cast(self, source: Value, result: Value) -> str:
        before, after, halves = source.dtype, result.dtype, _vector("half", source.lanes)
        if before == torch.float16:
            return f"fpext {halves} {self.temporary(f'bitcast {_typed(source)} to {halves}')} to {_type(result)}"
        if after == torch.float16:
            return f"bitcast {halves} {self.temporary(f'fptrunc {_typed(source)} to {halves}')} to {_type(result)}"
        if before.is_floating_point and not after.is_floating_point:
            converted = self.temporary(
                f"{'fptosi' if after.is_signed else 'fptoui'} {_typed(source)} to {_type(result)}"
            )
            return f"freeze {_type(result)} {converted}"  # out of range it is any number, rather than poison
        if before.is_floating_point:
            operation = "fpext" if after.itemsize > before.itemsize else "fptrunc"
        elif after.is_floating_point:
            operation = "sitofp" if before.is_signed else "uitofp"
        elif after.itemsize > before.itemsize or before == torch.bool:
            operation = "sext" if before.is_signed else "zext"
        else:
            operation = "trunc" if after.itemsize < before.itemsize else "bitcast"
        return f"{operation} {_typed(source)} to {_type(result)}"

    def library_call(self, function: str, operands: Sequence[Value]) -> str:
        """Always at the same width, so that a value does not depend on the vector that it was computed in."""
        dtype, lanes = operands[0].dtype, operands[0].lanes
        element, width = element_type(dtype), self.code.lanes * 4 // dtype.itemsize
        symbol = f"Sleef_{function}{element[0]}{width}{_SLEEF_ACCURACY.get(function, '_u10')}"
        # Only x86 builds of torch export SLEEF.
        if function in _SLEEF_OVERFLOWS_EARLY or self.code.lanes < 8 or not link_symbol(symbol):
            symbol, width = function + "f" * (dtype == torch.float32), 1
            if not link_symbol(symbol):
                raise NotImplementedError(f"the C library has no function {symbol!r}")
        results = []
        for first in range(0, lanes, width):
            chosen = [min(first + lane, lanes - 1) for lane in range(width)]
            arguments = [
                (_vector(element, width), self.gather_lanes(element, [_name(o)], lanes, chosen)) for o in operands
            ]
            results.append(self.temporary(self.call(_vector(element, width), symbol, *arguments)))
        joined = self.gather_lanes(element, results, width, range(lanes))
        return f"bitcast {_vector(element, lanes)} {joined} to {_vector(element, lanes)}"

    def gather_lanes(self, element: str, vectors: Sequence[str], width: int, chosen: Sequence[int]) -> str:
        """A vector of some lanes of `vectors`, which are numbered as if they were one."""
        source_type, result_type, result = _vector(element, width), _vector(element, len(chosen)), "poison"
        for lane, wanted in enumerate(chosen):
            item = vectors[wanted // width]
            if width > 1:
                item = self.temporary(f"extractelement {source_type} {item}, i32 {wanted % width}")
            result = (
                item
                if len(chosen) == 1
                else self.temporary(f"insertelement {result_type} {result}, {element} {item}, i32 {lane}")
            )
        return result

    def pick(self, result: Value, source: Value | None, first: int) -> str:
        if source is None:
            return f"bitcast {_lane_list(range(result.lanes), element_type(result.dtype))} to {_type(result)}"
        if result.lanes == 1:
            return f"extractelement {_typed(source)}, i32 {first}"
        if source.lanes > 1:
            chosen = _lane_list(range(first, first + result.lanes))
            return f"shufflevector {_typed(source)}, {_type(source)} poison, {chosen}"
        return self.splat(_typed(source), _type(result), result.lanes)

    def shuffle(self, result: Value, sources: Sequence[Value], chosen: Sequence[int]) -> str:
        """An instruction takes two vectors, so each source after the first is folded into the result so far."""
        type, lanes = _type(result), result.lanes
        so_far, kept = _name(sources[0]), [at % lanes for at in chosen]
        if len(sources) == 1:
            return f"shufflevector {type} {so_far}, {type} poison, {_lane_list(chosen)}"
        for number, source in enumerate(sources[1:], start=1):
            mask = [lanes + at % lanes if at // lanes == number else keep for at, keep in zip(chosen, kept)]
            so_far = self.temporary(f"shufflevector {type} {so_far}, {_typed(source)}, {_lane_list(mask)}")
            kept = list(range(lanes))
        return f"bitcast {type} {so_far} to {type}"

    def splat(self, typed: str, type: str, lanes: int) -> str:
        inserted = self.temporary(f"insertelement {type} poison, {typed}, i32 0")
        return f"shufflevector {type} {inserted}, {type} poison, <{lanes} x i32> zeroinitializer"

    def slot(self, array: Array, index: str) -> str:
        return self.temporary(f"getelementptr {_type(array)}, ptr %{array.name}, {index}")

    def transpose(self, array: Array) -> None:
        """Each round interleaves line i with line i + half. After log2(lanes) of them the square is transposed."""
        type, half = _type(array), array.lanes // 2
        slots = [self.slot(array, f"i32 {line}") for line in range(array.lanes)]
        lines = [self.temporary(f"load {type}, ptr {slot}") for slot in slots]
        masks = [
            _lane_list([first + lane // 2 + lane % 2 * array.lanes for lane in range(array.lanes)])
            for first in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(lines[:half], lines[half:])
            lines = [
                self.temporary(f"shufflevector {type} {a}, {type} {b}, {mask}") for a, b in pairs for mask in masks
            ]
        for line, slot in zip(lines, slots):
            self.emit(f"store {type} {line}, ptr {slot}")

    def fail(self, condition: Value, message: str) -> None:
        if message not in self.failures:
            self.failures.append(message)
        bits = self.temporary(f"bitcast {_typed(condition)} to i{condition.lanes}")
        after = self.branch_on(self.temporary(f"icmp ne i{condition.lanes} {bits}, 0"))
        self.emit(f"store atomic i32 {self.failures.index(message) + 1}, ptr %failure monotonic, align 4")
        self.jump_to(after)

    def address(self, place: Place) -> tuple[str, str]:
        pointer = self.temporary(
            f"getelementptr {_memory_type(place.buffer.dtype)}, ptr %{place.buffer.name}, {_typed(place.offset)}"
        )
        return _vector("ptr", place.offset.lanes), pointer

    def lane_mask(self, place: Place, lanes: int) -> tuple[str, str]:
        type = _vector("i1", lanes)
        if place.mask is not None and place.mask.lanes > 1:
            return type, _name(place.mask)
        return type, self.temporary(self.splat("i1 true" if place.mask is None else _typed(place.mask), type, lanes))

    def is_lane_by_lane(self, place: Place) -> bool:
        return place.offset.lanes > 1 or (place.mask is not None and place.mask.lanes > 1)

    def read(self, result: Value, place: Place) -> str:
        element, lanes = _memory_type(result.dtype), result.lanes
        type, address, size = _vector(element, lanes), self.address(place), str(result.dtype.itemsize)
        if self.is_lane_by_lane(place):
            name = (
                f"gather.{_suffix(element, lanes)}.v{lanes}p0"
                if place.offset.lanes > 1
                else f"load.{_suffix(element, lanes)}.p0"
            )
            loaded = self.call(
                type,
                f"llvm.masked.{name}",
                address,
                ("i32", size),
                self.lane_mask(place, lanes),
                (type, "zeroinitializer"),
            )
        else:
            pointer = address[1]
            if place.mask is not None:
                self.declarations["@zeros = private constant [128 x i8] zeroinitializer"] = None
                pointer = self.temporary(f"select {_typed(place.mask)}, ptr {pointer}, ptr @zeros")
            loaded = f"load {type}, ptr {pointer}, align 1"
        return f"icmp ne {type} {self.temporary(loaded)}, zeroinitializer" if result.dtype == torch.bool else loaded

    def write(self, place: Place, value: Value) -> None:
        element, lanes = _memory_type(value.dtype), value.lanes
        type, address, size = _vector(element, lanes), self.address(place), value.dtype.itemsize
        stored = self.temporary(f"zext {_typed(value)} to {type}") if value.dtype == torch.bool else _name(value)
        is_narrow = lanes == self.code.lanes and element in ("i8", "i16", "i32")
        # What is read back whole from the stack must not go through the asm: LLVM 22.1 aborts on widening part of it.
        is_read_back = place.buffer.space is Space.SHARED and place.mask is None
        if self.code.processor.has("avx512f") and is_narrow and not is_read_back:
            # LLVM 22.1 folds a truncation into a masked store and, if the mask is one lane, writes the wide element.
            # It also makes masked stores of plain ones. An empty asm hides where the value came from.
            stored = self.temporary(f'call {type} asm "", "=v,0"({type} {stored})')
        if self.is_lane_by_lane(place):
            name = (
                f"scatter.{_suffix(element, lanes)}.v{lanes}p0"
                if place.offset.lanes > 1
                else f"store.{_suffix(element, lanes)}.p0"
            )
            self.emit(
                self.call(
                    "void",
                    f"llvm.masked.{name}",
                    (type, stored),
                    address,
                    ("i32", str(size)),
                    self.lane_mask(place, lanes),
                )
            )
            return
        after = None if place.mask is None else self.branch_on(_name(place.mask))
        if place.is_aligned and place.buffer in self.code.non_temporal and lanes * size >= 16:
            self.emit(
                f"store {type} {stored}, ptr {address[1]}, align {min(lanes * size, 64)}, !nontemporal !{{i32 1}}"
            )
        else:
            self.emit(f"store {type} {stored}, ptr {address[1]}, align 1")
        if after:
            self.jump_to(after)

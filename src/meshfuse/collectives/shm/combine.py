"""Generates the loop that reduces the ranks' slots, as LLVM vector code."""

import functools

import torch

from meshfuse.collectives.reductions import Reduction
from meshfuse.collectives.shm.builtin import Builtin, load_builtins

_VECTOR_LANES = 32
_FLOAT_TYPES = {torch.float16: "half", torch.float32: "float", torch.float64: "double"}
_INTEGER_INSTRUCTIONS = {"sum": "add", "avg": "add", "product": "mul", "band": "and", "bor": "or", "bxor": "xor"}

_ENTRY = """
%Context = type {{ ptr, i64, i32, i32, i32 }}

; Where the bytes of `rank` are: at `own` for this rank, else in its slot.
define internal ptr @source(i32 %rank, i32 %own_rank, ptr %own, ptr %slots, i64 %stride) alwaysinline {{
  %index = zext i32 %rank to i64
  %distance = mul i64 %index, %stride
  %slot = getelementptr i8, ptr %slots, i64 %distance
  %is_own = icmp eq i32 %rank, %own_rank
  %source = select i1 %is_own, ptr %own, ptr %slot
  ret ptr %source
}}

define i32 @combine(ptr %context, ptr %slots, ptr %own, ptr %target, i64 %nbytes) {{
  %vector_end = and i64 %nbytes, -{vector_bytes}
  call void @lanes{lanes}(ptr %context, ptr %slots, ptr %own, ptr %target, i64 0, i64 %vector_end)
  call void @lanes1(ptr %context, ptr %slots, ptr %own, ptr %target, i64 %vector_end, i64 %nbytes)
  ret i32 0
}}
"""

_LOOP = """
define internal void @lanes{lanes}(ptr %context, ptr %slots, ptr %own, ptr %target, i64 %start, i64 %end) {{
entry:
  %settings = load %Context, ptr %context
  %stride = extractvalue %Context %settings, 1
  %own_rank = extractvalue %Context %settings, 2
  %size = extractvalue %Context %settings, 3
  %first_source = call ptr @source(i32 0, i32 %own_rank, ptr %own, ptr %slots, i64 %stride)
  br label %next_offset
next_offset:
  %offset = phi i64 [ %start, %entry ], [ %following, %store ]
  %more = icmp slt i64 %offset, %end
  br i1 %more, label %load_first, label %done
load_first:
  %first_address = getelementptr i8, ptr %first_source, i64 %offset
  {load_first}
  br label %next_rank
next_rank:
  %rank = phi i32 [ 1, %load_first ], [ %following_rank, %accumulate ]
  %total = phi {wide} [ %first, %load_first ], [ %combined, %accumulate ]
  %more_ranks = icmp slt i32 %rank, %size
  br i1 %more_ranks, label %accumulate, label %store
accumulate:
  %source = call ptr @source(i32 %rank, i32 %own_rank, ptr %own, ptr %slots, i64 %stride)
  %term_address = getelementptr i8, ptr %source, i64 %offset
  {load_term}
  {accumulate}
  %following_rank = add i32 %rank, 1
  br label %next_rank
store:
  {finish}
  %target_address = getelementptr i8, ptr %target, i64 %offset
  store {stored} %result, ptr %target_address, align 1
  %following = add i64 %offset, {step}
  br label %next_offset
done:
  ret void
}}
"""


@functools.cache
def compile_combine(reduction: Reduction) -> Builtin:
    """A function of (context, rank 0's slot, this rank's bytes, target, number of bytes)."""
    source = _ENTRY.format(lanes=_VECTOR_LANES, vector_bytes=_VECTOR_LANES * reduction.dtype.itemsize)
    source += _Loop(reduction, _VECTOR_LANES).source() + _Loop(reduction, 1).source()
    (combine,) = load_builtins(source, {"combine": "ptr ptr ptr ptr i64"})
    return combine


class _Loop:
    """The parts of `_LOOP` that depend on the dtype and the operation."""

    def __init__(self, reduction: Reduction, lanes: int) -> None:
        self.dtype, self.op, self.lanes = reduction.dtype, reduction.op, lanes
        stored = _FLOAT_TYPES.get(self.dtype, f"i{8 * self.dtype.itemsize}")
        if self.dtype.is_floating_point:
            self.wide_element = "double" if self.dtype == torch.float64 else "float"
        else:
            # Only the average can tell whether a sum of integers wrapped early.
            self.wide_element = "i64" if self.op == "avg" else stored
        self.stored, self.wide = self._vector(stored), self._vector(self.wide_element)

    def source(self) -> str:
        finish = self._average() if self.op == "avg" else []
        finish += self._narrow("%mean" if self.op == "avg" else "%total")
        return _LOOP.format(
            lanes=self.lanes,
            step=self.lanes * self.dtype.itemsize,
            stored=self.stored,
            wide=self.wide,
            load_first="\n  ".join(self._load("%first")),
            load_term="\n  ".join(self._load("%term")),
            accumulate="\n  ".join(self._accumulate()),
            finish="\n  ".join(finish),
        )

    def _vector(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def _load(self, name: str) -> list[str]:
        load = f"{name}_stored = load {self.stored}, ptr {name}_address, align 1"
        if self.dtype == torch.bfloat16:
            words = self._vector("i32")
            return [
                load,
                f"{name}_low = zext {self.stored} {name}_stored to {words}",
                f"{name}_high = shl {words} {name}_low, splat (i32 16)",
                f"{name} = bitcast {words} {name}_high to {self.wide}",
            ]
        widen = "fpext" if self.dtype.is_floating_point else "sext" if self.dtype.is_signed else "zext"
        cast = "bitcast" if self.stored == self.wide else widen
        return [load, f"{name} = {cast} {self.stored} {name}_stored to {self.wide}"]

    def _accumulate(self) -> list[str]:
        if self.op not in ("min", "max"):
            instruction = _INTEGER_INSTRUCTIONS[self.op]
            prefix = "f" if self.dtype.is_floating_point else ""
            return [f"%combined = {prefix}{instruction} {self.wide} %total, %term"]
        order, mask = "lt" if self.op == "min" else "gt", self._vector("i1")
        if self.dtype.is_floating_point:
            compare = [
                f"%is_better = fcmp o{order} {self.wide} %term, %total",
                f"%is_nan = fcmp uno {self.wide} %term, %term",
                f"%wins = or {mask} %is_better, %is_nan",
            ]
        else:
            compare = [f"%wins = icmp {'s' if self.dtype.is_signed else 'u'}{order} {self.wide} %term, %total"]
        return [*compare, f"%combined = select {mask} %wins, {self.wide} %term, {self.wide} %total"]

    def _average(self) -> list[str]:
        indices = self._vector("i32")
        cast = "uitofp" if self.dtype.is_floating_point else "zext"
        divide = "fdiv" if self.dtype.is_floating_point else "sdiv" if self.dtype.is_signed else "udiv"
        return [
            f"%count = {cast} i32 %size to {self.wide_element}",
            f"%one_count = insertelement {self.wide} poison, {self.wide_element} %count, i32 0",
            f"%counts = shufflevector {self.wide} %one_count, {self.wide} poison, {indices} zeroinitializer",
            f"%mean = {divide} {self.wide} %total, %counts",
        ]

    def _narrow(self, value: str) -> list[str]:
        if self.dtype != torch.bfloat16:
            narrow = "fptrunc" if self.dtype.is_floating_point else "trunc"
            cast = "bitcast" if self.stored == self.wide else narrow
            return [f"%result = {cast} {self.wide} {value} to {self.stored}"]
        # Round to nearest, ties to even. The processor's own instruction would flush subnormals to zero.
        words, mask = self._vector("i32"), self._vector("i1")
        return [
            f"%bits = bitcast {self.wide} {value} to {words}",
            f"%kept = lshr {words} %bits, splat (i32 16)",
            f"%odd = and {words} %kept, splat (i32 1)",
            f"%half = add {words} %odd, splat (i32 32767)",
            f"%nudged = add {words} %bits, %half",
            f"%rounded = lshr {words} %nudged, splat (i32 16)",
            f"%result_is_nan = fcmp uno {self.wide} {value}, {value}",
            f"%chosen = select {mask} %result_is_nan, {words} splat (i32 32704), {words} %rounded",
            f"%result = trunc {words} %chosen to {self.stored}",
        ]

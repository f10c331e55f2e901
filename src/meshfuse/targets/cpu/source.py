"""Puts a variant's kernels together into one LLVM module, whose entries run on torch's OpenMP threads."""

from dataclasses import dataclass

import torch

from meshfuse.kernel.ir import Kernel, stride_along
from meshfuse.kernel.scalars import TRUE
from meshfuse.loops.points import by_value_dtype
from meshfuse.loops.verify import verify
from meshfuse.targets.cpu import attention, maps, products, reductions, scatters, selection
from meshfuse.targets.cpu.code import CpuCode
from meshfuse.targets.cpu.machine import Processor
from meshfuse.targets.cpu.printer import Printer, element_type
from meshfuse.targets.cpu.schedules import Columns, FewQueries, InTurn, Map, Network, Rows, Schedule, Skinny, Tiles
from meshfuse.targets.target import Source, Variant

OPENMP = {
    "GOMP_parallel": "declare void @GOMP_parallel(ptr, ptr, i32, i32)",
    "omp_get_thread_num": "declare i32 @omp_get_thread_num()",
    "omp_get_num_threads": "declare i32 @omp_get_num_threads()",
}
# A context is the address of the arguments, and then the number of a failure.
_ENTRY = """
define private void @{name}.on_team(ptr %context) {{
  %thread = call i32 @omp_get_thread_num()
  %threads = call i32 @omp_get_num_threads()
  call void @{name}.thread(ptr %context, i32 %thread, i32 %threads)
  ret void
}}

define i32 @{name}(ptr %arguments, i32 %threads) {{
  %context = alloca {{ptr, i32}}
  store ptr %arguments, ptr %context
  %failure = getelementptr i8, ptr %context, i64 8
  store i32 0, ptr %failure
  %is_alone = icmp eq i32 %threads, 1
  br i1 %is_alone, label %alone, label %together
alone:
  call void @{name}.thread(ptr %context, i32 0, i32 1)
  br label %done
together:
  call void @GOMP_parallel(ptr @{name}.on_team, ptr %context, i32 %threads, i32 0)
  br label %done
done:
  %result = load i32, ptr %failure
  ret i32 %result
}}
"""
_WORK = """
; {schedule}
define private void @{name}.work(ptr %arguments, ptr %failure, i32 %thread32, i32 %threads32) noinline nounwind {{
entry:
  %thread = zext i32 %thread32 to i64
  %threads = zext i32 %threads32 to i64"""
_THREAD = """
define private void @{name}.thread(ptr %context, i32 %thread, i32 %threads) alwaysinline {{
  %arguments = load ptr, ptr %context
  %failure = getelementptr i8, ptr %context, i64 8
{calls}
  ret void
}}"""
_CALL = "  call void @{name}.work(ptr %arguments, ptr %failure, i32 %thread, i32 %threads)"
# A batch is a count, and then that many lists of arguments. Threads take turns at going first, to share small ones.
_THREAD_OF_BATCH = """
define private void @{name}.thread(ptr %context, i32 %thread, i32 %threads) {{
entry:
  %batch = load ptr, ptr %context
  %failure = getelementptr i8, ptr %context, i64 8
  %count = load i32, ptr %batch
  %first = getelementptr i64, ptr %batch, i32 1
  br label %loop
loop:
  %member = phi i32 [0, %entry], [%next, %loop]
  %arguments = getelementptr [{fields} x i64], ptr %first, i32 %member
  %shifted = add i32 %thread, %member
  %turn = urem i32 %shifted, %threads
  call void @{name}.work(ptr %arguments, ptr %failure, i32 %turn, i32 %threads)
  %next = add i32 %member, 1
  %goes_on = icmp ult i32 %next, %count
  br i1 %goes_on, label %loop, label %done
done:
  ret void
}}"""


@dataclass(frozen=True)
class Entries:
    names: list[str]
    failures: list[str]


def _generate(code: CpuCode, kernel: Kernel, schedule: Schedule) -> None:
    if isinstance(schedule, Map | Tiles | Rows | Columns) and schedule.non_temporal:
        code.non_temporal = {store.buffer for store in kernel.element_stores} - {load.buffer for load in kernel.loads}
    match schedule:
        case Skinny():
            products.skinny(code, kernel, schedule)
        case FewQueries():
            attention.few_queries(code, kernel, schedule)
        case Network():
            selection.select(code, kernel, schedule)
        case InTurn():
            scatters.in_turn(code, kernel, schedule)
        case Map():
            maps.flat(code, kernel, schedule)
        case Tiles():
            maps.tiles(code, kernel, schedule)
        case Rows(carriers=None):
            reductions.rows(code, kernel, schedule)
        case Rows():
            reductions.rows_and_columns(code, kernel, schedule)
        case Columns():
            reductions.columns(code, kernel, schedule)


def _has_one_address_to_a_vector(kernel: Kernel, schedule: Schedule) -> bool:
    """LLVM steps such addresses cheaply only in 64 bits. Where each lane has its own, 32 bits take half the work."""
    if isinstance(schedule, Skinny | FewQueries):
        return True
    if not (isinstance(schedule, Rows | Columns) or (isinstance(schedule, Map) and schedule.vector_axes == 1)):
        return False
    inner = (kernel.parallel if isinstance(schedule, Columns) else kernel.axes)[-1]
    return all(access.mask is TRUE and stride_along(access, inner) in (0, 1, 2) for access in kernel.accesses)


def emit_source(name: str, variant: Variant, processor: Processor) -> Source:
    fields = [(b.name, element_type(by_value_dtype(b.dtype)) if b.by_value else "ptr") for b in variant.all_buffers]
    unpacked = []
    for number, (field, type) in enumerate([*fields, *((size, "i64") for size in variant.sizes)]):
        unpacked.append(f"  %{field}.at = getelementptr i64, ptr %arguments, i64 {number}")
        unpacked.append(f"  %{field} = load {type}, ptr %{field}.at, align 1")
    printer, lines, names = Printer(), [], []
    for number, (kernel, schedule) in enumerate(variant.launches):
        index_dtype = torch.int64 if _has_one_address_to_a_vector(kernel, schedule) else variant.index_dtype
        code = CpuCode(kernel, index_dtype, variant.misaligned, processor)
        _generate(code, kernel, schedule)
        verify(code)
        names.append(name + f"_step{number}" * (number > 0))
        lines += [
            _WORK.format(name=names[-1], schedule=schedule),
            *unpacked,
            *printer.body(code),
            "  ret void",
            "}",
        ]
    # A thread does its part of each launch that is side by side, and waits for the others only at the end.
    entries = [names] if variant.is_side_by_side else [[each] for each in names]
    for works in entries:
        calls = "\n".join(_CALL.format(name=work) for work in works)
        template = _THREAD_OF_BATCH if variant.capacity else _THREAD
        lines.append(template.format(name=works[0], calls=calls, fields=len(fields) + len(variant.sizes)))
        lines.append(_ENTRY.format(name=works[0]))
    names = [works[0] for works in entries]
    return Source("\n".join([*OPENMP.values(), *printer.declarations, *lines]), Entries(names, printer.failures))

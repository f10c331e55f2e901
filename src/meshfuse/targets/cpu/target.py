"""Puts CPU kernels together into a module, and runs them on torch's OpenMP threads."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import BAD_INDEX, Buffer, axes_of
from meshfuse.loops.points import by_value_dtype
from meshfuse.targets.cpu.kernels import generate
from meshfuse.targets.cpu.native import Processor, host_processor, link_symbol, load_module
from meshfuse.targets.cpu.printer import Printer, element_type
from meshfuse.targets.cpu.schedules import plan_kernel, threads_for
from meshfuse.targets.cpu.vectors import CpuCode, vector_lanes
from meshfuse.targets.target import Plan, Source, Variant

_OPENMP = {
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
  call void @{name}.work(ptr %arguments, ptr %failure, i32 %thread, i32 %threads)
  ret void
}}"""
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
_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int32)


class BadIndex(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""


@dataclass(frozen=True)
class _Details:
    names: list[str]
    failures: list[str]


@dataclass(frozen=True)
class CpuTarget:
    processor: Processor
    alignment = 64
    matmul_alignment = 1
    plans_for_threads = True

    @classmethod
    def of_host(cls) -> Self:
        return cls(host_processor())

    def lanes(self, kernel: Kernel) -> int:
        return vector_lanes(self.processor)

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]:
        """Only stores that go past the cache need it, and those are never in place."""
        written = {store.buffer for store in kernel.stores if axes_of(store.offset)}
        return written - {load.buffer for load in kernel.loads}

    def plan(self, kernel: Kernel, plan: Plan) -> None:
        plan_kernel(kernel, plan)

    def emit(self, name: str, variant: Variant) -> Source:
        fields = [(b.name, element_type(by_value_dtype(b.dtype)) if b.by_value else "ptr") for b in variant.all_buffers]
        unpacked = []
        for number, (field, type) in enumerate([*fields, *((size, "i64") for size in variant.sizes)]):
            unpacked.append(f"  %{field}.at = getelementptr i64, ptr %arguments, i64 {number}")
            unpacked.append(f"  %{field} = load {type}, ptr %{field}.at, align 1")
        printer, lines, names = Printer(), [], []
        for number, (kernel, schedule) in enumerate(variant.launches):
            code = CpuCode(kernel, variant.index_dtype, variant.misaligned, self.processor)
            generate(code, kernel, schedule)
            names.append(name + f"_step{number}" * (number > 0))
            lines += [
                _WORK.format(name=names[-1], schedule=schedule),
                *unpacked,
                *printer.body(code),
                "  ret void",
                "}",
            ]
            template = _THREAD_OF_BATCH if variant.capacity else _THREAD
            lines.append(template.format(name=names[-1], fields=len(fields) + len(variant.sizes)))
            lines.append(_ENTRY.format(name=names[-1]))
        return Source("\n".join([*_OPENMP.values(), *printer.declarations, *lines]), _Details(names, printer.failures))

    def build(self, source: Source) -> Any:
        for symbol in _OPENMP:
            if not link_symbol(symbol):
                raise RuntimeError(f"this build of torch has no OpenMP runtime with {symbol}")
        return load_module(source.text, self.processor)

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        return self._launcher(built, source.details, [plan])

    def batch_launcher(self, built: Any, source: Source, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        launch, count = self._launcher(built, source.details, plans), struct.pack("i4x", len(plans))
        return lambda arguments: launch(count + arguments)

    def _launcher(self, built: Any, details: _Details, plans: Sequence[Plan]) -> Callable[[bytes], None]:
        functions = [_Function(built.address(name)) for name in details.names]
        steps = list(zip(functions, (threads_for(kernel, *plans) for kernel, _ in plans[0].launches)))
        available = torch.get_num_threads

        def launch(arguments: bytes, keep_alive: Any = built) -> None:
            for function, useful_threads in steps:
                # OpenMP restarts its threads when a team's size changes, so it is one thread or all.
                if failure := function(arguments, 1 if useful_threads == 1 else available()):
                    message = details.failures[failure - 1]
                    raise (BadIndex if message == BAD_INDEX else RuntimeError)(message)

        return launch

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

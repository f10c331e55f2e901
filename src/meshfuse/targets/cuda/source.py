"""Puts a variant's kernels together into one CUDA source file."""

import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from meshfuse.graph.symbolic import Size, larger
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import Buffer
from meshfuse.loops.points import by_value_dtype
from meshfuse.loops.verify import verify
from meshfuse.targets.cuda import maps, reductions
from meshfuse.targets.cuda.code import CudaCode
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.printer import C_TYPES, MEMORY_TYPES, print_body
from meshfuse.targets.cuda.schedules import Columns, Geometry, Map, Rows, Schedule, SharedTiles, Tiles
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import Source, Variant

_ALONE = ("const Arguments& arguments = passed;", "const u32 block = blockIdx.x;")
_MEMBER_OF_BATCH = (
    "const int member = passed.member_of(blockIdx.x);",
    "const Arguments& arguments = passed.each[member];",
    "const u32 block = blockIdx.x - passed.first_block[member];",
)


@dataclass(frozen=True)
class Entry:
    name: str
    geometry: Geometry
    shared_bytes: Size
    starts_early: bool
    capacity: int

    def grid(self, plans: Sequence[Plan]) -> tuple[int, bytes]:
        """The number of blocks, and for a batch the table that goes before its arguments."""
        *firsts, blocks = itertools.accumulate((plan.size(self.geometry.blocks) for plan in plans), initial=0)
        table = firsts + [blocks] * (self.capacity + self.capacity % 2 - len(plans))
        return blocks, struct.pack(f"{len(table)}I", *table) if self.capacity else b""


def _generate(code: CudaCode, kernel: Kernel, schedule: Schedule) -> Geometry:
    match schedule:
        case Map():
            return maps.flat(code, kernel, schedule)
        case Tiles():
            return maps.tiles(code, kernel, schedule)
        case SharedTiles():
            return maps.shared_tiles(code, kernel, schedule)
        case Columns():
            return reductions.columns(code, kernel, schedule)
        case Rows(carriers=None, staged_lanes=0):
            return reductions.rows(code, kernel, schedule)
        case Rows(carriers=None):
            return reductions.staged_rows(code, kernel, schedule)
    return reductions.rows_and_columns(code, kernel, schedule)


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def emit_source(name: str, variant: Variant, gpu: Gpu) -> Source:
    fields = [f"{_field_type(buffer)} {buffer.name};" for buffer in variant.all_buffers]
    fields += [f"i64 {size};" for size in variant.sizes]
    parameter = f"Batch<Arguments, {variant.capacity}>" if variant.capacity else "Arguments"
    lines = ["struct Arguments {", *(f"  {field}" for field in fields), "};", f"using Parameter = {parameter};"]
    entries = []
    for number, (kernel, schedule) in enumerate(variant.launches):
        code = CudaCode(kernel, variant.index_dtype, variant.misaligned, gpu)
        geometry = _generate(code, kernel, schedule)
        verify(code, thread_numbers=(code.x, code.y))
        entry_name = name + f"_step{number}" * (number > 0)
        shared_bytes = larger(code.shared_bytes, code.peak_shared_bytes)
        entries.append(Entry(entry_name, geometry, shared_bytes, gpu.architecture >= 90, variant.capacity))
        body = [*_unpacked(kernel, variant), "wait_for_previous_kernel();", *print_body(code)]
        lines += ["", f"// {schedule}", f'extern "C" __global__ void __launch_bounds__({_launch_bounds(geometry)})']
        lines += [f"{entry_name}(const __grid_constant__ Parameter passed) {{", *(f"  {line}" for line in body), "}"]
    return Source("\n".join(lines) + "\n", entries, header("hardware.cuh") + header("prelude.cuh"))


def _launch_bounds(geometry: Geometry) -> str:
    threads = geometry.x * geometry.y
    most = threads if isinstance(threads, int) else geometry.most_threads
    return f"{most}, {geometry.blocks_per_sm}" if geometry.blocks_per_sm > 1 else str(most)


def _field_type(buffer: Buffer) -> str:
    return C_TYPES[by_value_dtype(buffer.dtype)] if buffer.by_value else MEMORY_TYPES[buffer.dtype] + "*"


def _unpacked(kernel: Kernel, variant: Variant) -> list[str]:
    """Not `__restrict__`, which would let a load move above the wait for the previous kernel."""
    written = {store.buffer for store in kernel.stores}
    lines = list(_MEMBER_OF_BATCH if variant.capacity else _ALONE)
    lines += [f"{'const ' * (b not in written)}{_field_type(b)} {b.name} = arguments.{b.name};" for b in kernel.buffers]
    return lines + [f"const i64 {size} = arguments.{size};" for size in variant.sizes]

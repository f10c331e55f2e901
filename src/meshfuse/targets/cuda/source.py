"""Puts a variant's kernels together into one CUDA source file."""

import functools
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources

from meshfuse.graph.symbolic import Size, is_fixed_below, larger
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.large_products import as_large_product
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.scopes import Kind
from meshfuse.loops.ir import WaitForPrevious
from meshfuse.loops.points import by_value_dtype
from meshfuse.loops.verify import verify
from meshfuse.targets.cuda import attention, large_products, maps, products, reductions, scatters, selection
from meshfuse.targets.cuda.code import CudaCode
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.printer import C_TYPES, MEMORY_TYPES, print_body
from meshfuse.targets.cuda.schedules import (
    Columns,
    FewQueries,
    Geometry,
    InTurn,
    Map,
    Network,
    Rows,
    Schedule,
    SharedTiles,
    Skinny,
    Tiles,
    Tiling,
)
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import Source, Variant

_BRIEF_KERNEL = 1 << 16  # elements that take less time than starting the next kernel does
_ALONE = ("const Arguments& arguments = passed;", "const u32 block = blockIdx.x;")
_FROM_THE_END = ("const Arguments& arguments = passed;", "const u32 block = gridDim.x - 1 - blockIdx.x;")
_AFTER_MAPS = ("const Arguments& arguments = passed.arguments;", "const u32 block = blockIdx.x;")
_MEMBER_OF_BATCH: tuple[str, ...] = (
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
    parameter: str  # its type
    tensor_maps: tuple[tuple[int, large_products.TensorMap], ...]  # each with the number of its buffer's field

    def grid(self, plans: Sequence[Plan]) -> tuple[int, bytes]:
        """The number of blocks, and for a batch the table that goes before its arguments."""
        *firsts, blocks = itertools.accumulate((plan.size(self.geometry.blocks) for plan in plans), initial=0)
        table = firsts + [blocks] * (self.capacity + self.capacity % 2 - len(plans))
        return blocks, struct.pack(f"{len(table)}I", *table) if self.capacity else b""


def _generate(code: CudaCode, kernel: Kernel, schedule: Schedule) -> Geometry:
    match schedule:  # these two do what they can before they wait
        case Skinny():
            return products.skinny(code, kernel, schedule)
        case FewQueries():
            return attention.few_queries(code, kernel, schedule)
    code.emit(WaitForPrevious(releases_next=is_fixed_below(extent_of(kernel.axes), _BRIEF_KERNEL)))
    match schedule:
        case Map():
            return maps.flat(code, kernel, schedule)
        case Network():
            return selection.select(code, kernel, schedule)
        case InTurn():
            return scatters.in_turn(code, kernel, schedule)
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
    assert isinstance(schedule, Rows)
    return reductions.rows_and_columns(code, kernel, schedule)


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def emit_source(name: str, variant: Variant, gpu: Gpu) -> Source:
    fields = [f"{_field_type(buffer)} {buffer.name};" for buffer in variant.all_buffers]
    fields += [f"i64 {size};" for size in variant.sizes]
    parameter = f"Batch<Arguments, {variant.capacity}>" if variant.capacity else "Arguments"
    lines = ["struct Arguments {", *(f"  {field}" for field in fields), "};", f"using Parameter = {parameter};"]
    bodies = [_body(kernel, schedule, variant, gpu) for kernel, schedule in variant.launches]
    if variant.is_side_by_side and len({(body.geometry.x, body.geometry.y) for body in bodies}) == 1:
        bodies = [_side_by_side(bodies, variant, gpu)]
    entries = []
    for number, body in enumerate(bodies):
        entry_name = name + f"_step{number}" * (number > 0)
        own_parameter, opening = "Parameter", _MEMBER_OF_BATCH if variant.capacity else body.opening
        if body.tensor_maps:
            own_parameter, opening = f"WithMaps<Arguments, {len(body.tensor_maps)}>", _AFTER_MAPS
        numbered = tuple((variant.all_buffers.index(each.buffer), each) for each in body.tensor_maps)
        launch = body.geometry, body.shared_bytes, gpu.starts_early, variant.capacity
        entries.append(Entry(entry_name, *launch, own_parameter, numbered))
        lines += [
            "",
            f"// {body.title}",
            *body.declarations,
            f'extern "C" __global__ void __launch_bounds__({_launch_bounds(body)})',
            f"{entry_name}(const __grid_constant__ {own_parameter} passed) {{",
            *_indented([*opening, *body.lines]),
            "}",
        ]
    headers = ["hardware.cuh", "prelude.cuh"]
    if any(isinstance(schedule, Skinny | FewQueries) for _, schedule in variant.launches):
        headers += ["tiles.cuh"]
    if any(body.tensor_maps for body in bodies):
        headers += ["hopper.cuh", "large_products.cuh"]
    return Source("\n".join(lines) + "\n", entries, "".join(map(header, headers)))


@dataclass(frozen=True)
class _Body:
    """The code of one launch, which expects `arguments` and the number of its `block`."""

    title: str
    lines: Sequence[str]
    geometry: Geometry
    shared_bytes: Size
    declarations: Sequence[str] = ()  # that go before the function
    tensor_maps: tuple[large_products.TensorMap, ...] = ()
    opening: tuple[str, ...] = _ALONE


def _body(kernel: Kernel, schedule: Schedule, variant: Variant, gpu: Gpu) -> _Body:
    if isinstance(schedule, Tiling):
        return _large_product(kernel, schedule, variant, gpu)
    code = CudaCode(kernel, variant.index_dtype, variant.misaligned, gpu, variant.settled)
    geometry = _generate(code, kernel, schedule)
    verify(code, thread_numbers=(code.x, code.y))
    shared_bytes = larger(code.shared_bytes, code.peak_shared_bytes)
    lines = [*_buffers(kernel), *_sizes(variant), *print_body(code)]
    opening = _FROM_THE_END if _starts_from_the_end(kernel, schedule) else _ALONE
    return _Body(str(schedule), lines, geometry, shared_bytes, opening=opening)


def _starts_from_the_end(kernel: Kernel, schedule: Schedule) -> bool:
    """A matmul or a sum leaves the end of its tensors in L2. A map or a norm starts there, and leaves their start."""
    has_rows_to_a_block = isinstance(schedule, Rows) and schedule.cluster == 1 and schedule.carriers is None
    is_plain = kernel.kind in (Kind.MAP, Kind.ROWS) and (has_rows_to_a_block or isinstance(schedule, Map))
    return is_plain and bool(kernel.element_stores) and not is_fixed_below(extent_of(kernel.axes), _BRIEF_KERNEL)


def _large_product(kernel: Kernel, tiling: Tiling, variant: Variant, gpu: Gpu) -> _Body:
    product = as_large_product(kernel)
    assert product is not None
    layout = large_products.shared_layout(gpu, product, tiling)
    new_code = functools.partial(CudaCode, kernel, variant.index_dtype, variant.misaligned, gpu)
    lines = [
        *_buffers(kernel),
        *_sizes(variant),
        *large_products.large_product_lines(new_code, product, tiling, layout),
    ]
    shape = ["struct Shape {", *_indented(large_products.shape_constants(product, tiling, layout)), "};"]
    geometry = Geometry(tiling.blocks, large_products.THREADS, cluster=tiling.cluster)
    return _Body(str(tiling), lines, geometry, layout.size, shape, large_products.tensor_maps(product, tiling))


def _side_by_side(bodies: Sequence[_Body], variant: Variant, gpu: Gpu) -> _Body:
    """One grid in which the blocks of each follow those of the one before."""
    code = CudaCode(Kernel((), (), ()), variant.index_dtype, frozenset(), gpu)
    *starts, blocks = itertools.accumulate((body.geometry.blocks for body in bodies), initial=0)
    firsts = [code.size(start).name for start in starts]
    lines = [*_sizes(variant), *print_body(code)]
    for first, body in reversed(list(zip(firsts, bodies))):
        inside = [f"const u32 block = blockIdx.x - {first};", "{", *_indented(body.lines), "}", "return;"]
        lines += [f"if (blockIdx.x >= {first}) {{", *_indented(inside), "}"]
    blocks_per_sm = min(body.geometry.blocks_per_sm for body in bodies)
    geometry = replace(bodies[0].geometry, blocks=blocks, blocks_per_sm=blocks_per_sm)
    shared_bytes = functools.reduce(larger, (body.shared_bytes for body in bodies))
    return _Body(", beside ".join(body.title for body in bodies), lines, geometry, shared_bytes)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _launch_bounds(body: _Body) -> str:
    """A large product must say that it has an SM to itself, since its warpgroups trade all the registers."""
    geometry = body.geometry
    threads = geometry.x * geometry.y
    most = threads if isinstance(threads, int) else geometry.most_threads
    return f"{most}, {geometry.blocks_per_sm}" if geometry.blocks_per_sm > 1 or body.tensor_maps else str(most)


def _field_type(buffer: Buffer) -> str:
    return C_TYPES[by_value_dtype(buffer.dtype)] if buffer.by_value else MEMORY_TYPES[buffer.dtype] + "*"


def _buffers(kernel: Kernel) -> list[str]:
    """Not `__restrict__`, which would let a load move above the wait for the previous kernel."""
    written = {store.buffer for store in kernel.stores}
    return [f"{'const ' * (b not in written)}{_field_type(b)} {b.name} = arguments.{b.name};" for b in kernel.buffers]


def _sizes(variant: Variant) -> list[str]:
    return [f"const i64 {size} = arguments.{size};" for size in variant.sizes]

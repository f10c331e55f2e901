"""Puts CUDA kernels together into a module, and launches them on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self

import torch
from cuda.bindings import driver

from meshfuse.graph.symbolic import Size, larger
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.points import by_value_dtype
from meshfuse.kernel.scalars import Buffer, axes_of
from meshfuse.targets.cuda.driver import bind_context, checked, load_module
from meshfuse.targets.cuda.kernels import Geometry, generate
from meshfuse.targets.cuda.nvrtc import compile_cubin
from meshfuse.targets.cuda.printer import C_TYPES, print_body
from meshfuse.targets.cuda.planning import plan_kernel, widest_lanes
from meshfuse.targets.cuda.schedules import LARGEST_TEAM, VECTOR_BYTES, Gpu
from meshfuse.targets.cuda.threads import CudaCode
from meshfuse.targets.target import Plan, Source, Variant

_MOST_SHARED_BYTES = 99 * 1024  # what every GPU from sm_80 on can give a block


@dataclass(frozen=True)
class Entry:
    name: str
    geometry: Geometry
    shared_bytes: Size


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@dataclass(frozen=True)
class CudaTarget:
    gpu: Gpu
    device_index: int = 0
    alignment = VECTOR_BYTES

    @classmethod
    def of_device(cls, device: torch.device) -> Self:
        properties = torch.cuda.get_device_properties(device)
        return cls(Gpu(properties.major * 10 + properties.minor, properties.multi_processor_count), device.index)

    def lanes(self, kernel: Kernel) -> int:
        return widest_lanes(kernel)

    def buffers_to_align(self, kernel: Kernel) -> set[Buffer]:
        return {access.buffer for access in kernel.accesses if axes_of(access.offset)}

    def plan(self, kernel: Kernel, plan: Plan) -> None:
        plan_kernel(self.gpu, kernel, plan)

    def emit(self, name: str, variant: Variant) -> Source:
        fields = [f"{_field_type(buffer)} {buffer.name};" for buffer in variant.all_buffers]
        lines = [
            "struct Arguments {",
            *(f"  {field}" for field in fields),
            *(f"  i64 {size};" for size in variant.sizes),
            "};",
        ]
        entries = []
        for number, (kernel, schedule) in enumerate(variant.launches):
            code = CudaCode(variant.index_dtype, variant.misaligned)
            geometry = generate(code, kernel, schedule)
            shared_bytes = larger(code.shared_bytes, code.peak_shared_bytes)
            entry = Entry(name + f"_step{number}" * (number > 0), geometry, shared_bytes)
            threads = entry.geometry.x * entry.geometry.y
            bounds = f"{threads if isinstance(threads, int) else LARGEST_TEAM}"
            bounds += f", {geometry.blocks_per_sm}" if geometry.blocks_per_sm > 1 else ""
            body = [*_unpacked(kernel, variant), *print_body(code)]
            lines += ["", f"// {schedule}", f'extern "C" __global__ void __launch_bounds__({bounds})']
            lines += [f"{entry.name}(const Arguments arguments) {{", *(f"  {line}" for line in body), "}"]
            entries.append(entry)
        return Source("\n".join(lines) + "\n", entries, header("hardware.cuh") + header("prelude.cuh"))

    def compile(self, source: Source) -> bytes:
        return compile_cubin(source.prelude + source.text, self.gpu.architecture)

    def build(self, source: Source) -> Any:
        return _Module(self.compile(source), source.details, self.device_index)

    def launcher(self, built: Any, source: Source, plan: Plan) -> Callable[[bytes], None]:
        launches = [self._launcher(function, entry, plan) for function, entry in zip(built.functions, source.details)]

        def launch_all(arguments: bytes) -> None:
            for launch in launches:
                launch(arguments)

        return launches[0] if len(launches) == 1 else launch_all

    def _launcher(self, function: driver.CUfunction, entry: Entry, plan: Plan) -> Callable[[bytes], None]:
        index, handle, launch_kernel = self.device_index, ctypes.c_void_p(int(function)), _launch_kernel()
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
        configuration = functools.lru_cache(maxsize=64)(functools.partial(_configuration, entry, plan))
        is_only_device, pointer_to = torch.cuda.device_count() == 1, ctypes.c_char_p

        def launch(arguments: bytes) -> None:
            config, _ = configuration(current_stream(index))
            if (is_only_device or current_device() == index) and not launch_kernel(
                config, handle, pointer_to(arguments), None
            ):
                return
            # Either another device is current, or this thread has yet to touch CUDA.
            with torch.cuda.device(index):
                bind_context(index)
                checked((driver.CUresult(launch_kernel(config, handle, pointer_to(arguments), None)),))

        return launch

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device_index)


class _Module:
    """A cubin, loaded when it is first launched: the threads that compile stay away from the device."""

    def __init__(self, cubin: bytes, entries: list[Entry], device_index: int) -> None:
        self.cubin, self.entries, self.device_index = cubin, entries, device_index

    @functools.cached_property
    def functions(self) -> list[driver.CUfunction]:
        with torch.cuda.device(self.device_index):
            module = load_module(self.cubin, self.device_index)
            functions = [checked(driver.cuModuleGetFunction(module, entry.name.encode())) for entry in self.entries]
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for function in functions:
                checked(driver.cuFuncSetAttribute(function, limit, _MOST_SHARED_BYTES))
        return functions


@functools.cache
def _launch_kernel() -> Any:
    """Called through ctypes, which converts its arguments in a fraction of the time that cuda.bindings takes."""
    function = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char_p), ctypes.c_void_p)
    return function


def _configuration(entry: Entry, plan: Plan, stream: int) -> tuple[ctypes.c_void_p, driver.CUlaunchConfig]:
    """The address of a launch's configuration, and the object that keeps it alive."""
    geometry, config = entry.geometry, driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = plan.size(geometry.blocks), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = plan.size(geometry.x), plan.size(geometry.y), 1
    config.sharedMemBytes, config.hStream = plan.size(entry.shared_bytes), driver.CUstream(stream)
    if geometry.cluster != 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = cluster.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = plan.size(geometry.cluster), 1, 1
        config.attrs, config.numAttrs = [cluster], 1
    return ctypes.c_void_p(config.getPtr()), config


def _field_type(buffer: Buffer) -> str:
    return C_TYPES[by_value_dtype(buffer.dtype)] if buffer.by_value else C_TYPES[buffer.dtype] + "*"


def _unpacked(kernel: Kernel, variant: Variant) -> list[str]:
    written = {store.buffer for store in kernel.stores}
    lines = []
    for buffer in kernel.buffers:
        declared = _field_type(buffer) + " __restrict__" * (not buffer.by_value)
        lines.append(f"{'const ' * (buffer not in written)}{declared} {buffer.name} = arguments.{buffer.name};")
    return lines + [f"const i64 {size} = arguments.{size};" for size in variant.sizes]

"""Loads a cubin, and launches its kernels on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from meshfuse.support import torch_runtime
from meshfuse.support.concurrency import cached_property
from meshfuse.targets.cuda.driver import bind_context, checked, load_module
from meshfuse.targets.cuda.source import Entry
from meshfuse.targets.plan import Plan


class Module:
    """A cubin, loaded when it is first launched: the threads that compile stay away from the device."""

    def __init__(self, cubin: bytes, entries: list[Entry], device_index: int, most_shared_bytes: int) -> None:
        self.cubin, self.entries, self.device_index = cubin, entries, device_index
        self.most_shared_bytes = most_shared_bytes

    @cached_property
    def functions(self) -> dict[str, driver.CUfunction]:
        with torch.cuda.device(self.device_index):
            module = load_module(self.cubin, self.device_index)
            functions = {e.name: checked(driver.cuModuleGetFunction(module, e.name.encode())) for e in self.entries}
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for function in functions.values():
                checked(driver.cuFuncSetAttribute(function, limit, self.most_shared_bytes))
        return functions


def launcher_of(built: Module, entry: Entry, plan: Plan, blocks: int) -> Callable[[bytes], None]:
    function = built.functions[entry.name]
    index, handle, launch_kernel = built.device_index, ctypes.c_void_p(int(function)), _launch_kernel()
    current_stream, current_device = torch_runtime.current_raw_stream, torch_runtime.current_device
    configuration = functools.lru_cache(maxsize=64)(functools.partial(_configuration, entry, plan, blocks))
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


@functools.cache
def _launch_kernel() -> Any:
    """Called through ctypes, which converts its arguments in a fraction of the time that cuda.bindings takes."""
    function = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char_p), ctypes.c_void_p)
    return function


def _configuration(entry: Entry, plan: Plan, blocks: int, stream: int) -> tuple[ctypes.c_void_p, driver.CUlaunchConfig]:
    """The address of a launch's configuration, and the object that keeps it alive."""
    geometry, config = entry.geometry, driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = plan.size(geometry.x), plan.size(geometry.y), 1
    config.sharedMemBytes, config.hStream = plan.size(entry.shared_bytes), driver.CUstream(stream)
    attributes = []
    if geometry.cluster != 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = cluster.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = plan.size(geometry.cluster), 1, 1
    if entry.starts_early:
        attributes.append(early := driver.CUlaunchAttribute())
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return ctypes.c_void_p(config.getPtr()), config

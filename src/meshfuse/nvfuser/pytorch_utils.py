"""nvFuser's `pytorch_utils` module."""

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any

import torch

from meshfuse.nvfuser.dtypes import NUMBER_DTYPES, Number
from meshfuse.nvfuser.enums import DATA_TYPES, DataType


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Also takes the type of a Python number."""
    if (data_type := DATA_TYPES.get(NUMBER_DTYPES.get(dtype, dtype))) is None:  # type: ignore[arg-type]
        raise KeyError(f"nvFuser has no DataType for {dtype}")
    return data_type


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))


def clear_cuda_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def retry_on_oom_or_skip_test(test: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(test)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        for _attempt in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            clear_cuda_cache()  # only now, since the exception kept the test's tensors alive
        raise unittest.SkipTest(f"out of memory twice: {reason}")

    return retrying


def get_device_properties() -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    transfers_per_second = 2 * gpu.memory_clock_rate * 1e3  # one on each edge of a clock given in kHz
    return {
        "gpu_name": gpu.name,
        "gpu_compute_capability_major": gpu.major,
        "gpu_compute_capability_minor": gpu.minor,
        "gpu_gmem_bytes": gpu.total_memory,
        "gpu_sm_count": gpu.multi_processor_count,
        "gpu_max_threads_per_block": 1024,  # on every GPU that CUDA supports
        "gpu_smem_bytes_per_block": gpu.shared_memory_per_block,
        "gpu_regs_per_block": 1 << 16,  # likewise
        "gpu_clock_rate_khz": gpu.clock_rate,
        "gpu_l2_bytes": gpu.L2_cache_size,
        "gpu_mem_clock_khz": gpu.memory_clock_rate,
        "gpu_mem_bus_width": gpu.memory_bus_width,
        "gpu_max_threads_per_sm": gpu.max_threads_per_multi_processor,
        "gpu_peak_bandwidth_gbps": transfers_per_second * gpu.memory_bus_width / 8 / 1e9,
    }


def __getattr__(name: str) -> Any:
    """`DEVICE_PROPERTIES` is read on demand, so that importing this module does not start CUDA."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_device_properties() if torch.cuda.is_available() else None

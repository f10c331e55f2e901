"""The few calls that we make to the CUDA driver."""

from typing import Any

import torch
from cuda.bindings import driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {driver.cuGetErrorString(status)[1].decode()} ({status.name})")
    return values[0] if values else None


def bind_context(device_index: int) -> None:
    """Make the device's context current on this thread, which torch does only when it first needs to."""
    torch.cuda.init()
    device = checked(driver.cuDeviceGet(device_index))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))


def load_module(cubin: bytes, device_index: int) -> driver.CUmodule:
    with torch.cuda.device(device_index):
        bind_context(device_index)
        return checked(driver.cuModuleLoadData(cubin))


def load_function(cubin: bytes, name: str, device_index: int) -> driver.CUfunction:
    with torch.cuda.device(device_index):
        return checked(driver.cuModuleGetFunction(load_module(cubin, device_index), name.encode()))

"""The targets. Each chooses schedules for a kernel, prints them in its language, compiles and launches."""

import functools
import warnings

import torch

from meshfuse.targets.target import Target

_OLDEST_GPU = (8, 0)


@functools.cache
def generates_for(device: torch.device) -> bool:
    is_supported_gpu = (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= _OLDEST_GPU
    )
    if device.type not in ("cpu", "meta") and not is_supported_gpu:
        warnings.warn(f"meshfuse generates no kernels for {device}, so its ops run through PyTorch", stacklevel=1)
    return device.type == "cpu" or is_supported_gpu


@functools.cache
def target_for(device: torch.device) -> Target:
    # Each target imports its compiler, and a CPU build of torch comes without CUDA's.
    if device.type == "cuda":
        from meshfuse.targets.cuda.target import CudaTarget

        return CudaTarget.of_device(device)
    from meshfuse.targets.cpu.target import CpuTarget

    return CpuTarget.of_host()

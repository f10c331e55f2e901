"""The targets. Each chooses schedules for a kernel, prints them in its language, compiles and launches."""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from importlib.util import find_spec

import torch

from meshfuse.targets.target import Target

_OLDEST_GPU = (8, 0)

#: Wraps the target of each program that is compiled while it is set.
adapter: ContextVar[Callable[[Target], Target]] = ContextVar("meshfuse.targets.adapter", default=lambda target: target)


@functools.cache
def generates_for(device: torch.device) -> bool:
    obstacle = obstacle_to_kernels(device)
    if obstacle and device.type != "meta":
        _warn_once(obstacle)
    return obstacle is None


def obstacle_to_kernels(device: torch.device) -> str | None:
    """Why a device's ops run through PyTorch, if they do."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return f"meshfuse generates no kernels for {device}, so its ops run through PyTorch"
    if not has_cuda_bindings():
        return (
            "meshfuse needs the package cuda-bindings to generate CUDA kernels, so ops on a GPU run through PyTorch. "
            f'Install it with pip or conda, as "cuda-bindings=={str(torch.version.cuda).split(".")[0]}.*"'
        )
    return None


def has_cuda_bindings() -> bool:
    """PyPI's CUDA builds of torch depend on them, and conda-forge's do not."""
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def installed_target(device: torch.device) -> Target | None:
    """The `Targets` of this machine."""
    return adapter.get()(target_for(device)) if generates_for(device) else None


@functools.cache
def target_for(device: torch.device) -> Target:
    # Each target imports its compiler, and a CPU build of torch comes without CUDA's.
    if device.type == "cuda":
        from meshfuse.targets.cuda.target import CudaTarget

        return CudaTarget.of_device(device)
    from meshfuse.targets.cpu.target import CpuTarget

    return CpuTarget.of_host()

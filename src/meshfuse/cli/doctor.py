"""`meshfuse doctor`: what this installation has, and whether a generated kernel runs on each device."""

import argparse
import itertools
import platform
from importlib import metadata

import torch
import torch.distributed as dist

import meshfuse
from meshfuse.frontend.switch import is_disabled
from meshfuse.support import cache
from meshfuse.targets import obstacle_to_kernels
from meshfuse.targets.cpu.machine import host_processor


def run(_options: argparse.Namespace) -> int:
    print(f"meshfuse {meshfuse.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, llvmlite {metadata.version('llvmlite')}")

    devices = {"cpu": f"{host_processor().name}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    faults = {device: _try_a_kernel(device) for device in devices}
    for device, description in devices.items():
        print(f"{device}: {description}: {faults[device] or 'a generated kernel ran correctly'}")

    print(f"transports: {_transports()}")
    print(f"cache: {cache.directory()}, {_cache_contents()}")
    return int(any(faults.values()))


def _try_a_kernel(device: str) -> str | None:
    """What went wrong, if anything."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x * x + 1).sum(1)

    if is_disabled():
        return "no kernel ran, because MESHFUSE_DISABLE is set"
    if obstacle := obstacle_to_kernels(torch.device(device)):
        return obstacle
    try:
        x = torch.arange(64.0, device=device).view(4, 16)
        if not meshfuse.explain(function, x).kernels:
            return "no kernel was generated"
        if not torch.equal(meshfuse.jit(function)(x), function(x)):
            return "a generated kernel gave a WRONG result"
    except Exception as error:  # the other devices are still worth a look
        return f"FAILED with {type(error).__name__}: {error}"
    return None


def _transports() -> str:
    networks = {"Gloo": dist.is_gloo_available(), "NCCL": dist.is_nccl_available()}
    pairs = list(itertools.combinations(range(torch.cuda.device_count()), 2))
    peers = sum(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
    return (
        f"NET has {' and '.join(name for name, is_there in networks.items() if is_there) or 'no backend'}; "
        f"P2P can reach {peers} of {len(pairs)} pairs of GPUs; "
        "SHM is tried when CPU ranks form a group (MESHFUSE_DEBUG=INFO logs each choice)"
    )


def _cache_contents() -> str:
    sizes = [status.st_size for _, status in cache.entries()]
    return f"{len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB of at most {cache.SIZE_LIMIT >> 20}"

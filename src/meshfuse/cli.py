"""The `meshfuse` command."""

import argparse
import itertools
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.distributed as dist

import meshfuse
from meshfuse import cache, demo
from meshfuse.bench import chart, collectives, compile_time, kernels, models, overhead, sweep
from meshfuse.frontend.switch import is_disabled
from meshfuse.targets.cpu.native import host_processor


@dataclass(frozen=True)
class Command:
    summary: str
    run: Callable[[argparse.Namespace], int]
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None


def doctor(_options: argparse.Namespace) -> int:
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
    try:
        x = torch.arange(64.0, device=device).view(4, 16)
        if not meshfuse.explain(function, x).kernels:
            return "no kernels are generated for this device; it runs through PyTorch"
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


def clear_cache(_options: argparse.Namespace) -> int:
    count = len(cache.entries())
    try:
        cache.trim(0)
    except OSError as error:
        print(f"meshfuse: cannot clear the cache: {error}", file=sys.stderr)
        return 1
    print(f"removed {count} entries from {cache.directory()}")
    return 0


COMMANDS = {
    "demo": Command("compile a transformer block, check it against eager, and time it", demo.run),
    "doctor": Command("print versions, devices, transports and the cache, and run a kernel on each device", doctor),
    "cache clear": Command("remove every compiled kernel and graph from the disk cache", clear_cache),
    "bench kernels": Command(
        "time fused kernels against a copy, eager and Inductor", kernels.run, kernels.add_arguments
    ),
    "bench sweep": Command("time reductions over row lengths, axes and layouts", sweep.run, sweep.add_arguments),
    "bench compile": Command("time cold and warm starts, and our passes", compile_time.run, compile_time.add_arguments),
    "bench overhead": Command("time the host's part in a small call", overhead.run, overhead.add_arguments),
    "bench models": Command("time whole steps of models, and measure their memory", models.run, models.add_arguments),
    "bench chart": Command("draw a benchmark's JSON as an SVG", chart.run, chart.add_arguments),
    "bench collectives": Command("time and check collectives", collectives.run, collectives.add_arguments),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshfuse", description=meshfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"meshfuse {meshfuse.__version__}")
    groups = {"": parser.add_subparsers(required=True, metavar="command")}
    for words, command in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            members = ", ".join(other for other in COMMANDS if other.startswith(f"{group} "))
            groups[group] = groups[""].add_parser(group, help=members).add_subparsers(required=True, metavar="command")
        subparser = groups[group].add_parser(name, help=command.summary, description=command.summary)
        subparser.set_defaults(command_name=words)
        if command.add_arguments:
            command.add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return COMMANDS[options.command_name].run(options)

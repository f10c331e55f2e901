"""The ways of running a function that the benchmarks compare."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch

import meshfuse

_VARIANTS: dict[str, dict[str, Any]] = {
    "": {"dynamic": False},
    "-dynamic": {"dynamic": True},
    "-graphs": {"dynamic": False, "mode": "reduce-overhead"},
    "-tuned": {"dynamic": False, "mode": "max-autotune-no-cudagraphs"},
}
_TORCH_COMPILE = {
    compiler + suffix: (compiler, settings)
    for compiler in ("inductor", "meshfuse")
    for suffix, settings in _VARIANTS.items()
}
NAMES = ["eager", *_TORCH_COMPILE, "jit", "jit-graphs"]


def add_argument(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=NAMES,
        default=list(default),
        metavar="NAME",
        help=f"any of {', '.join(NAMES)}. `meshfuse` is the torch.compile backend and `jit` is meshfuse.jit; "
        f"-dynamic makes sizes symbolic, -graphs replays CUDA graphs and -tuned measures schedules "
        f"(default: {' '.join(default)})",
    )


def compile_with(backend: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if backend == "eager":
        return function
    if backend not in _TORCH_COMPILE:
        return meshfuse.jit(function, mode="reduce-overhead" if uses_cuda_graphs(backend) else None)
    compiler, settings = _TORCH_COMPILE[backend]
    # By name, Dynamo would find meshfuse only where it is installed, and not in a bare checkout.
    chosen: Any = meshfuse.backend if compiler == "meshfuse" else compiler
    return torch.compile(function, backend=chosen, fullgraph=True, **settings)


def uses_cuda_graphs(backend: str) -> bool:
    return backend.endswith("-graphs")


def is_ours(backend: str) -> bool:
    return backend.startswith(("meshfuse", "jit"))


def warm_up(backends: Sequence[str], device: torch.device) -> None:
    """Load each compiler, so that the first workload is not charged for it."""
    for backend in backends:
        x = torch.ones(32, 32, device=device, requires_grad=True)
        compile_with(backend, lambda x: (x.cos() * 3).sum())(x).backward()

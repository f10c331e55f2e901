"""The options that the single-device benchmarks share."""

import argparse
import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from meshfuse.bench import backends


def add_common_arguments(
    parser: argparse.ArgumentParser, default_backends: Sequence[str], default_workloads: Sequence[str] = ("*",)
) -> None:
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda, if there is a GPU")
    backends.add_argument(parser, default_backends)
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(default_workloads),
        metavar="PATTERN",
        help=f"the workloads to run; * matches anything (default: {' '.join(default_workloads)})",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here, after every row")


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def chosen_device(options: argparse.Namespace) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("meshfuse bench: --device cuda was asked for, but PyTorch finds no GPU")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu" and (replaying := list(filter(backends.uses_cuda_graphs, options.backends))):
        raise SystemExit(f"meshfuse bench: {replaying[0]} replays CUDA graphs, which need a GPU")
    return device


def chosen_names(options: argparse.Namespace, names: Iterable[str]) -> list[str]:
    names = list(names)
    for pattern in options.only:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"meshfuse bench: no workload matches {pattern!r}. There are: {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]

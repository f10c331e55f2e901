"""The `meshfuse` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import meshfuse

# Each module has `run(options)`, and `add_arguments(parser)` if it takes any. Some load the whole compiler, so only
# the chosen one is imported.
COMMANDS = {
    "demo": ("cli.demo", "compile a transformer block, check it against eager, and time it"),
    "doctor": ("cli.doctor", "print versions, devices, transports and the cache, and run a kernel on each device"),
    "nvfuser": ("nvfuser.script", "run a Python script whose imports of nvFuser get meshfuse"),
    "cache clear": ("cli.clear_cache", "remove every compiled kernel and graph from the disk cache"),
    "bench kernels": ("bench.kernels", "time fused kernels against a copy, eager and Inductor"),
    "bench fresh": ("bench.fresh", "time programs that are drawn from a seed, so that nobody tuned for them"),
    "bench sweep": ("bench.sweep", "time reductions over row lengths, axes and layouts"),
    "bench irregular": ("bench.irregular", "time scans, selection, scatters and windows"),
    "bench products": ("bench.products", "time large matmuls with the ops around them"),
    "bench compile": ("bench.compile_time", "time cold and warm starts, and our passes"),
    "bench overhead": ("bench.overhead", "time the host's part in a small call"),
    "bench models": ("bench.models", "time whole steps of models, and measure their memory"),
    "bench decode": ("bench.decode", "time one decoding step of a Llama, with plain, int8 and int4 weights"),
    "bench chart": ("bench.chart", "draw a benchmark's JSON as an SVG"),
    "bench collectives": ("bench.collectives", "time and check collectives"),
    "bench parallel": ("bench.parallel", "time sharded steps against DTensor, FSDP2 and 1F1B, and what `stream` gains"),
    "bench nvfuser": ("bench.nvfuser", "time the host's part in a repeated `execute`, beside a `jit` call"),
}


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshfuse", description=meshfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"meshfuse {meshfuse.__version__}")
    groups = {"": parser.add_subparsers(required=True, metavar="command")}
    for words, (module_name, summary) in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            members = ", ".join(other.split()[1] for other in COMMANDS if other.startswith(f"{group} "))
            groups[group] = groups[""].add_parser(group, help=members).add_subparsers(required=True, metavar="command")
        subparser = groups[group].add_parser(name, help=summary, description=summary)
        if words.split() == list(arguments[: len(words.split())]):
            module = importlib.import_module(f"meshfuse.{module_name}")
            subparser.set_defaults(run_command=module.run)
            if hasattr(module, "add_arguments"):
                module.add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(arguments).parse_args(arguments)
    return options.run_command(options)

"""The `meshfuse` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import meshfuse

# Each module has `run(options)`, and `add_arguments(parser)` if it takes any. Some load the whole compiler, so only
# the chosen one is imported.
COMMANDS = {
    "demo": ("cli.demo", "compile a transformer block, check it against eager PyTorch, and time both"),
    "doctor": ("cli.doctor", "print what is installed, and check that a generated kernel runs on each device"),
    "nvfuser": ("nvfuser.script", "run a Python script that was written for nvFuser, with meshfuse in its place"),
    "cache clear": ("cli.clear_cache", "remove every compiled kernel, graph and trace from the disk cache"),
    "bench kernels": ("bench.kernels", "time memory-bound parts of real models against a copy, eager and Inductor"),
    "bench fresh": ("bench.fresh", "time random programs, drawn from a seed, that the compiler was not tuned for"),
    "bench sweep": ("bench.sweep", "time reductions over many row lengths, axes and memory layouts"),
    "bench irregular": ("bench.irregular", "time ops such as cumsum, topk, index_add and pooling"),
    "bench products": ("bench.products", "time large matmuls with the ops around them"),
    "bench compile": ("bench.compile_time", "time a model's first step, with empty and with filled caches"),
    "bench overhead": ("bench.overhead", "time the fixed cost of a compiled call, on tiny tensors"),
    "bench models": ("bench.models", "time whole steps of models, and on a GPU measure their memory"),
    "bench decode": ("bench.decode", "time a Llama generating one token, with plain, int8 and int4 weights"),
    "bench chart": ("bench.chart", "draw the file that a benchmark wrote with --json as an SVG chart"),
    "bench collectives": ("bench.collectives", "time a collective, such as all_reduce, at many sizes, and check it"),
    "bench parallel": ("bench.parallel", "time sharded steps on CPU ranks against PyTorch's own parallelism"),
    "bench nvfuser": ("bench.nvfuser", "time the fixed cost of FusionDefinition.execute against that of a jit call"),
}
GROUPS = {
    "cache": "manage the disk cache of compiled code, which later processes load instead of compiling",
    "bench": "measure meshfuse's speed on this machine, against PyTorch's own ways of running the same code",
}


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshfuse", description=meshfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"meshfuse {meshfuse.__version__}")
    groups = {"": parser.add_subparsers(required=True, metavar="command")}
    for words, (module_name, summary) in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            group_parser = groups[""].add_parser(group, help=GROUPS[group], description=GROUPS[group])
            groups[group] = group_parser.add_subparsers(required=True, metavar="command")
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

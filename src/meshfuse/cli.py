"""The `meshfuse` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import meshfuse
from meshfuse import cache, demo, doctor
from meshfuse.bench import chart, collectives, compile_time, kernels, models, overhead, sweep


@dataclass(frozen=True)
class Command:
    summary: str
    run: Callable[[argparse.Namespace], int]
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None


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
    "doctor": Command("print versions, devices, transports and the cache, and run a kernel on each device", doctor.run),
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

"""`meshfuse bench fresh`: programs that nobody tuned for, drawn from a seed, and measured as in `kernels.py`.

Each is a few blocks of `blocks.py` at awkward sizes, and two in three are trained. Take a new seed for each question.
"""

import argparse
import itertools
import math
import random
import re
import statistics
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import meshfuse
from meshfuse.bench import blocks, kernels
from meshfuse.bench.options import chosen_names, positive_integer
from meshfuse.bench.workloads import Inputs, Workload, widened

_ELEMENTS = 30_000_000, 90_000_000  # of the first argument, which no cache holds
_SHRINK_FOR_BYTES = 16


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    shapes: dict[str, str]  # of each argument
    sizes: dict[str, int]
    is_training: bool
    is_channels_last: bool

    def arguments(self, make: Inputs) -> tuple[Tensor, ...]:
        return tuple(self._argument(name, make) for name in self.shapes)

    def _argument(self, name: str, make: Inputs) -> Tensor:
        if name.startswith("labels"):
            return make.labels(self.sizes["b"], self.sizes["v"])
        sizes = self.sizes | {"b": make.batch(self.sizes["b"]), "1": 1}
        tensor = make.fixed(*(sizes[letter] for letter in self.shapes[name].split()))
        is_an_image = self.is_channels_last and self.shapes[name] == self.shapes["x"]
        return tensor.contiguous(memory_format=torch.channels_last) if is_an_image else tensor

    @property
    def workload(self) -> Workload:
        names: dict[str, Any] = {"torch": torch, "F": F, "widened": widened, "__name__": __name__}
        exec(compile(self.source, f"{self.name}.py", "exec"), names)
        return Workload(names["program"], self.arguments, self.is_training)

    def __str__(self) -> str:
        sizes = ", ".join(f"{letter} = {size}" for letter, size in self.sizes.items())
        layout = ", channels last" if self.is_channels_last else ""
        return f"# {self.name}: x is [{self.shapes['x']}]{layout}, with {sizes}\n{self.source}"


def draw_program(seed: int, number: int) -> Program:
    draw = random.Random(f"{seed} {number}")
    family = draw.choice(blocks.FAMILIES)
    sizes = {letter: draw.choice(choices) for letter, choices in family.sizes.items()}
    sample = math.prod(sizes[letter] for letter in family.shape.split()[1:])
    sizes["b"] = max(draw.randrange(*_ELEMENTS) // sample, 2)
    count = draw.randint(1, 2 if family.needs_an_end else 3)
    chosen = draw.sample(sorted(family.middles.items()), count)
    if family.needs_an_end or draw.random() < 0.5:
        chosen.append(draw.choice(sorted(family.ends.items())))

    shapes, numbers = {"x": family.shape}, itertools.count(1)

    def new_argument(word: re.Match[str]) -> str:
        name = f"{word[0].lower()}{next(numbers)}"
        shapes[name] = family.arguments[word[0]]
        return name

    body = re.sub(rf"\b({'|'.join(family.arguments)})\b", new_argument, "\n".join(text for _, text in chosen))
    lines = textwrap.indent(f"h = x\n{body}\nreturn h\n", "    ")
    is_training = draw.random() < 2 / 3
    name = "_".join([str(number), *(name for name, _ in chosen), *["train"] * is_training])
    is_channels_last = family is blocks.IMAGES and draw.random() < 0.5
    return Program(name, f"def program({', '.join(shapes)}):\n{lines}", shapes, sizes, is_training, is_channels_last)


def bytes_over_the_floors(workload: Workload, make: Inputs) -> float:
    """What our kernels read and write, as the report counts it."""
    trial = kernels.Trial(workload, make)
    report = meshfuse.explain(workload.function, *trial.arguments)
    return sum(kernel.nbytes for each in (report, report.backward) if each for kernel in each.kernels) / trial.traffic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels.add_arguments(parser, peers=["inductor"])
    parser.add_argument("--seed", type=int, default=0, help="the seed that programs are drawn from (default: 0)")
    parser.add_argument("--count", type=positive_integer, default=40, help="how many programs (default: 40)")
    parser.add_argument("--show", action="store_true", help="print the programs, and run nothing")
    parser.add_argument(
        "--bytes",
        action="store_true",
        help="time nothing, and rank the programs by the bytes that their kernels move, "
        "as a multiple of the bytes of their inputs and results; needs no GPU",
    )


def run(options: argparse.Namespace) -> int:
    drawn = {each.name: each for each in (draw_program(options.seed, number) for number in range(options.count))}
    programs = [drawn[name] for name in chosen_names(options, drawn)]
    if options.show:
        print(*programs, sep="\n")
        return 0
    if not options.bytes:
        return kernels.run(options, "fresh", {program.name: program.workload for program in programs})
    make = Inputs(torch.device("cpu"), kernels.DTYPES[options.dtype or "bfloat16"], options.shrink or _SHRINK_FOR_BYTES)
    ratios = {program.name: bytes_over_the_floors(program.workload, make) for program in programs}
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True):
        print(f"{ratios[name]:5.2f}  {name}")
    print(f"{statistics.geometric_mean(ratios.values()):5.2f}  geomean")
    return 0

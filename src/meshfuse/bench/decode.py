"""`meshfuse bench decode`: the wall time of one decoding step of a Llama, host included.

`floor` is the time to read the weights and the filled part of the cache at a copy's speed, over the step's time.
`differs` is the relative distance of the logits from the first backend's.
"""

import argparse
import functools
from dataclasses import replace

import torch
from torch import Tensor

from meshfuse.bench.backends import compile_with
from meshfuse.bench.decoder import Decoder, DecoderConfig, Int4, Int8
from meshfuse.bench.floor import Floor
from meshfuse.bench.measure import empty_caches, median_seconds, relative_error, wall_seconds
from meshfuse.bench.options import add_common_arguments, chosen_device, chosen_names, positive_integer
from meshfuse.bench.results import Column, Figures, Results, Row
from meshfuse.bench.steps import add_layers_argument

_LLAMA_1B = DecoderConfig(layers=16, width=2048, vocabulary=128_256, batch=1, context=512)
WORKLOADS = {
    "decode": _LLAMA_1B,
    "decode_batch16": replace(_LLAMA_1B, batch=16, context=2048),
    "decode_int8": replace(_LLAMA_1B, linear=Int8),
    "decode_int4": replace(_LLAMA_1B, linear=Int4),
}
_COLUMNS = (
    Column("seconds", "ms", lambda seconds: f"{seconds * 1e3:.2f}"),
    Column("share_of_floor", "floor", "{:.0%}".format),
    Column("first_seconds", "first s", "{:.0f}".format),
    Column("difference", "differs", "{:.0e}".format),
)
_STEPS_IN_A_ROW = 16  # on a GPU, so that the host prepares one while the device runs another


def add_arguments(parser: argparse.ArgumentParser) -> None:
    on_gpu = ["eager", "inductor-graphs", "meshfuse-graphs"]
    add_common_arguments(parser, on_gpu if torch.cuda.is_available() else ["eager", "inductor", "meshfuse"])
    add_layers_argument(parser)
    parser.add_argument("--samples", type=positive_integer, default=7, help="times to measure (default: 7)")


def _sized_for(config: DecoderConfig, device: torch.device, layers: int | None) -> DecoderConfig:
    if device.type == "cpu":
        config = replace(config, layers=2, vocabulary=16_384, context=min(config.context, 512))
    return replace(config, layers=layers or config.layers)


@torch.no_grad()
def _measure(backend: str, decoder: Decoder, inputs: list[Tensor], samples: int) -> tuple[Figures, Tensor]:
    torch.compiler.reset()
    device, compiled = inputs[0].device, compile_with(backend, decoder)
    count = _STEPS_IN_A_ROW if device.type == "cuda" else 1

    def steps(count: int) -> None:
        for _ in range(count):
            torch.compiler.cudagraph_mark_step_begin()
            compiled(*inputs)

    first_seconds = wall_seconds(functools.partial(steps, 1), device)
    seconds = median_seconds({backend: functools.partial(steps, count)}, wall_seconds, device, samples)[backend]
    return {"seconds": seconds / count, "first_seconds": first_seconds}, compiled(*inputs).to("cpu", copy=True)


def run(options: argparse.Namespace) -> int:
    names = chosen_names(options, WORKLOADS)
    with empty_caches():
        device = chosen_device(options)
        results, floor = Results("decode", device, options.backends, options.json), Floor.of(device)
        results.print_heading(_COLUMNS)
        for name in names:
            config = _sized_for(WORKLOADS[name], device, options.layers)
            torch.manual_seed(0)
            with device:
                decoder = Decoder(config).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
                inputs = [torch.randint(config.vocabulary, (config.batch, 1)), torch.tensor([config.context])]
            row: Row = {}
            outputs = []
            for backend in options.backends:
                with results.surviving_failure(name, backend):
                    row[backend], output = _measure(backend, decoder, inputs, options.samples)
                    outputs.append(output)
                    row[backend]["share_of_floor"] = floor.seconds(decoder.needed_bytes) / row[backend]["seconds"]
                    row[backend]["difference"] = relative_error([output], outputs[:1])
            results.add(name, row)
    print()
    results.print_speedups("seconds", "speed")
    return results.finish()

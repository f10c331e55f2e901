"""The new process that `bench compile` starts. It prints the seconds of its imports, and of a model's first step."""

import json
import sys
import time

import torch

from meshfuse.bench.measure import wall_seconds
from meshfuse.bench.steps import MODELS, Instance


def first_step_seconds(model: str, backend: str, device: str, layers: int | None) -> tuple[float, float]:
    instance = Instance(MODELS[model], torch.device(device), layers)
    start = time.perf_counter()
    step = instance.step_under(backend)
    torch.compiler.cudagraph_mark_step_begin()  # each step does, and the first time that imports a part of Inductor
    return time.perf_counter() - start, wall_seconds(step, torch.device(device))


if __name__ == "__main__":
    print(json.dumps(first_step_seconds(**json.loads(sys.argv[1]))))

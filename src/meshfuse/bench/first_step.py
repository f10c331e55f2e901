"""The new process that `bench compile` starts. It prints the seconds of a model's first step, imports included."""

import json
import sys

import torch

from meshfuse.bench.measure import wall_seconds
from meshfuse.bench.steps import MODELS, Instance


def first_step_seconds(model: str, backend: str, device: str, layers: int | None) -> float:
    instance = Instance(MODELS[model], torch.device(device), layers)
    return wall_seconds(lambda: instance.step_under(backend)(), torch.device(device))


if __name__ == "__main__":
    print(first_step_seconds(**json.loads(sys.argv[1])))

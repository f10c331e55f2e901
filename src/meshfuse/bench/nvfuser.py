"""`meshfuse bench nvfuser`: the host's time for a repeated `execute`, beside a `jit` call of the same program."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

import meshfuse
from meshfuse.bench.measure import Call, empty_caches, median_seconds
from meshfuse.bench.options import chosen_device, positive_integer
from meshfuse.bench.results import describe_machine
from meshfuse.nvfuser import DeviceMesh, FusionDefinition, ParallelType, TensorView
from meshfuse.nvfuser.registry import OPS

_CALLS_IN_A_SAMPLE = 20  # few enough that most samples are over before another process is scheduled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda, if there is a GPU")
    parser.add_argument("--samples", type=positive_integer, default=300, help="runs of 20 calls to time (default: 300)")
    parser.set_defaults(backends=["jit"])


def _add_relu(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first).relu()


def _define_add_relu(*inputs: Tensor | float) -> FusionDefinition:
    with FusionDefinition() as fd:
        operands = [fd.from_pytorch(x) if isinstance(x, Tensor) else fd.define_scalar() for x in inputs]
        fd.add_output(OPS["relu"](functools.reduce(OPS["add"], operands)))
    return fd


def _tensors(x: Tensor) -> tuple[Call, Call]:
    y = x.clone()
    return functools.partial(_define_add_relu(x, y).execute, [x, y]), functools.partial(meshfuse.jit(_add_relu), x, y)


def _changing_scalar(x: Tensor) -> tuple[Call, Call]:
    """`jit` takes a number that changes as a tensor, so both sides make one in each call."""
    fd, compiled, numbers = _define_add_relu(x, 0.5), meshfuse.jit(_add_relu), itertools.count(0.5)
    return lambda: fd.execute([x, next(numbers)]), lambda: compiled(x, torch.scalar_tensor(next(numbers)))


def _shards(count: int, x: Tensor) -> tuple[Call, Call]:
    mesh = dist.init_device_mesh(x.device.type, meshfuse.init().shape)
    shards = [x.clone() for _ in range(count)]
    fd = _define_add_relu(*shards)
    for operand in fd.fusion.inputs():
        assert isinstance(operand, TensorView)
        operand.set_device_mesh(DeviceMesh(mesh.mesh))
        operand.outer_split(0, mesh.size()).axis(0).parallelize(ParallelType.mesh_x)
    dtensors = [DTensor.from_local(local, mesh, [Shard(0)]) for local in shards]
    return functools.partial(fd.execute, shards), functools.partial(meshfuse.jit(_add_relu), *dtensors)


_WORKLOADS: dict[str, Callable[[Tensor], tuple[Call, Call]]] = {
    "tensors": _tensors,
    "changing scalar": _changing_scalar,
    "two shards": functools.partial(_shards, 2),
    "eight shards": functools.partial(_shards, 8),
}


def _host_seconds(call: Call, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS_IN_A_SAMPLE):
        call()
    return (time.perf_counter() - start) / _CALLS_IN_A_SAMPLE


def run(options: argparse.Namespace) -> int:
    with empty_caches():
        device = chosen_device(options)
        print(", ".join(f"{key} {value}" for key, value in describe_machine(device).items()))
        print(f"\n{'inputs':20}{'execute us':>12}{'jit us':>10}{'ratio':>8}")
        for name, workload in _WORKLOADS.items():
            execute, jit = workload(torch.randn(8, 32, device=device))
            times = median_seconds({"execute": execute, "jit": jit}, _host_seconds, device, options.samples)
            ours, theirs = times["execute"], times["jit"]
            print(f"{name:20}{ours * 1e6:12.1f}{theirs * 1e6:10.1f}{ours / theirs:8.2f}")
    return 0

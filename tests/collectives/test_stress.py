"""Collectives back to back, of mixed kinds and sizes, while the ranks drift against each other."""

import os
import random
import time

import torch
import torch.distributed as dist
from collectives.helpers import on_our_ranks

ROUNDS = int(os.environ.get("MESHFUSE_STRESS_ROUNDS", 5000))
ROUNDS_ON_GPU = 150
KINDS = ["all_reduce", "async", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "show", "send"]


def run(kind, world, transport, inputs, root):
    """What this rank got, and what it should have. `inputs[rank, part]` is a vector."""
    own, total = inputs[world.rank].clone(), inputs.sum(0, dtype=inputs.dtype)
    match kind:
        case "all_reduce":
            dist.all_reduce(own)
            return own, total
        case "async":
            work = dist.all_reduce(own, async_op=True)
            dist.barrier()
            work.wait()
            return own, total
        case "reduce":
            dist.reduce(own, root)
            return own, total if world.rank == root else inputs[world.rank]
        case "broadcast":
            dist.broadcast(own, root)
            return own, inputs[root]
        case "all_gather":
            transport.all_gather(own, own[world.rank])
            return own, inputs.diagonal().t()
        case "reduce_scatter":
            transport.reduce_scatter(own[world.rank], own)
            return own[world.rank], total[world.rank]
        case "all_to_all":
            dist.all_to_all_single(own, own)
            return own, inputs[:, world.rank]
        case "show":
            return torch.stack(transport.show(own[0])), inputs[:, 0]
        case "send":
            work = dist.isend(inputs[world.rank], (world.rank + 1) % world.size)
            dist.recv(own, (world.rank - 1) % world.size)
            work.wait()
            return own, inputs[world.rank - 1]


@on_our_ranks(devices=["cpu", "cuda"], seconds=30 + ROUNDS / 100)
def test_no_element_is_wrong(world, transport):
    on_cpu = world.device.type == "cpu"
    kinds = [kind for kind in KINDS if on_cpu or kind != "send"]
    together, alone = random.Random(0), random.Random(1 + world.rank)
    noise = torch.randint(1 << 20, [1 << 22], dtype=torch.int32).to(world.device)

    for number in range(ROUNDS if on_cpu else ROUNDS_ON_GPU):
        count = together.randrange(150_000 if together.random() < 0.02 else 300)
        inputs = noise.narrow(0, together.randrange(1 << 20), world.size**2 * count).view(world.size, world.size, count)
        kind, root = together.choice(kinds), together.randrange(world.size)
        if alone.random() < 0.02:
            time.sleep(alone.random() / 1000)
        actual, expected = run(kind, world, transport, inputs, root)
        assert torch.equal(actual, expected), f"round {number}: {kind} of {count}"

"""What is particular to GPUs. The tests that P2P shares with SHM are in the other files."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_our_ranks, reduced

from meshfuse.collectives.direct import transport_for
from meshfuse.collectives.p2p import kernels
from meshfuse.collectives.p2p.window import PeerWindow
from meshfuse.collectives.reductions import FLOATS, INTEGERS
from meshfuse.targets.cuda.nvrtc import compile_cubin

on_gpus = on_our_ranks(devices=["cuda"], seconds=30)

ELF = b"\x7fELF"


def with_layout_checks(source, *structures):
    checks = [f"static_assert(sizeof({each.__name__}) == {ctypes.sizeof(each)});" for each in structures]
    return "\n".join([source, *checks])


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_and_their_structures_match_pythons(architecture):
    fates = "".join(f"static_assert({fate.name} == {fate.value});" for fate in kernels.Fate)
    sources = [with_layout_checks(kernels.step_source() + fates, kernels.Step, kernels.Report)]
    sources += [with_layout_checks(kernels.combine_source(dtype), kernels.Operands) for dtype in (*FLOATS, *INTEGERS)]
    for source in sources:
        assert compile_cubin(source, architecture).startswith(ELF)


@on_gpus
def test_a_cuda_graph_replays_collectives(world, transport):
    input = torch.zeros(1000, device=world.device)
    output = torch.empty_like(input)

    def step():
        transport.all_reduce(output, input)
        return output + torch.stack(transport.share(input)).sum(0) + torch.stack(transport.share(-input)).sum(0)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for seed in range(3):
        tensors = [tensor.round() for tensor in inputs(world, 1000, seed=seed)]
        input.copy_(tensors[world.rank])
        graph.replay()
        assert_same(result, reduced(tensors))
        dist.all_reduce(input)
        assert_same(input, reduced(tensors))


@on_gpus
def test_collectives_on_different_streams_take_turns(world, transport):
    cases = [inputs(world, 100_000, seed=seed) for seed in range(4)]
    tensors = [mine(world, case) for case in cases]
    torch.cuda.synchronize()
    for tensor in tensors:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(tensor)
    torch.cuda.synchronize()
    for tensor, case in zip(tensors, cases):
        assert_same(tensor, reduced(case))


@on_gpus
def test_a_failed_self_test_on_one_rank_moves_all_to_nccl(world, monkeypatch):
    if world.rank == 1:
        monkeypatch.setattr(PeerWindow, "collect", lambda self, pieces: None)  # as if the writes were lost
    assert transport_for(dist.group.WORLD, world.device) is None

    tensor = torch.full([3], world.rank + 1.0, device=world.device)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3.0] * 3
